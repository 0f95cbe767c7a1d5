"""Makes steps of the laps that a watched launch's processes reported."""

import math
from collections.abc import Iterator, Sequence

from paceline.agent.watch.messages import HookLap
from paceline.launch.live import LiveLaunch, RankState
from paceline.logs.steps import Parsed, parse_lines
from paceline.records.steps import Step

_FORMAT = "calls"


def each_process(live: LiveLaunch) -> Iterator[tuple[RankState, Parsed]]:
    """Yield the steps of each process that called the step function. A lap is one step of its mean time."""
    for rank in live.ranks:
        for steps in filter(None, map(_steps, rank.laps.values())):
            yield rank, Parsed(_FORMAT, steps)


def single_losses(live: LiveLaunch) -> dict[int, float]:
    """Return the first process's early losses, and any loss that is not finite."""
    losses: dict[int, float] = {}
    for laps in _laps_by_process(live):
        for step, loss in (each for lap in laps for each in lap["single_losses"]):
            if step not in losses or not math.isfinite(loss):
                losses[step] = loss
    # What the program logs cannot be matched with its calls, but a NaN is one wherever it was.
    for rank in (rank for rank in live.ranks if rank.laps):
        logged = parse_lines(rank.lines, live.plan.formats).steps
        losses |= {step.step: step.loss for step in logged if step.loss is not None and not math.isfinite(step.loss)}
    return losses


def first_nan(live: LiveLaunch) -> int | None:
    """Return the first step by which a NaN was seen among the step function's outputs."""
    return min((lap["step"] for laps in _laps_by_process(live) for lap in laps if lap["nan"]), default=None)


def _laps_by_process(live: LiveLaunch) -> Iterator[Sequence[HookLap]]:
    for rank in live.ranks:
        yield from rank.laps.values()


def _steps(laps: Sequence[HookLap]) -> tuple[Step, ...]:
    steps: list[Step] = []
    now = 0.0
    for lap in laps:
        if lap["seconds"] is None:  # the calls after the last whole lap
            break
        if steps:
            now += lap["seconds"]
        seconds = lap["seconds"] / (lap["step"] - steps[-1].step) if steps else None
        steps.append(Step(lap["step"], seconds=seconds, loss=lap["loss"], time=now))
    return tuple(steps)
