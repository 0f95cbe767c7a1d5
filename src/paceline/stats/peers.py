"""Whether a speed is low beside its peers', or beside its own earlier ones."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import TypeVar

Key = TypeVar("Key")

FEWEST_RUNS = 3
_RUNS_IN_A_ROW = 5
_CHANCE = 0.002


def peer_medians(values: Mapping[Key, float]) -> dict[Key, float]:
    """Return, for each value, the higher median of all the others. One that is alone has none."""
    if len(values) < 2:
        return {}
    order = sorted(values, key=values.__getitem__)
    middle = (len(order) - 1) // 2
    return {key: values[order[middle + 1 if place <= middle else middle]] for place, key in enumerate(order)}


def is_clearly_lower(samples: Sequence[float], others: Sequence[float], *, suspects: int) -> bool:
    """Tell whether samples rank so far below the others that chance hardly explains it (Mann-Whitney).

    The chance of a false alarm is shared among all the `suspects`.
    """
    # It is slow to load, and most runs have no suspect.
    from scipy.stats import mannwhitneyu

    return bool(mannwhitneyu(samples, others, alternative="less", method="asymptotic").pvalue < _CHANCE / suspects)


def usual_speed(earlier: Sequence[float]) -> float | None:
    """Return the highest median of five runs in a row, which neither slow runs nor one lucky run can move."""
    if len(earlier) < FEWEST_RUNS:
        return None
    starts = range(max(1, len(earlier) - _RUNS_IN_A_ROW + 1))
    return max(median_low(earlier[start : start + _RUNS_IN_A_ROW]) for start in starts)
