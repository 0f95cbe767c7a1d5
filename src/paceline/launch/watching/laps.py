"""Makes steps of the laps that a watched launch's processes reported."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paceline.agent.protocol import HookLap
from paceline.launch.live import LiveLaunch
from paceline.logs.steps import Parsed, parse_lines
from paceline.records.steps import Step

_FORMAT = "calls"


def each_process(live: LiveLaunch) -> Iterator[Parsed]:
    """Yield the steps of each process that called the step function. A lap is one step of its mean time."""
    for rank in live.ranks:
        logged = parse_lines(rank.lines, live.plan.formats).steps
        # What the program logs cannot be matched with its calls, but a NaN is one wherever it was.
        not_finite = [step.loss for step in logged if step.loss is not None and not math.isfinite(step.loss)]
        for laps in rank.laps.values():
            if steps := _steps(laps, not_finite):
                yield Parsed(_FORMAT, steps)


def first_nan(live: LiveLaunch) -> int | None:
    """Return the first step by which a NaN was seen among the step function's outputs."""
    laps = (lap for rank in live.ranks for each in rank.laps.values() for lap in each)
    return min((lap["step"] for lap in laps if lap["nan"]), default=None)


def _steps(laps: Sequence[HookLap], not_finite: Sequence[float]) -> tuple[Step, ...]:
    steps: list[Step] = []
    now = 0.0
    for lap in laps:
        if lap["seconds"] is None:  # the calls after the last whole lap
            if lap["loss"] is not None and not math.isfinite(lap["loss"]):
                not_finite = [lap["loss"]]
        elif not steps:
            steps.append(Step(lap["step"], loss=lap["loss"], time=0))
        else:
            now += lap["seconds"]
            seconds = lap["seconds"] / (lap["step"] - steps[-1].step)
            steps.append(Step(lap["step"], seconds=seconds, loss=lap["loss"], time=now))
    if steps and not_finite:
        steps[-1] = replace(steps[-1], loss=not_finite[0])
    return tuple(steps)
