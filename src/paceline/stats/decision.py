"""The sequential test on pairs. docs/verdict.md explains the rule, and benchmarks/error_rates.py tests it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from scipy.special import ndtri, stdtrit

from paceline.records.result import LaunchNoise, Verdict
from paceline.stats.pair import PairEstimate, sample_variance
from paceline.stats.slowdown import Pattern, SlowdownEstimate, stepwise_estimate, total_estimate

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
# Student's t is widest with few pairs, so that is where most of the false alarms are spent.
EARLY_ALARMS = {3: 0.0015, 4: 0.0015, 5: 0.001}
# The total times, and the ceiling on the noise, are second ways to an alarm. Each gets this much at a look.
SECOND_ALARM = 0.0002
# Launches on the same nodes are taken never to differ by more than this, in turns and one after the other.
CEILING_IN_TURNS, CEILING = 0.05, 0.1
# The total is preferred once it differs from the stepwise estimate by so many standard errors.
_DIFFERS = 3.5


@dataclass(frozen=True)
class Rule:
    """The parameters of the sequential test."""

    tolerance: float
    # How many pairs the budget has room for, including those that are done.
    room: int
    launch_noise: float | None = None
    # False alarms are shared among the measures. Wrong passes need not be: all must pass.
    measures: int = 1
    # And among the points of a matrix.
    points: int = 1
    # Assumed where there is no `launch_noise`, and no room to measure it.
    fallback: LaunchNoise = DEFAULT_LAUNCH_NOISE
    # A launch noise that is surely too large. An effect that stands out even from that needs no more pairs.
    ceiling: float | None = None

    @property
    def threshold(self) -> float:
        """The tolerance as a slowdown in log time."""
        return -math.log1p(-self.tolerance)

    @property
    def comparisons(self) -> int:
        """How many share the false alarms."""
        return self.measures * self.points

    def assumed_noise(self, pairs: int) -> LaunchNoise | None:
        """The launch noise to assume at so many pairs, or None if the pairs' own spread is to tell."""
        if pairs >= ENOUGH_PAIRS:
            return None
        if self.launch_noise is not None:
            return LaunchNoise(value=self.launch_noise, source="spec")
        return self.fallback if self.room < ENOUGH_PAIRS else None

    def tails(self, pairs: int) -> tuple[float, float]:
        """The chances of a false alarm and of a wrong pass that the look at so many pairs may take."""
        if self.room == 1:
            alarm, miss = ONLY_LOOK_TAILS
        else:
            alarm, miss = LAST_LOOK_TAILS if pairs >= self.room else TAILS
            alarm = EARLY_ALARMS.get(pairs, alarm)
        return alarm / self.comparisons, miss


class SlowdownBounds(NamedTuple):
    """A slowdown in log time, with its confidence bounds."""

    mean: float
    low: float
    high: float
    error: float
    noise: LaunchNoise


@dataclass(frozen=True)
class Decision:
    """The outcome of one look at the pairs. `inconclusive` means "go on" while there is budget left."""

    verdict: Verdict
    ratio: float
    # None while there are too few pairs for one.
    interval: tuple[float, float] | None
    confidence: float
    launch_noise: LaunchNoise
    pattern: Pattern
    # Whether the figures are those of the total times, as pauses at random steps matter.
    by_total: bool = False
    # The lowest ratio that such pauses leave possible.
    worst_total: float | None = None


def decide(pairs: Sequence[PairEstimate], rule: Rule) -> Decision:
    """Judge the pairs so far."""
    return _Evidence(pairs).decide(rule, len(pairs))


def pairs_needed(pairs: Sequence[PairEstimate], rule: Rule) -> int | None:
    """Forecast how many pairs in all would give a verdict, if the next ones look like these. None if none would."""
    evidence, count = _Evidence(pairs), len(pairs) + 1
    while count < 10**6:
        if evidence.decide(replace(rule, room=count), count).verdict != Verdict.INCONCLUSIVE:
            return count
        count = math.ceil(count * 1.1)
    return None if evidence.doubt else count


