"""The tables of a matrix, and of a suite that was run alone, for the terminal, the summary and the page."""

from collections.abc import Iterator, Mapping, Sequence
from textwrap import shorten

from paceline.records.base import ARMS
from paceline.records.phrases import axis_value, point_name
from paceline.records.result import AnySuiteResult, GateResult, RankedPoint, RunResult, Scaling, SuiteResult
from paceline.reports import wording
from paceline.reports.tables import Table
from paceline.reports.text import one_line

_RANKS = (
    "Ratio is the candidate's throughput over the baseline's. A rank with = is not clearly behind the first, as their "
    "intervals overlap."
)


def is_matrix(suite: AnySuiteResult) -> bool:
    return any(result.point for result in suite.results)


def name_of(result: GateResult | RunResult) -> str:
    """Name a result among those of its suite or matrix."""
    return point_name(result.point) if result.point else result.workload or "workload"


def in_ranked_order(suite: SuiteResult) -> Iterator[tuple[RankedPoint, GateResult]]:
    """Yield each standing with its point's result. An axis may list a value twice."""
    results: dict[str, list[GateResult]] = {}
    for result in suite.results:
        results.setdefault(repr(result.point or {}), []).append(result)
    for standing in suite.ranking:
        alike = results[repr(standing.point)]
        own = next((each for each in alike if each.ratio == standing.ratio), alike[0])
        alike.remove(own)
        yield standing, own


def points_table(suite: AnySuiteResult) -> Table:
    """Tabulate every point: a gate's in the order of their ranks, and a run's as they were given."""
    axes = tuple(suite.results[0].point or ())
    if not isinstance(suite, SuiteResult):
        rows = [(*(_values(each.point, axes) or [name_of(each)]), _outcome(each)) for each in suite.results]
        return Table((*(axes or ["Workload"]), "Result"), rows)
    rows = [
        (
            _rank(standing),
            *_values(standing.point, axes),
            standing.verdict.value,
            wording.change(standing.ratio)
            if standing.ratio
            else shorten(one_line(result.headline.partition(": ")[2]), 60),
            wording.ratio(standing.ratio),
            wording.interval(standing.interval),
            str(result.pairs),
        )
        for standing, result in in_ranked_order(suite)
    ]
    columns = ("Rank", *axes, "Verdict", "Candidate", "Ratio", "Interval", "Pairs")
    return Table(columns, rows, numeric=("Ratio", "Pairs"), caption=_RANKS)


def scaling_table(scaling: Scaling) -> Table:
    arms = [arm for arm in ARMS if arm in scaling.efficiency]
    columns = ("Nodes", *(f"{arm.capitalize()}'s efficiency" for arm in arms))
    rows = [
        (str(nodes), *(f"{scaling.efficiency[arm][index]:.0%}" for arm in arms))
        for index, nodes in enumerate(scaling.nodes)
    ]
    of = f"{point_name(scaling.point)}: " if scaling.point else ""
    return Table(columns, rows, numeric=columns, caption=of + scaling.text)


def suite_tables(suite: AnySuiteResult) -> list[Table]:
    return [points_table(suite), *map(scaling_table, suite.scaling)]


def _values(point: Mapping[str, object] | None, axes: Sequence[str]) -> list[str]:
    return [one_line(axis_value((point or {}).get(key))) for key in axes]


def _rank(standing: RankedPoint) -> str:
    if standing.rank is None:
        return wording.MISSING
    return str(standing.rank) if standing.rank == 1 or standing.behind_best else f"{standing.rank}="


def _outcome(result: RunResult) -> str:
    return wording.headline(result) if result.ok or not result.reasons else f"Failed: {one_line(result.reasons[0])}"
