"""Two estimates of the sustained slowdown over all pairs, and the steps that make it.

A program's pauses come back at the same steps of each launch, and a machine's do not. The stepwise estimate counts
the first in full and trims the second away. The total counts both, and so also sees a program that pauses at random.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np

from paceline.stats.pair import SMALLEST_STALL, Floats, PairEstimate, robust_deviation, sample_variance

# At each step, this share of the pairs is left out at either end.
TRIM = 0.2
# Every step is lengthened by this share of the typical one before logs are taken, so a near-empty one weighs little.
_PADDING = 0.1


@dataclass(frozen=True)
class SlowdownEstimate:
    """A slowdown in log time, and how much one pair scatters around it."""

    mean: float
    # Each pair's own.
    by_pair: tuple[float, ...]
    # The variance that one pair stands for: as the pairs differ, and as their steps alone would have it.
    between: float
    within: float
    # How many degrees of freedom trimming has taken.
    trimmed: int = 0


@dataclass(frozen=True)
class Pattern:
    """Where in a launch the slowdown is."""

    # Of the typical step.
    typical: float
    # The places at which the candidate alone pauses, launch after launch, and the slowdown that pauses make.
    pauses: tuple[int, ...] = ()
    paused: float = 0


def total_estimate(pairs: Sequence[PairEstimate]) -> SlowdownEstimate:
    """Estimate from each pair's total times. A stall that is not known to recur may be the machine's, and is noise."""
    slowdowns = [pair.slowdown for pair in pairs]
    everywhere = set.intersection(*({(place, share > 0) for place, share in pair.stalls} for pair in pairs))
    recurring = {place for place, _ in everywhere} if len(pairs) > 1 else set()
    within = fmean(pair.variance + _chance_variance(pair, recurring) for pair in pairs)
    return SlowdownEstimate(fmean(slowdowns), tuple(slowdowns), sample_variance(slowdowns), within)


def _chance_variance(pair: PairEstimate, recurring: set[int]) -> float:
    variance = 0.0
    for sign in (1, -1):
        stalls = {place: sign * share for place, share in pair.stalls if sign * share > 0 and place not in recurring}
        if stalls:
            # Small ones come and go around the large ones.
            large = [place for place, share in stalls.items() if share > max(stalls.values()) / 3]
            periodic = set(large) if period_of(large) else set()
            variance += sum(share**2 for place, share in stalls.items() if place not in periodic)
    return variance


def period_of(places: Sequence[int]) -> int | None:
    """Return the distance between three or more evenly spaced places that are not neighbours."""
    distances = {after - before for before, after in pairwise(places)}
    return min(distances) if len(places) > 2 and len(distances) == 1 and min(distances) > 1 else None


def stepwise_estimate(pairs: Sequence[PairEstimate]) -> tuple[SlowdownEstimate, Pattern]:
    """Estimate each step's slowdown over the pairs, and add the steps up by their time."""
    if not all(pair.places for pair in pairs):
        total = total_estimate(pairs)
        return total, Pattern(total.mean)
    level = math.exp(float(np.median([pair.slowdown for pair in pairs])))
    places, lengths, differences = _table(pairs, level)
    count, cut = len(pairs), int(TRIM * len(pairs))
    ordered = np.sort(differences, axis=0)
    centres = ordered[cut : count - cut].mean(axis=0)
    padded = (lengths + _PADDING) * np.exp(centres)
    candidate = np.maximum(padded - _PADDING, 1e-9 * lengths)
    mean = math.log(level * candidate.sum() / lengths.sum())

    # Yuen's variance of a trimmed mean, with each step weighted by its share of the candidate's time.
    winsorised = np.clip(differences, ordered[cut], ordered[count - cut - 1])
    by_pair = mean + (winsorised - centres) @ padded / candidate.sum()
    kept = count - 2 * cut
    inflation = count * (count - 1) / (kept * (kept - 1)) if cut else 1
    between = sample_variance(by_pair.tolist()) * inflation
    estimate = SlowdownEstimate(mean, tuple(by_pair.tolist()), between, fmean(pair.variance for pair in pairs), cut)
    return estimate, _pattern(places, lengths, candidate * level, centres)


def _table(pairs: Sequence[PairEstimate], level: float) -> tuple[list[int], Floats, Floats]:
    """Return the places, the baseline's time at each in typical steps, and each pair's log ratio there less `level`."""
    places = sorted({place for pair in pairs for place in pair.places})
    lengths, differences = np.full((2, len(pairs), len(places)), np.nan)
    for row, pair in enumerate(pairs):
        columns = np.searchsorted(places, pair.places)
        typical = float(np.median(pair.baseline))
        baseline, candidate = np.array(pair.baseline) / typical, np.array(pair.candidate) / (typical * level)
        lengths[row, columns] = baseline
        differences[row, columns] = np.log((candidate + _PADDING) / (baseline + _PADDING))
    if (missing := np.isnan(differences)).any():
        # Launches differ in warm-up and length. A step that a pair lacks is taken to be as it is in most others.
        own = _median(differences, axis=1)[:, None]
        shared = np.where(missing.mean(axis=0) <= 0.5, _median(differences - own, axis=0), 0)
        differences = np.where(missing, own + shared, differences)
    return places, _median(lengths, axis=0), differences


def _median(table: Floats, *, axis: int) -> Floats:
    """The median of what is not NaN. NumPy's own is a hundred times slower on many short rows."""
    ordered, counts = np.sort(table, axis=axis), np.sum(~np.isnan(table), axis=axis, keepdims=True)
    low, high = (np.take_along_axis(ordered, index, axis=axis) for index in ((counts - 1) // 2, counts // 2))
    return np.asarray(((low + high) / 2).squeeze(axis))


def _pattern(places: Sequence[int], baseline: Floats, candidate: Floats, centres: Floats) -> Pattern:
    typical = float(np.median(candidate / baseline))
    offsets = centres - np.median(centres)
    unusual = np.abs(offsets) > max(SMALLEST_STALL, 4 * robust_deviation(centres))
    without = np.where(unusual, typical * baseline, candidate)
    excess = np.where(unusual, candidate - typical * baseline, 0)
    # Name the pauses that matter, and not every step that stands out.
    named = np.flatnonzero(excess > max(0, excess.max()) / 5).tolist()
    return Pattern(
        math.log(typical), tuple(places[index] for index in named), math.log(candidate.sum() / without.sum())
    )