class _Evidence:
    """Both estimates of some pairs, which can be judged as if there were more like them."""

    def __init__(self, pairs: Sequence[PairEstimate]) -> None:
        self._pairs = len(pairs)
        self._total = total_estimate(pairs)
        stepwise, self._pattern = stepwise_estimate(pairs)
        # With one or two pairs, nothing is known to recur.
        self._stepwise = stepwise if len(pairs) > 2 else self._total
        self._step_noise = fmean(pair.step_noise for pair in pairs)
        self.doubt = max(pair.doubt for pair in pairs)

    def decide(self, rule: Rule, count: int) -> Decision:
        alarm, miss = rule.tails(count)
        stepwise = self._bounds(self._stepwise, rule, count, (alarm, miss))
        if not stepwise:
            noise = LaunchNoise(value=math.sqrt(max(self._total.between, self._total.within)), source="measured")
            return Decision(Verdict.INCONCLUSIVE, _ratio(self._stepwise.mean), None, 0, noise, self._pattern)
        total = stepwise
        if self._stepwise is not self._total:
            total = self._bounds(self._total, rule, count, (SECOND_ALARM / rule.comparisons, miss)) or stepwise
        verdict, chosen = self._combine(stepwise, total, rule)
        return Decision(
            verdict=verdict,
            ratio=_ratio(chosen.mean),
            interval=(_ratio(chosen.high), _ratio(chosen.low)),
            confidence=1 - alarm - miss,
            launch_noise=chosen.noise,
            pattern=self._pattern,
            by_total=chosen is not stepwise,
            worst_total=_ratio(total.high),
        )

    def _combine(self, stepwise: SlowdownBounds, total: SlowdownBounds, rule: Rule) -> tuple[Verdict, SlowdownBounds]:
        """Give the stepwise verdict, unless pauses at random steps stand out from the machine's own."""
        verdict, of_total = _verdict(stepwise, rule), _verdict(total, rule)
        if verdict == of_total:
            return verdict, total if self._totals_differ() else stepwise
        if of_total == Verdict.REGRESSION:
            return of_total, total
        lost = total.mean > stepwise.mean and total.mean - total.error > rule.threshold / 2
        # One slow launch among quiet ones is as large as its own standard error, however slow it is.
        trimmed_away = min(total.mean, total.mean - stepwise.mean) > rule.threshold
        if verdict == Verdict.PASS and (lost or trimmed_away):
            return Verdict.INCONCLUSIVE, total
        if verdict == Verdict.REGRESSION and total.mean + total.error < 0:
            return (of_total if self._totals_differ() else Verdict.INCONCLUSIVE), total
        return verdict, stepwise

    def _totals_differ(self) -> bool:
        gaps = [whole - steps for whole, steps in zip(self._total.by_pair, self._stepwise.by_pair, strict=True)]
        gap = abs(self._total.mean - self._stepwise.mean)
        return self._pairs >= ENOUGH_PAIRS and gap > max(0.005, _DIFFERS * math.sqrt(sample_variance(gaps) / len(gaps)))

    def _bounds(
        self, estimate: SlowdownEstimate, rule: Rule, count: int, tails: tuple[float, float]
    ) -> SlowdownBounds | None:
        """Bound the slowdown at `count` pairs like these. Returns None if that is too few."""
        if assumed := rule.assumed_noise(count):
            return self._around(estimate, assumed, count, [-float(ndtri(tail)) for tail in tails])
        own = None
        if count > 2:
            # A forecast from too few pairs to show their launch noise keeps the assumed one.
            noise = rule.assumed_noise(1) if self._pairs < 3 else None
            freedom = count - 1 - estimate.trimmed * count // self._pairs
            own = self._around(estimate, noise, count, [-float(stdtrit(freedom, tail)) for tail in tails])
        if rule.ceiling and count < ENOUGH_PAIRS and not (own and _verdict(own, rule) != Verdict.INCONCLUSIVE):
            ceiling = rule.ceiling if rule.ceiling < CEILING else max(rule.ceiling, 3 * self._step_noise)
            noise = LaunchNoise(value=ceiling, source="default")
            quantiles = [-float(ndtri(tail)) for tail in (SECOND_ALARM / rule.comparisons, SECOND_ALARM)]
            at_worst = self._around(estimate, noise, count, quantiles)
            if _verdict(at_worst, rule) != Verdict.INCONCLUSIVE:
                return at_worst
        return own

    def _around(
        self, estimate: SlowdownEstimate, assumed: LaunchNoise | None, count: int, widths: Sequence[float]
    ) -> SlowdownBounds:
        """Lay so many standard errors below and above. A few pairs can agree by luck, so their steps set a floor."""
        variance = max(estimate.between, estimate.within + (assumed.value**2 if assumed else 0))
        error = math.sqrt(variance / count)
        below, above = (math.hypot(width * error, self.doubt) for width in widths)
        noise = assumed or LaunchNoise(value=math.sqrt(variance), source="measured")
        return SlowdownBounds(estimate.mean, estimate.mean - below, estimate.mean + above, error, noise)


def _verdict(bounds: SlowdownBounds, rule: Rule) -> Verdict:
    # Rounding must not pass a slowdown of exactly the tolerance.
    if bounds.high < rule.threshold - 1e-6:
        return Verdict.PASS
    if bounds.low > 0 and bounds.mean >= 0.75 * rule.threshold:
        return Verdict.REGRESSION
    return Verdict.INCONCLUSIVE


def _ratio(slowdown: float) -> float:
    return math.exp(-max(-20, min(20, slowdown)))
