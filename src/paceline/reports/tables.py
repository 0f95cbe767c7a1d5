"""The tables of a result that both the terminal and the page show."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from paceline.records.profile import Portion
from paceline.records.result import Difference, GateResult, Measure, RunResult, Verdict
from paceline.records.steps import Size, by_series
from paceline.reports import wording

# One sweep from 8 bytes to 8 GiB fits.
MOST_ROWS = 32
_WORST_ROWS = 12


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


def notable_measures(measures: Sequence[Measure]) -> Sequence[Measure]:
    """Return all measures or, of too many to take in, the worst few with the worst first."""
    if len(measures) <= MOST_ROWS:
        return measures
    order = [Verdict.REGRESSION, Verdict.INVALID, Verdict.INCONCLUSIVE, Verdict.PASS]
    return sorted(measures, key=lambda each: (order.index(each.verdict), each.ratio))[:_WORST_ROWS]


def measures_table(result: GateResult, *, narrow: bool = False, whole: bool = False) -> Table:
    """Tabulate a gate's measures, if it has several: the notable ones, unless the table is to be `whole`.

    A `narrow` table leaves out what a terminal has no room for.
    """
    measures = result.measures if whole else notable_measures(result.measures)
    if len(measures) < 2:
        measures = ()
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
    if 0 < len(measures) < len(result.measures):
        verdicts = Counter(each.verdict for each in result.measures)
        tally = ", ".join(f"{number:,} {verdict}" for verdict, number in verdicts.most_common())
        caption += f" These are the worst {len(measures)} of {len(result.measures):,} measures ({tally})."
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


def sizes_table(sizes: Sequence[Size], *, whole: bool = False) -> Table:
    """Tabulate a collective test. Of many rows in several series, each series has its fastest, unless `whole`."""
    series, caption = by_series(sizes), ""
    if len(series) > 1 and len(sizes) > MOST_ROWS and not whole:
        series = {name: [_peak(rows)] for name, rows in series.items()}
        caption = f"The size with the highest bandwidth in each test. The report has all {len(sizes):,} rows."
    columns = ("Test", "Bytes", "Time", "Bus GB/s", "Wrong values")
    rows = [
        (name, f"{size.bytes:,}", wording.seconds(size.seconds), wording.number(size.bus_gb_per_s), str(size.wrong))
        for name, in_series in series.items()
        for size in in_series
    ]
    first = 0 if len(series) > 1 else 1
    return Table(columns[first:], [row[first:] for row in rows], numeric=columns[1:], caption=caption)


def _peak(sizes: Sequence[Size]) -> Size:
    """Return the row with the highest bandwidth, and in it the wrong values of all."""
    return replace(max(sizes, key=lambda size: size.bus_gb_per_s), wrong=sum(size.wrong for size in sizes))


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
