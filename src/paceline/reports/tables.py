"""The tables of a result that both the terminal and the page show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from paceline.records.profile import Portion
from paceline.records.result import Difference, GateResult, RunResult
from paceline.records.steps import Size
from paceline.reports import wording


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    # The columns that hold figures.
    numeric: tuple[str, ...] = ()
    # What a reader must know about the figures.
    caption: str = ""
    # The column that may quote the user's source.
    quoted: str = ""


def measures_table(result: GateResult, *, narrow: bool = False) -> Table:
    """Tabulate a gate's measures, if it has several. A `narrow` table leaves out what a terminal has no room for."""
    measures = result.measures if len(result.measures) > 1 else ()
    sustained = all(measure.sustained_baseline and measure.sustained_candidate for measure in measures)
    columns = {
        "Measure": [each.name for each in measures],
        "Baseline": [wording.number(each.sustained_baseline if sustained else each.baseline) for each in measures],
        "Candidate": [wording.number(each.sustained_candidate if sustained else each.candidate) for each in measures],
        "Unit": [each.unit for each in measures],
        "Change": [wording.change(each.ratio) for each in measures],
        "Ratio": [wording.ratio(each.ratio) for each in measures],
        "Interval": [wording.interval(each.interval) for each in measures],
        "Verdict": [each.verdict.value for each in measures],
    }
    if narrow:
        del columns["Ratio"]
    elif any(map(wording.pauses_matter, measures)):
        columns["Without pauses"] = [wording.change(each.typical_ratio) for each in measures]
    caption = f"Figures are {'sustained' if sustained else 'medians'}, and intervals {wording.sureness(result)}."
    rows = list(zip(*columns.values(), strict=True))
    return Table(tuple(columns), rows, numeric=("Baseline", "Candidate", "Ratio", "Interval"), caption=caption)


def pytest_tables(result: GateResult | RunResult, *, limit: int) -> Iterator[tuple[str, Table]]:
    """Yield the title and the table of each list of tests that a suite's result has, with at most `limit` rows."""
    if not (tests := result.tests):
        return
    lists = {
        "Regressed tests": tests.regressed,
        "Undecided tests": tests.undecided,
        "Flaky tests": tests.flaky,
        "Much slower tests": tests.slower,
        "Failing tests"
        + (" that did not pass in the baseline" if isinstance(result, GateResult) else ""): tests.failing,
        "Removed tests": tests.removed,
        "Fixed tests": tests.fixed,
        "New tests": tests.new,
    }
    for title, listed in lists.items():
        shown = listed[:limit]
        caption = f"result.json lists {len(listed) - limit:,} more." if len(listed) > limit else ""
        if any(test.detail for test in shown):
            rows = [(test.name, test.detail) for test in shown]
            table = Table(("Test", "Detail"), rows, caption=caption, quoted="Detail")
        else:
            table = Table(("Test",), [(test.name,) for test in shown], caption=caption)
        if listed:
            yield f"{title} ({len(listed):,})", table


def sizes_table(sizes: Sequence[Size]) -> Table:
    columns = ("Bytes", "Time", "Bus GB/s", "Wrong values")
    rows = [
        (f"{size.bytes:,}", wording.seconds(size.seconds), wording.number(size.bus_gb_per_s), str(size.wrong))
        for size in sizes
    ]
    return Table(columns, rows, numeric=columns)


def portions_table(heading: str, portions: Sequence[Portion], write: Callable[[float], str]) -> Table:
    """Tabulate the portions of a whole in both arms. `write` gives a figure its unit."""

    def figure(value: float, sign: str = "") -> str:
        return sign + write(abs(value)) if value else wording.MISSING

    rows = []
    for each in portions:
        change = figure(each.candidate - each.baseline, "+" if each.candidate > each.baseline else "-")
        rows.append((each.name, figure(each.baseline), figure(each.candidate), change))
    columns = (heading, "Baseline", "Candidate", "Change")
    return Table(columns, rows, numeric=columns[1:])


def differences_table(differences: Sequence[Difference]) -> Table:
    """Tabulate what differed between the arms, with where each value came from."""

    def with_source(value: str | None, source: str | None) -> str:
        return wording.setting(value) + (f" [{source}]" if source else "")

    rows = [
        (
            each.kind,
            each.name,
            with_source(each.baseline, each.baseline_source),
            with_source(each.candidate, each.candidate_source),
        )
        for each in differences
    ]
    return Table(("Kind", "Name", "Baseline", "Candidate"), rows)
