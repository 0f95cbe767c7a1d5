"""The tables of a result that both the terminal and the page show."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.records.result import Difference, Measure
from paceline.records.steps import Size
from paceline.reports import wording


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    # The columns that hold figures.
    numeric: tuple[str, ...] = ()


def measures_table(measures: Sequence[Measure]) -> Table:
    rows = [
        (
            measure.name,
            wording.number(measure.baseline),
            wording.number(measure.candidate),
            measure.unit,
            wording.ratio(measure.ratio),
            wording.interval(measure.interval),
            measure.verdict.value,
        )
        for measure in measures
    ]
    columns = ("Measure", "Baseline", "Candidate", "Unit", "Ratio", "Interval", "Verdict")
    return Table(columns, rows, numeric=("Baseline", "Candidate", "Ratio", "Interval"))


def sizes_table(sizes: Sequence[Size]) -> Table:
    columns = ("Bytes", "Time", "Bus GB/s", "Wrong values")
    rows = [
        (f"{size.bytes:,}", wording.seconds(size.seconds), wording.number(size.bus_gb_per_s), str(size.wrong))
        for size in sizes
    ]
    return Table(columns, rows, numeric=columns)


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
