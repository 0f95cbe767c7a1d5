"""One launch of each arm, step by step. Slowdowns are in log time, and positive where the candidate is slower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

BLOCKS = 4
SMALLEST_STALL = 0.05
# How much less than independent ones correlated steps are taken to say, at the worst.
_MOST_CORRELATION = 50


@dataclass(frozen=True, eq=False)
class PairEstimate:
    """The candidate's slowdown in one pair of launches."""

    # Of the total time.
    slowdown: float
    # Of `slowdown`, from the steps between pauses. It knows nothing of what differs between launches.
    variance: float
    # By how much the figures' rounding may have moved `slowdown`. More pairs do not average that out.
    doubt: float = 0
    # Each step's place in its launch, and its cost in each arm. All are empty if there are no steps to follow.
    places: tuple[int, ...] = ()
    baseline: tuple[float, ...] = ()
    candidate: tuple[float, ...] = ()
    # The robust standard deviation of one step's slowdown.
    step_noise: float = 0
    # The place of each step at which one arm alone stalled, and its share of the time: negative for the baseline.
    stalls: tuple[tuple[int, float], ...] = ()


def estimate_pair(
    baseline: Sequence[float], candidate: Sequence[float], *, places: Sequence[int] = (), doubt: float = 0
) -> PairEstimate:
    """Estimate a pair from the costs of matching steps. A stall that hits the same step of both arms cancels."""
    before, after = np.array(baseline, float), np.array(candidate, float)
    places = tuple(places or range(len(before)))
    level = float(np.median(after / before))
    differences = np.log(after / before)
    noise = robust_deviation(differences)
    middle = float(np.median(differences))
    stalled = np.flatnonzero(np.abs(differences - middle) > max(SMALLEST_STALL, 4 * noise))
    excess = after - level * before
    shares = np.where(excess > 0, excess / after.sum(), excess / (level * before.sum()))
    return PairEstimate(
        slowdown=math.log(after.sum() / before.sum()),
        variance=_variance_of_mean(differences),
        doubt=doubt,
        places=places,
        baseline=tuple(baseline),
        candidate=tuple(candidate),
        step_noise=noise,
        stalls=tuple((places[index], float(shares[index])) for index in stalled),
    )


def estimate_cycles(baseline: Sequence[float], candidate: Sequence[float]) -> PairEstimate:
    """Estimate a pair from the middle half of a collective test's cycles, which only repeat one measurement."""
    differences = np.log(np.array(candidate, float) / np.array(baseline, float))
    count = len(differences)
    slowdown = float(np.sort(differences)[count // 4 : count - count // 4].mean())
    return PairEstimate(slowdown, _block_variance(differences), step_noise=robust_deviation(differences))


def robust_deviation(values: Floats) -> float:
    return 1.48 * float(np.median(np.abs(values - np.median(values))))


def sample_variance(values: Sequence[float]) -> float:
    """The variance, or zero for one value. Exact arithmetic, as in `statistics`, slows simulations tenfold."""
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)


def _variance_of_mean(differences: Floats) -> float:
    """Blocks that differ far more than neighbouring steps do show a change of pace, which is no noise."""
    if len(differences) < 2 * BLOCKS:
        return _block_variance(differences)
    neighbours = (1.48 * float(np.median(np.abs(np.diff(differences))))) ** 2 / 2
    return min(_block_variance(differences), _MOST_CORRELATION * neighbours / len(differences))


def _block_variance(differences: Floats) -> float:
    """Neighbouring steps are correlated, so the spread comes from blocks.

    Clipping to the quartiles leaves about a quarter of the variance, which cancels the division by four blocks.
    """
    clipped = np.clip(differences, *np.quantile(differences, (0.25, 0.75)))
    return sample_variance([float(block.mean()) for block in np.array_split(clipped, min(BLOCKS, len(clipped)))])
