"""Merges several launches of one arm into one, so that no launch of the arm that has fewer counts twice."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from paceline.records.launch import Launch
from paceline.records.steps import Dropped, Size, Step
from paceline.stats.clock import resolution_of
from paceline.stats.steady import NO_TIMING, WARM_UP, cost, median_of, warm_up_length
from paceline.stats.work import evened
from paceline.verdict.measures import timed_sizes


def pool(launches: Sequence[Launch]) -> Launch:
    """Take each step's mean over the launches that are past their warm-up. A median would hide pauses that move."""
    if len(launches) == 1:
        return launches[0]
    if launches[0].sizes:
        return launches[0].model_copy(update={"sizes": tuple(_pooled_sizes(launches))})
    # Steps are merged by position, under the numbers of the launch that starts earliest.
    launches = sorted(launches, key=lambda launch: launch.steps[0].step)
    warm_ups = [warm_up_length(launch.steps, launch.dropped) for launch in launches]
    timelines = [_with_gaps(launch.steps) for launch in launches]
    longest = max(timelines, key=len)
    timelines = [_continued(timeline, longest, max(warm_ups)) for timeline in timelines]
    # The mean of coarse timestamps must not look finer than they are.
    units = [resolution_of(launch.steps) for launch in launches if any(step.time for step in launch.steps)]
    steps: list[Step] = []
    now = 0.0
    for place, alike in enumerate(zip(*timelines, strict=True)):
        warm = [step for step, warm_up in zip(alike, warm_ups, strict=True) if place >= warm_up] or alike
        if place:
            now += (_mean(step.time for step in warm) or 0) * (alike[0].step - steps[-1].step)
        per_token = _mean(1 / rate if (rate := step.tokens_per_s_per_device) else None for step in warm)
        mean = replace(
            alike[0],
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


def _pooled_sizes(launches: Sequence[Launch]) -> Iterator[Size]:
    """Take each cycle's median time over the launches, which have the same measures."""
    measures = [timed_sizes(launch) for launch in launches]
    for name in measures[0]:
        for rows in zip(*(each[name] for each in measures), strict=False):
            yield replace(rows[0], seconds=median_of(row.seconds for row in rows) or 0)


def _with_gaps(steps: Sequence[Step]) -> list[Step]:
    """Replace each line's time by a step's since the line before: by the timestamps, or else as the line claims."""
    timeline = [replace(steps[0], time=0)]
    for before, step in zip(steps, evened(steps)[1:], strict=False):
        if step.time is not None and before.time is not None:
            timeline.append(replace(step, time=(step.time - before.time) / (step.step - before.step)))
        else:
            timeline.append(replace(step, time=step.seconds or 0))
    return timeline


def _continued(timeline: list[Step], longest: list[Step], warm_up: int) -> list[Step]:
    """Let a shorter launch go on like the longest, at its own pace. No step is then cut off, and no launch diluted."""
    end = len(timeline)

    def pace(figure: Callable[[Step], float | None]) -> float:
        own, other = (sum(figure(step) or 0 for step in steps[warm_up:end]) for steps in (timeline, longest))
        return own / other if own and other else 1

    claimed, elapsed, shift = pace(cost), pace(lambda step: step.time), timeline[-1].step - longest[end - 1].step
    return timeline + [
        replace(
            step,
            step=step.step + shift,
            loss=None if shift else step.loss,
            seconds=step.seconds and step.seconds * claimed,
            tokens_per_s_per_device=step.tokens_per_s_per_device and step.tokens_per_s_per_device / claimed,
            time=step.time and step.time * elapsed,
        )
        for step in longest[end:]
    ]


def _mean(values: Iterable[float | None]) -> float | None:
    """The mean, or None if a value is missing."""
    listed = list(values)
    known = [value for value in listed if value is not None]
    return fmean(known) if len(known) == len(listed) else None
