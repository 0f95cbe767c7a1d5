"""Joins the two trends of a series in which only some runs have a sustained figure.

One is of all runs' medians, and the other of the sustained figures. Each compares like with like, so neither has a step
where the method changes.
"""

from paceline.records.history import Trend, TrendChange
from paceline.stats.changes import MIN_RUNS

# Two fits of noisy runs may put one change so many runs apart.
_SLACK = 2


def splice(medians: Trend, sustained: Trend) -> Trend:
    """Extend the trend of the sustained figures by the runs that have only medians."""
    changes = sorted([*_only_in_medians(medians, sustained), *sustained.changes], key=lambda change: change.time)
    # The fits are made to meet at the first sustained run. A ratio stays the gate's own, and the others start at 1.
    joint = sustained.points[0]
    gap = joint.fitted / next(point.fitted for point in medians.points if point.entry == joint.entry)
    scales = (gap, 1) if sustained.basis == "ratio" else (1, 1 / gap)
    points = {
        point.entry: point.model_copy(update={"level": scale * point.level, "fitted": scale * point.fitted})
        for trend, scale in zip((medians, sustained), scales, strict=True)
        for point in trend.points
    }
    whole = {"runs": medians.runs, "changes": tuple(changes), "points": tuple(points.values())}
    return sustained.model_copy(update=whole)


def _only_in_medians(medians: Trend, sustained: Trend) -> list[TrendChange]:
    """The changes that came too early for the sustained figures to show them."""
    place = {point.entry: at for at, point in enumerate(medians.points)}
    without_sustained = place.keys() - {point.entry for point in sustained.points}
    last_early = max(place[entry] for entry in without_sustained) + MIN_RUNS

    def is_same(one: TrendChange, other: TrendChange) -> bool:
        return (one.ratio < 1) == (other.ratio < 1) and abs(place[one.entry] - place[other.entry]) <= _SLACK

    early = [change for change in medians.changes if place[change.entry] <= last_early]
    return [change for change in early if not any(is_same(change, other) for other in sustained.changes)]
