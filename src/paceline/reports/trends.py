"""Trends in words."""

from collections.abc import Iterator

from paceline.records.history import Trend, TrendChange
from paceline.reports import wording
from paceline.stats.changes import MIN_RUNS

_MAX_DIFFERENCES = 8
BASES = {
    "ratio": "against a same-node baseline",
    "chained": "each against the run before, on the same nodes",
    "raw": "as measured, differences between nodes included",
    "baseline": "of the baseline itself, differences between nodes included",
}


def describe_change(change: TrendChange) -> str:
    """Say how large a step or a drift is, and when it came."""
    size = f"{abs(change.ratio - 1):.1%} {'faster' if change.ratio > 1 else 'slower'}"
    if change.until:
        return f"Drifted to {size} from {change.time:%Y-%m-%d} to {change.until:%Y-%m-%d}"
    return f"{size} since {change.time:%Y-%m-%d %H:%M}"


def describe_sensitivity(trend: Trend) -> str:
    """Say how small a drop the series would show, or that it has too few runs."""
    if trend.noise is None or trend.smallest_drop is None:
        return f"Finding a change takes {MIN_RUNS} measured runs."
    when = "at once" if trend.basis == "chained" else "after three runs"
    return f"With noise of {trend.noise:.2%}, a drop of {trend.smallest_drop:.1%} or more would show {when}."


def trend_lines(trend: Trend) -> Iterator[str]:
    yield f"{trend.workload}, {trend.stack}, {trend.platform}"
    yield f"  {wording.count(trend.runs, 'run')} in {trend.unit or 'no unit'}, {BASES[trend.basis]}"
    for change in trend.changes:
        yield f"  {describe_change(change)}"
        for line in change.changed[:_MAX_DIFFERENCES] or ["Nothing that was recorded changed."]:
            yield f"    {line}"
        if len(change.changed) > _MAX_DIFFERENCES:
            yield f"    and {len(change.changed) - _MAX_DIFFERENCES} more"
    no_change = "No change found. " if trend.noise is not None and not trend.changes else ""
    yield f"  {no_change}{describe_sensitivity(trend)}"
