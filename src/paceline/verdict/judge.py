"""The one way to judge valid pairs, whether Paceline launched them or only read their logs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from paceline.records.counts import count
from paceline.records.result import Cause, GateResult, LaunchNoise, Measure, SuiteResult, Verdict
from paceline.stats.decision import MAX_PAIRS, Decision, Rule, decide, pairs_needed
from paceline.stats.loss import compare_losses
from paceline.verdict.failures import losses
from paceline.verdict.measures import Pair, Series, collect_series
from paceline.verdict.results import invalid

_WORST_FIRST = (Verdict.REGRESSION, Verdict.INVALID, Verdict.INCONCLUSIVE, Verdict.PASS)


def judge(pairs: Sequence[Pair], rule: Rule, *, same_work: bool) -> GateResult:
    """Judge valid pairs by their worst measure and by their losses.

    `inconclusive` means "go on" for as long as the rule has room for more pairs.
    """
    measured = collect_series(pairs, same_work=same_work)
    if not measured:
        reason = "The arms share no figure to compare. Both must log tokens/s, or seconds for the same work."
        return invalid("nothing was measured", reason)
    rule = replace(rule, measures=len(measured))
    decided = [(series, decide(series.estimates, rule)) for series in measured]
    series, worst = min(decided, key=lambda each: (_WORST_FIRST.index(each[1].verdict), each[1].ratio))
    verdict, cause, (headline, *reasons) = worst.verdict, _cause(worst), _explain(worst, series, rule)
    if len(decided) > 1:
        alike = sum(decision.verdict == verdict for _, decision in decided)
        reasons.append(f"That is the worst of {len(decided)} measures, of which {alike} have this verdict.")

    curves = ([losses(launch) for launch in arm] for arm in zip(*pairs, strict=True))
    divergence = compare_losses(*curves, same_work=same_work, last_look=len(pairs) >= rule.room)
    if divergence and divergence.certain:
        verdict, cause, headline = Verdict.REGRESSION, Cause.LOSS, "the candidate's loss diverges"
        reasons.insert(0, divergence.sentence)
    elif divergence and verdict == Verdict.PASS:
        verdict, headline = Verdict.INCONCLUSIVE, "the candidate's loss may diverge"
        reasons.insert(0, f"{divergence.sentence} More launches would show whether that is chance.")

    if assumption := _describe_assumed_noise(worst.launch_noise, rule):
        reasons.append(assumption)
    more_pairs = None
    if verdict == Verdict.INCONCLUSIVE:
        undecided = [each.estimates for each, decision in decided if decision.verdict == Verdict.INCONCLUSIVE]
        more_pairs = max((pairs_needed(each, rule) - len(pairs) for each in undecided), default=1)
    return GateResult(
        verdict=verdict,
        cause=cause,
        ratio=worst.ratio,
        interval=worst.interval,
        headline=f"{verdict.capitalize()}: {headline}",
        reasons=tuple(reasons),
        measures=tuple(_as_record(each, decision) for each, decision in decided if decision.interval),
        tolerance=rule.tolerance,
        pairs=len(pairs),
        took_turns=any(pair.baseline.took_turns for pair in pairs),
        launch_noise=worst.launch_noise,
        more_pairs=more_pairs,
        stalls=tuple(series.stalls),
    )


def judge_suite(results: Sequence[GateResult]) -> SuiteResult:
    """Give a suite the worst of its workloads' verdicts."""
    counts = Counter(result.verdict for result in results)
    found = [verdict for verdict in _WORST_FIRST if counts[verdict]]
    headline = f"{found[0].capitalize()}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in found)}"
    return SuiteResult(verdict=found[0], results=tuple(results), headline=headline)


def pair_limit_remark(result: GateResult) -> str:
    """Return a remark to append if more of the same pairs would not be enough, and otherwise nothing."""
    if result.pairs + (result.more_pairs or 0) <= MAX_PAIRS:
        return ""
    return f" A gate stops at {MAX_PAIRS} pairs, so run more steps in each, widen the tolerance or use quieter nodes."


def _cause(decision: Decision) -> Cause | None:
    if decision.verdict != Verdict.REGRESSION:
        return None
    return Cause.STALLS if decision.by_stalls else Cause.SLOWDOWN


def _describe_assumed_noise(noise: LaunchNoise, rule: Rule) -> str | None:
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


def _as_record(series: Series, decision: Decision) -> Measure:
    assert decision.interval
    return Measure(
        name=series.name,
        unit=series.unit,
        ratio=decision.ratio,
        interval=decision.interval,
        verdict=decision.verdict,
        baseline=median(series.baseline),
        candidate=median(series.candidate),
        pair_ratios=tuple(math.exp(-estimate.slowdown) for estimate in series.estimates),
    )


def _explain(decision: Decision, series: Series, rule: Rule) -> list[str]:
    """Put a decision into words: a headline, and then reasons."""
    change, tolerance = _change(decision.ratio), _percent(rule.tolerance)
    where = f" at {series.name}" if rule.measures > 1 else ""
    if not decision.interval:
        return [f"the candidate measures {change} so far", "There are too few pairs for an interval."]
    low, high = decision.interval
    measured = (
        f"Over {count(len(series.estimates), 'pair')} of launches the candidate's throughput{where} is "
        f"{decision.ratio:.3f} times the baseline's, between {low:.3f} and {high:.3f}."
    )
    if decision.by_stalls:
        stalls = decision.stalls
        counted = (
            f"The candidate stalled {stalls.candidate} times and the baseline {stalls.baseline}; the stalls "
            f"took {stalls.share:.1%} of the candidate's time, which its typical step does not show."
        )
        sure = decision.verdict == Verdict.REGRESSION
        return ["the candidate stalls" if sure else "the candidate may stall more often", counted, measured]
    if decision.verdict == Verdict.REGRESSION:
        return [
            f"the candidate is {change}{where}",
            measured,
            f"It is slower beyond doubt; the tolerance is {tolerance}.",
        ]
    if decision.verdict == Verdict.INCONCLUSIVE:
        doubt = f"A slowdown of {tolerance} is neither shown nor ruled out."
        return [f"the candidate measures {change}{where}, but the noise is too large", measured, doubt]
    ruled_out = f"A slowdown of {tolerance} is ruled out."
    if low > 1:
        return [f"the candidate is {change}{where}", measured, ruled_out]
    return [f"the candidate measures {change}{where}, and is not {tolerance} slower", measured, ruled_out]


def _change(ratio: float) -> str:
    if round(ratio, 3) == 1:
        return "the same"
    if ratio >= 2:
        return f"{ratio:.2f} times as fast"
    return f"{abs(ratio - 1):.1%} {'faster' if ratio > 1 else 'slower'}"


def _percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"
