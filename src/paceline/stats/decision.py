"""The sequential test on pairs. docs/verdict.md explains the rule, and benchmarks/error_rates.py tests it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from scipy.special import ndtri, stdtrit

from paceline.records.result import LaunchNoise, Verdict
from paceline.stats.pair import PairEstimate, sample_variance

# Every look spends some of the error rates, so looks thin out.
LOOKS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64)
MAX_PAIRS = LOOKS[-1]
# From this many pairs on, their own spread is the launch noise.
ENOUGH_PAIRS = 5
DEFAULT_LAUNCH_NOISE = LaunchNoise(value=0.01, source="default")
# One look's chance of a false alarm and of a wrong pass. The last look spends what the early ones left.
TAILS = (0.0005, 0.005)
LAST_LOOK_TAILS = (0.0005, 0.015)
ONLY_LOOK_TAILS = (0.008, 0.045)
STALL_Z = 3.3


@dataclass(frozen=True)
class Rule:
    """The parameters of the sequential test."""

    tolerance: float
    # How many pairs the budget has room for, including those that are done.
    room: int
    launch_noise: float | None = None
    # False alarms are shared among the measures. Wrong passes need not be: all must pass.
    measures: int = 1
    # Assumed where there is no `launch_noise`, and no room to measure it.
    fallback: LaunchNoise = DEFAULT_LAUNCH_NOISE

    @property
    def threshold(self) -> float:
        """The tolerance as a slowdown in log time."""
        return -math.log1p(-self.tolerance)

    def assumed_noise(self, pairs: int) -> LaunchNoise | None:
        """The launch noise to assume at so many pairs, or None if the pairs' own spread is to tell."""
        if pairs >= ENOUGH_PAIRS:
            return None
        if self.launch_noise is not None:
            return LaunchNoise(value=self.launch_noise, source="spec")
        return self.fallback if self.room < ENOUGH_PAIRS else None


@dataclass(frozen=True)
class Stalls:
    """How many stalls each arm had alone, in all pairs."""

    candidate: int
    baseline: int
    # What they cost the candidate beyond the baseline, as a share of its time.
    share: float
    # How sure it is that the candidate has more.
    z: float


@dataclass(frozen=True)
class Decision:
    """The outcome of one look at the pairs. `inconclusive` means "go on" while there is budget left."""

    verdict: Verdict
    ratio: float
    # None while there are too few pairs for one.
    interval: tuple[float, float] | None
    launch_noise: LaunchNoise
    stalls: Stalls
    # The stalls decided the verdict, or held back a pass.
    by_stalls: bool = False


def decide(pairs: Sequence[PairEstimate], rule: Rule) -> Decision:
    """Judge the pairs so far, by their typical step and by their stalls."""
    mean = fmean(pair.slowdown for pair in pairs)
    bounds = _bounds(pairs, rule, len(pairs))
    typical = _typical_verdict(mean, bounds, rule)
    stalls = _stalls(pairs)
    # Faster steps pay for stalls, but only by as much as the interval proves.
    proven_speedup = max(1, _ratio(bounds[1])) if bounds else 1
    stalls_matter = (1 - stalls.share) * proven_speedup <= 1 - rule.threshold / 2
    verdict = typical
    if stalls_matter and stalls.z >= STALL_Z:
        verdict = Verdict.REGRESSION
    elif stalls_matter and stalls.z >= 1 and typical == Verdict.PASS:
        verdict = Verdict.INCONCLUSIVE
    measured = LaunchNoise(value=math.sqrt(_pair_variance(pairs, None)), source="measured")
    interval = (_ratio(bounds[1]), _ratio(bounds[0])) if bounds else None
    noise = rule.assumed_noise(len(pairs)) or measured
    return Decision(verdict, _ratio(mean), interval, noise, stalls, by_stalls=verdict != typical)


def pairs_needed(pairs: Sequence[PairEstimate], rule: Rule) -> int:
    """Forecast how many pairs in all would give a verdict, if the next ones look like these."""
    decision = decide(pairs, rule)
    if decision.by_stalls:
        return max(len(pairs) + 1, math.ceil(len(pairs) * (STALL_Z / decision.stalls.z) ** 2))
    mean = fmean(pair.slowdown for pair in pairs)
    count = len(pairs) + 1
    while count < 10**6:
        if _typical_verdict(mean, _bounds(pairs, replace(rule, room=count), count), rule) != Verdict.INCONCLUSIVE:
            break
        count = math.ceil(count * 1.1)
    return count


def _typical_verdict(mean: float, bounds: tuple[float, float] | None, rule: Rule) -> Verdict:
    """The verdict on the typical step, stalls aside."""
    # Rounding must not pass a slowdown of exactly the tolerance.
    if bounds and bounds[1] < rule.threshold - 1e-6:
        return Verdict.PASS
    if bounds and bounds[0] > 0 and mean >= 0.75 * rule.threshold:
        return Verdict.REGRESSION
    return Verdict.INCONCLUSIVE


def _pair_variance(pairs: Sequence[PairEstimate], assumed: LaunchNoise | None) -> float:
    """The variance of one pair. A few pairs can agree by luck, so their steps set a floor."""
    between = sample_variance([pair.slowdown for pair in pairs])
    return max(between, fmean(pair.variance for pair in pairs) + (assumed.value**2 if assumed else 0))


def _bounds(pairs: Sequence[PairEstimate], rule: Rule, count: int) -> tuple[float, float] | None:
    """The confidence bounds of the slowdown at `count` pairs like these, or None if that is too few."""
    assumed = rule.assumed_noise(count)
    if not assumed and count < 3:
        return None
    if rule.room == 1:
        alarm, miss = ONLY_LOOK_TAILS
    elif count >= rule.room:
        alarm, miss = LAST_LOOK_TAILS
    else:
        alarm, miss = TAILS
    tails = (alarm / rule.measures, miss)
    below, above = (-float(ndtri(tail) if assumed else stdtrit(count - 1, tail)) for tail in tails)
    # A forecast from too few pairs to show their launch noise keeps the assumed one.
    if not assumed and len(pairs) < 3:
        assumed = rule.assumed_noise(1)
    error = math.sqrt(_pair_variance(pairs, assumed) / count)
    mean = fmean(pair.slowdown for pair in pairs)
    return mean - below * error, mean + above * error


def _stalls(pairs: Sequence[PairEstimate]) -> Stalls:
    candidate = sum(len(pair.candidate_stalls) for pair in pairs)
    baseline = sum(len(pair.baseline_stalls) for pair in pairs)
    surplus = [len(pair.candidate_stalls) - len(pair.baseline_stalls) for pair in pairs]
    scatter = len(pairs) * sample_variance(surplus)
    total = sum(pair.total for pair in pairs)
    share = sum(pair.stalled for pair in pairs) / total if total else 0.0
    return Stalls(candidate, baseline, share, sum(surplus) / math.sqrt(max(1, candidate + baseline, scatter)))


def _ratio(slowdown: float) -> float:
    return math.exp(-max(-20, min(20, slowdown)))
