"""Reduces one launch of each arm to one observation: in log time, and positive where the candidate is slower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, quantiles

BLOCKS = 4
SMALLEST_STALL = 0.05


@dataclass(frozen=True)
class PairEstimate:
    """The candidate's slowdown in one pair of launches, and each arm's stalls."""

    slowdown: float
    # Of `slowdown`, from the steps alone. It knows nothing of what differs between launches.
    variance: float
    # Positions at which a stall of one arm alone began.
    candidate_stalls: tuple[int, ...] = ()
    baseline_stalls: tuple[int, ...] = ()
    # The time that stalls cost the candidate beyond what they cost the baseline, and its time in all.
    stalled: float = 0
    total: float = 0


def estimate_pair(baseline: Sequence[float], candidate: Sequence[float], *, stalls: bool = True) -> PairEstimate:
    """Estimate a pair from the costs of matching steps. A stall that hits the same step of both arms cancels."""
    differences = [math.log(after / before) for before, after in zip(baseline, candidate, strict=True)]
    count = len(differences)
    slowdown = fmean(sorted(differences)[count // 4 : count - count // 4])
    if count == 1:
        return PairEstimate(slowdown, 0)
    low, middle, high = quantiles(differences, method="inclusive")
    clipped = [min(max(difference, low), high) for difference in differences]
    # Neighbouring steps are correlated, so the spread comes from blocks. The mean of the middle half has
    # four times the variance of the clipped mean, which cancels the division by four blocks.
    blocks = min(BLOCKS, count)
    spread = sample_variance([fmean(clipped[i * count // blocks : (i + 1) * count // blocks]) for i in range(blocks)])
    if not stalls:
        return PairEstimate(slowdown, spread)
    limit = max(SMALLEST_STALL, 4 * 1.48 * median(abs(difference - middle) for difference in differences))
    slow = [index for index, difference in enumerate(differences) if difference > middle + limit]
    fast = [index for index, difference in enumerate(differences) if difference < middle - limit]
    return PairEstimate(
        slowdown,
        spread,
        candidate_stalls=_starts(slow),
        baseline_stalls=_starts(fast),
        stalled=sum(candidate[index] - baseline[index] * math.exp(middle) for index in slow + fast),
        total=sum(candidate),
    )


def sample_variance(values: Sequence[float]) -> float:
    """The variance, or zero for one value. Exact arithmetic, as in `statistics`, slows simulations tenfold."""
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)


def _starts(positions: list[int]) -> tuple[int, ...]:
    """The first of each run of consecutive positions."""
    present = set(positions)
    return tuple(position for position in positions if position - 1 not in present)
