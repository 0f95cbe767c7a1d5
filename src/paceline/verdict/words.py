"""Puts the decision on a measure into plain words."""

import math
from typing import NamedTuple

from paceline.records.counts import count
from paceline.records.phrases import change, confidence, ordinal, ranges, size, span
from paceline.records.result import LaunchNoise, Verdict
from paceline.stats.decision import Decision, Rule
from paceline.stats.slowdown import period_of
from paceline.verdict.measures import Series


class Words(NamedTuple):
    headline: str
    reasons: list[str]
    # Whether pauses, and not the typical step, make most of a slowdown.
    by_pauses: bool = False


def explain(decision: Decision, series: Series, rule: Rule) -> Words:
    """Say what happened and how much, how sure that is, and what made the difference."""
    where = f" at {series.name}" if rule.measures > 1 else ""
    if not decision.interval:
        headline = f"the candidate measures {change(decision.ratio)}{where} so far"
        return Words(headline, ["There are too few pairs for an interval."])
    low, high = decision.interval
    interval = f"({span(low, high, around=decision.ratio)}) at {confidence(decision.confidence)}"
    figure = f"{change(decision.ratio)}{where} {interval}"
    tolerance = _percent(rule.tolerance)
    ratio, least, most = (f"{each:.3f}" if each >= 0.1 else f"{each:.3g}" for each in (decision.ratio, low, high))
    speed = "speed from start to exit" if series.name == "wall time" else f"sustained throughput{where}"
    reasons = [
        f"Over {count(len(series.estimates), 'pair')} of launches the candidate's {speed} is "
        f"{ratio} times the baseline's, between {least} and {most}."
    ]
    pauses, lost = _pauses(decision, series)
    by_pauses = decision.ratio < 1 and lost > -math.log(decision.ratio) / 2
    cost = f"{pauses} cost {size(-100 * math.expm1(-lost))}%"
    typical = f"The typical step is {change(math.exp(-decision.pattern.typical))}"
    if lost > rule.threshold / 4:
        reasons.append(f"{typical}, and {cost}.")
    elif decision.verdict == Verdict.REGRESSION and series.steps:
        reasons.append(f"{typical}: pauses do not make the difference.")
    if decision.verdict == Verdict.REGRESSION:
        reasons.append(f"It is slower beyond doubt; the tolerance is {tolerance}.")
        if by_pauses:
            return Words(f"the candidate stalls, and is {figure}: {cost}", reasons, by_pauses)
        return Words(f"the candidate is {figure}", reasons)
    if decision.verdict == Verdict.INCONCLUSIVE:
        reasons += [f"A slowdown of {tolerance} is neither shown nor ruled out.", *dict.fromkeys(series.doubts)]
        return Words(f"the candidate measures {figure}, {_obstacle(series, rule, by_pauses)}", reasons)
    reasons.append(f"A slowdown of {tolerance} is ruled out.")
    if series.steps and decision.worst_total:
        reasons.append(_random_pauses(decision.worst_total, series))
    reasons += dict.fromkeys(series.trusted)
    if low > 1:
        return Words(f"the candidate is {figure}", reasons)
    return Words(f"the candidate measures {figure}, and is not {tolerance} slower", reasons)


def _pauses(decision: Decision, series: Series) -> tuple[str, float]:
    """Name the candidate's pauses, and return the slowdown that they make."""
    pattern = decision.pattern
    if decision.by_total:
        return "pauses at varying steps", -math.log(decision.ratio) - pattern.typical
    steps = [series.steps[place] for place in pattern.pauses]
    if not steps:
        return "pauses", 0
    if period := period_of(steps):
        return f"pauses every {ordinal(period)} step from step {steps[0]}", pattern.paused
    if len(steps) > 2 and pattern.pauses[-1] - pattern.pauses[0] == len(steps) - 1:
        return f"slow steps from {steps[0]} to {steps[-1]}", pattern.paused
    return f"pauses at step{'s' if len(steps) > 1 else ''} {ranges(steps, limit=6)}", pattern.paused


def _obstacle(series: Series, rule: Rule, by_pauses: bool) -> str:
    if series.doubts and max(estimate.doubt for estimate in series.estimates) > rule.threshold / 2:
        return "but the logs' rounding or timestamps are too coarse"
    return "and may stall" if by_pauses else "but the noise is too large"


def _random_pauses(worst_total: float, series: Series) -> str:
    unseen = f"ones that are rarer than 1 in {max(1, series.timed_steps // 3):,} steps"
    if worst_total >= 0.9995:
        return f"Pauses at random steps do not make it slower either, but for {unseen}."
    return f"Pauses at random steps are not ruled out if they make it up to {change(worst_total)}, nor {unseen}."


def describe_assumed_noise(noise: LaunchNoise, rule: Rule, pairs: int) -> str | None:
    """Say where the launch noise came from, unless it was measured."""
    if noise.source == "default" and not rule.assumed_noise(pairs):
        return (
            f"The effect stands out even from a launch noise of {noise.value:.0%}, so no more pairs were needed. "
            "If your launches differ by more, set gate.launch_noise."
        )
    if noise.source == "default":
        return (
            f"With room for only {count(rule.room, 'pair')}, the interval assumes the default launch noise of "
            f"{noise.value:.0%}, which is sound only on the same, exclusive nodes."
        )
    if noise.source == "history":
        return f"The interval assumes a launch noise of {noise.value:.2%}, from the history."
    if noise.source == "spec":
        return f"The interval assumes the given launch noise of {_percent(noise.value)}."
    return None


def _percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
