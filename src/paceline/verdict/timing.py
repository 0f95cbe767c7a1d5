"""Puts both launches of a pair on the time that really passed."""

import math
from typing import NamedTuple

from paceline.records.launch import Launch
from paceline.records.steps import Rounding
from paceline.stats.clock import Clock, on_clock, read_clock
from paceline.stats.steady import scored_steps

# Between programs that claim far more time than they take, the clock decides only a gap beyond both of these.
_EXTRA_SECONDS, _EXTRA_FACTOR = 0.3, 1.25


class Timed(NamedTuple):
    """Two launches with only their scored steps, on the best clock that both have."""

    launches: list[Launch]
    # By how much their slowdown may be off, besides the rounding of their figures, and why.
    doubt: float = 0
    why: str | None = None


def time_pair(baseline: Launch, candidate: Launch) -> Timed:
    """Let the clock overrule what the programs claim, wherever it knows better."""
    launches = [_scored(launch) for launch in (baseline, candidate)]
    first, second = (
        read_clock(whole.steps, scored.steps) if whole.clock == "log" else None
        for whole, scored in zip((baseline, candidate), launches, strict=True)
    )
    if first and second:
        return _on_both_clocks(launches, [first, second])
    # Time that only one arm's log can show may be in the other's too.
    if (clock := first or second) and clock.hides_time and clock.claimed and clock.stretch > 1.001:
        stamped, bare = (baseline, candidate) if first else (candidate, baseline)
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
            return Timed([launch.model_copy(update={"rounding": Rounding()}) for launch in launches])
    if by_step:
        return Timed([_retimed(launch, clock.elapsed) for launch, clock in zip(launches, clocks, strict=True)])
    doubt = 0.0
    for index, clock in enumerate(clocks):
        if seconds := clock.best_seconds():
            launches[index] = _retimed(launches[index], seconds)
            doubt += 0 if clock.exact else clock.error / clock.stretch
    why = "More time passed than the lines claim, and their timestamps are too coarse or bunched to say how much."
    return Timed(launches, doubt=doubt, why=why if doubt else None)


def _scored(launch: Launch) -> Launch:
    return launch.model_copy(update={"steps": tuple(scored_steps(launch.steps, launch.dropped)), "dropped": ()})


def _retimed(launch: Launch, seconds: dict[int, float]) -> Launch:
    steps = on_clock([step for step in launch.steps if step.step in seconds], seconds)
    return launch.model_copy(update={"steps": steps, "clock": "hook", "rounding": Rounding()})
