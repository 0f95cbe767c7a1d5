"""Puts both launches of a pair on the time that really passed."""

import math
from statistics import median
from typing import NamedTuple

from paceline.records.launch import Launch
from paceline.records.steps import Rounding
from paceline.stats.clock import Clock, read_clock
from paceline.stats.steady import ALWAYS_WARM_UP, cost, scored_steps, warm_up_length
from paceline.stats.work import evened, find_work, on_clock

# Between programs that claim far more time than they take, the clock decides only a gap beyond both of these.
_EXTRA_SECONDS, _EXTRA_FACTOR = 0.3, 1.25
# While the baseline is still warming up, a step of the candidate's counts if it is this many times as long.
_PAUSE = 1.1
# A check of the claims that is coarser than this share is told of.
_COARSE = 0.01


class Timed(NamedTuple):
    """Two launches with only their scored steps, on the best clock that both have."""

    launches: list[Launch]
    # By how much their slowdown may be off, besides the rounding of their figures, and why.
    doubt: float = 0
    why: str | None = None
    # How far the claims were taken on trust although there is a clock.
    trusted: str | None = None


def time_pair(baseline: Launch, candidate: Launch) -> Timed:
    """Let the clock overrule what the programs claim, wherever it knows better."""
    own, scored = (scored_steps(launch.steps, launch.dropped) for launch in (baseline, candidate))
    # The baseline's warm-up must not hide what the candidate does meanwhile.
    warming = baseline.steps[ALWAYS_WARM_UP : warm_up_length(baseline.steps, baseline.dropped)]
    early = {step.step for step in warming} & {step.step for step in scored}
    launches = [
        launch.model_copy(update={"steps": tuple(steps), "dropped": ()})
        for launch, steps in (
            (baseline, [*(step for step in warming if step.step in early), *own]),
            (candidate, scored),
        )
    ]
    clocks = [
        read_clock(whole.steps, launch.steps) if whole.clock == "log" else None
        for whole, launch in zip((baseline, candidate), launches, strict=True)
    ]
    timed = _on_clocks(launches, *clocks)
    first, second = map(_with_even_work, timed.launches)
    return timed._replace(launches=[_without_warm_up(first, second, early), second])


def _on_clocks(launches: list[Launch], first: Clock | None, second: Clock | None) -> Timed:
    if first and second:
        return _on_both_clocks(launches, [first, second])
    # Time that only one arm's log can show may be in the other's too.
    if (clock := first or second) and clock.hides_time and clock.claimed and clock.stretch > 1.001:
        stamped, bare = launches if first else launches[::-1]
        why = (
            f"The timestamps of {stamped.name} show {clock.stretch - 1:.1%} more time than its lines claim, and "
            f"{bare.name} has none to check. Give both logs timestamps."
        )
        return Timed(launches, doubt=math.log(clock.stretch), why=why)
    return Timed(launches)


def _on_both_clocks(launches: list[Launch], clocks: list[Clock]) -> Timed:
    if any(clock.fits for clock in clocks):
        by_step = all(clock.exact for clock in clocks)
    else:
        before, after = (sum(clock.elapsed.values()) / len(clock.elapsed) for clock in clocks)
        by_step = after > _EXTRA_FACTOR * before and (after - before) * len(clocks[1].elapsed) > _EXTRA_SECONDS
        if not by_step:
            # Figures that are made up are exact.
            exact = [launch.model_copy(update={"rounding": Rounding()}) for launch in launches]
            return Timed(exact, trusted="The lines claim over twice the time that passed, so their claims are judged.")
    if by_step:
        return Timed([_retimed(launch, clock.elapsed) for launch, clock in zip(launches, clocks, strict=True)])
    doubt, timed = 0.0, []
    for launch, clock in zip(launches, clocks, strict=True):
        seconds = clock.best_seconds()
        timed.append(_retimed(launch, seconds) if seconds else launch)
        if seconds and not clock.exact:
            doubt += clock.error / clock.stretch
    if doubt:
        why = "More time passed than the lines claim, and their timestamps are too coarse or bunched to say how much."
        return Timed(timed, doubt=doubt, why=why)
    if max(clock.error for clock in clocks) <= _COARSE:
        return Timed(timed)
    trusted = (
        "The timestamps agree with the seconds that the lines claim, but are too coarse or bunched to rule out a "
        "little time between steps. Print finer ones, or run more steps."
    )
    return Timed(timed, trusted=trusted)


def _retimed(launch: Launch, seconds: dict[int, float]) -> Launch:
    """Put a launch on a clock. Its rates are then only as exact as its work is known."""
    steps = [step for step in launch.steps if step.step in seconds]
    work = find_work(steps, seconds)
    rounding = Rounding(tokens_per_s_per_device=work.rounding if work else None)
    return launch.model_copy(update={"steps": on_clock(steps, seconds), "clock": "hook", "rounding": rounding})


def _with_even_work(launch: Launch) -> Launch:
    return launch.model_copy(update={"steps": tuple(filter(cost, evened(launch.steps)))})


def _without_warm_up(baseline: Launch, candidate: Launch, early: set[int]) -> Launch:
    """Drop the `early` steps of the baseline's warm-up, but for those in which the candidate pauses."""
    before, after = ({step.step: cost(step) or 0 for step in launch.steps} for launch in (baseline, candidate))
    if not (early and (later := (before.keys() & after.keys()) - early)):
        return baseline
    level = median(after[number] / before[number] for number in later)
    kept = [
        step
        for step in baseline.steps
        if step.step not in early or after.get(step.step, 0) > _PAUSE * level * before[step.step]
    ]
    return baseline.model_copy(update={"steps": tuple(kept)})
