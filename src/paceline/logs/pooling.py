"""Merges several launches of one arm into one, so that no launch of the arm that has fewer counts twice."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from paceline.records.launch import Launch
from paceline.records.steps import Dropped, Step
from paceline.stats.clock import resolution_of
from paceline.stats.steady import NO_TIMING, WARM_UP, cost, median_of, warm_up_length
from paceline.stats.work import evened


def pool(launches: Sequence[Launch]) -> Launch:
    """Take each step's mean over the launches that have it past their warm-up. A median would hide pauses that move."""
    if len(launches) == 1 or launches[0].sizes:
        by_cycle = zip(*(launch.sizes for launch in launches), strict=False)
        sizes = tuple(replace(rows[0], seconds=median_of(row.seconds for row in rows) or 0) for rows in by_cycle)
        return launches[0].model_copy(update={"sizes": sizes})
    warm_ups = [warm_up_length(launch.steps, launch.dropped) for launch in launches]
    timelines = [_with_gaps(launch.steps) for launch in launches]
    # The mean of coarse timestamps must not look finer than they are.
    units = [resolution_of(launch.steps) for launch in launches if any(step.time for step in launch.steps)]
    longest = max(timelines, key=len)
    steps, now = [], 0.0
    for place, template in enumerate(longest):
        alike = [timeline[place] for timeline in timelines if place < len(timeline)]
        warm = [
            timeline[place]
            for timeline, warm_up in zip(timelines, warm_ups, strict=True)
            if warm_up <= place < len(timeline)
        ] or alike
        now += _mean(step.time for step in warm) or 0
        per_token = _mean(1 / rate if (rate := step.tokens_per_s_per_device) else None for step in warm)
        mean = replace(
            template,
            # No launch's divergence is hidden.
            loss=max((step.loss for step in alike if step.loss is not None), default=None),
            seconds=_mean(step.seconds for step in warm),
            tokens_per_s_per_device=1 / per_token if per_token else None,
            time=round(now, -round(math.log10(max(units)))) if units else None,
        )
        steps.append(mean)
    dropped = [Dropped(step.step, WARM_UP) for step in steps[: min(warm_ups)]]
    dropped += [Dropped(step.step, NO_TIMING) for step in steps[min(warm_ups) :] if not cost(step)]
    highest: dict[int, float] = {}
    for number, loss in (each for launch in launches for each in launch.highest_losses.items()):
        highest[number] = max(loss, highest.get(number, loss))
    return launches[0].model_copy(update={"steps": tuple(steps), "dropped": tuple(dropped), "highest_losses": highest})


def _with_gaps(steps: Sequence[Step]) -> list[Step]:
    """Replace each step's time by that since the line before: by the timestamps, or else as the line claims."""
    timeline = [replace(steps[0], time=0)]
    for before, step in zip(steps, evened(steps)[1:], strict=False):
        if step.time is not None and before.time is not None:
            timeline.append(replace(step, time=step.time - before.time))
        else:
            timeline.append(replace(step, time=(step.seconds or 0) * (step.step - before.step)))
    return timeline


def _mean(values: Iterable[float | None]) -> float | None:
    """The mean, or None if a value is missing."""
    listed = list(values)
    known = [value for value in listed if value is not None]
    return fmean(known) if len(known) == len(listed) else None
