"""Merges the steps of a job's ranks into those of the job."""

import math
from collections.abc import Iterable
from dataclasses import replace

from paceline.logs.steps import Parsed, fill_in
from paceline.records.steps import Step
from paceline.stats.clock import read_clock
from paceline.stats.steady import cost, find_dropped, scored_steps
from paceline.stats.work import evened

# Ranks that step together differ by less than this, and the first of them is kept.
_SLOWER = 1.001


def merge_ranks(ranks: Iterable[Parsed]) -> Parsed:
    """Take the times of the slowest rank, the losses of the first that has any, and note where another's are higher.

    One whole rank is taken, since ranks that step together still book the same wait on different steps.
    """
    slowest, slowest_pace = Parsed(), 0.0
    merged: dict[int, Step] = {}
    highest: dict[int, float] = {}
    for rank in ranks:
        pace = _pace(rank)
        fuller = len(rank.steps) > len(slowest.steps) + 2 or not slowest.format
        if fuller or (len(rank.steps) >= len(slowest.steps) - 2 and pace > _SLOWER * slowest_pace):
            slowest, slowest_pace = rank, pace
        for step in rank.steps:
            merged[step.step] = fill_in(merged[step.step], step) if step.step in merged else step
            if step.loss is not None:
                loss = rank.highest_losses.get(step.step, step.loss)
                highest[step.step] = max(loss, highest.get(step.step, -math.inf))
    own = {step.step: step for step in slowest.steps}
    steps = tuple(_with_times_of(own.get(number), merged[number]) for number in sorted(merged))
    higher = {
        step.step: highest[step.step] for step in steps if step.loss is not None and highest[step.step] > step.loss
    }
    return replace(slowest, steps=steps, highest_losses=higher)


def _with_times_of(slowest: Step | None, merged: Step) -> Step:
    """Each rank's clock has its own start, so no time is taken from another."""
    if slowest is merged:
        return merged
    if slowest is None:
        return replace(merged, time=None)
    return replace(fill_in(slowest, merged), loss=merged.loss, time=slowest.time)


def _pace(rank: Parsed) -> float:
    """Return a rank's mean time for a unit of work after its warm-up, with the time that it does not claim."""
    scored = scored_steps(rank.steps, find_dropped(rank.steps))
    if not (costs := [each for each in map(cost, evened(scored)) if each]):
        return 0
    clock = read_clock(rank.steps, scored)
    stretch = clock.stretch if clock and clock.best_seconds() else 1
    return stretch * sum(costs) / len(costs)
