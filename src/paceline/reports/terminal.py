"""Results for a terminal or a CI log. Nothing expands to the console's width."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import rich.table
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from paceline.records.diagnosis import Diagnosis, LogLine
from paceline.records.result import GateResult, RunResult, Verdict
from paceline.reports import wording
from paceline.reports.tables import Table, differences_table, measures_table, sizes_table

_MAX_DIFFERENCES = 12
_COLOURS = {
    Verdict.PASS: "green",
    Verdict.REGRESSION: "red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.INVALID: "magenta",
}
# Text from logs must not be able to steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def gate_summary(result: GateResult) -> RenderableType:
    """Summarise a gate: its verdict, figures, reasons and the first differences between the arms."""
    measures = measures_table(result.measures if len(result.measures) > 1 else ())
    differences = differences_table(result.differences)
    listed = _table(replace(differences, rows=differences.rows[:_MAX_DIFFERENCES]), title="Differences")
    if (hidden := len(differences.rows) - _MAX_DIFFERENCES) > 0:
        listed.append(_text(f"  The report lists {hidden} more."))
    return _blocks(
        _headline_and_figures(result, _COLOURS[result.verdict]),
        _table(measures),
        _bullets("Reasons", result.reasons),
        [diagnosis_summary(result.diagnosis)] if result.diagnosis else [],
        listed,
        _bullets("Notes", result.notes),
        _report_path(result),
    )


def run_summary(result: RunResult) -> RenderableType:
    """Summarise a run of one arm."""
    return _blocks(
        _headline_and_figures(result, "green" if result.ok else "red"),
        _table(sizes_table(result.sizes)),
        _bullets("Reasons", result.reasons),
        [diagnosis_summary(result.diagnosis)] if result.diagnosis else [],
        _bullets("Notes", result.notes),
        _report_path(result),
    )


def tables_summary(headline: str, tables: Iterable[Table], closing_lines: Iterable[str]) -> RenderableType:
    """Lay out a headline, tables and closing lines."""
    return _blocks([_text(headline, "bold")], *map(_table, tables), list(map(_text, closing_lines)))


def diagnosis_summary(diagnosis: Diagnosis) -> RenderableType:
    """Show a failure's cause, with its evidence and remedy."""
    if diagnosis.cause is None:
        return _text("No failure found.", "bold")
    rows = [
        ("Meaning", diagnosis.meaning),
        ("Node", diagnosis.node),
        *_log_lines("Evidence", diagnosis.evidence),
        *_log_lines("Repeated", diagnosis.repeats),
        ("Remedy", diagnosis.remedy),
    ]
    title = _text(f"Diagnosis: {diagnosis.cause}", "bold")
    return Group(title, _labelled((label, text) for label, text in rows if text))


def _log_lines(label: str, lines: Sequence[LogLine]) -> Iterator[tuple[str, str]]:
    for index, line in enumerate(lines):
        times = f" ({line.count:,} times)" if line.count > 1 else ""
        yield "" if index else label, f"{line.file}:{line.line}: {line.text}{times}"


def _headline_and_figures(result: GateResult | RunResult, colour: str) -> list[RenderableType]:
    block: list[RenderableType] = [_text(wording.headline(result), f"bold {colour}")]
    if figures := wording.key_figures(result):
        block.append(_labelled(figures))
    return block


def _report_path(result: GateResult | RunResult) -> list[RenderableType]:
    return [_text(f"Report: {result.report}")] if result.report else []


def _bullets(title: str, sentences: Sequence[str]) -> list[RenderableType]:
    return [_text(title, "bold"), _labelled((("-", each) for each in sentences), gap=1)] if sentences else []


def _labelled(rows: Iterable[tuple[str, str]], *, gap: int = 2) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, gap))
    grid.add_column(no_wrap=True, style="dim")
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*map(_text, row))
    return Padding.indent(grid, 2)


def _table(table: Table, *, title: str | None = None) -> list[RenderableType]:
    if not table.rows:
        return []
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="dim")
    for column in table.columns:
        drawn.add_column(column, justify="right" if column in table.numeric else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(_text, row))
    indented = Padding.indent(drawn, 2)
    return [_text(title, "bold"), indented] if title else [indented]


def _blocks(*blocks: Sequence[RenderableType]) -> RenderableType:
    """Join the blocks that are not empty, with a blank line between them."""
    parts = [part for block in blocks if block for part in (Text(), *block)]
    return Group(*parts[1:])


def _text(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(" ", text), style=style)
