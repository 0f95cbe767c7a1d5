"""Finds the steady state among the steps of a launch, and summarises it."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise, takewhile
from statistics import fmean, median

from paceline.records.steps import Dropped, Step, Summary
from paceline.stats.clock import read_clock
from paceline.stats.work import evened, on_clock

# Compilation lands in the first step or, where a framework's clock lags by one, in the second.
ALWAYS_WARM_UP = 2
# A step this many times faster than the typical one timed a dispatch, not the work.
BOGUS_SPEEDUP = 3
# A warm-up dies away. A step that takes this many times as long as the one before is a pause.
_PAUSE = 1.5
# So many steps that are too fast may end a warm-up. More in a row are the pace of a launch that slows down later.
_MOST_DISPATCHES = 3
WARM_UP, NO_TIMING, TOO_FAST = "warm-up", "no timing", "too fast to be a real step"


def cost(step: Step) -> float | None:
    """Time per unit of work. Throughput is preferred because logs round seconds to three decimals."""
    rate, seconds = step.tokens_per_s_per_device, step.seconds
    if rate is not None:
        return 1 / rate if 0 < rate < math.inf else None
    return seconds if seconds is not None and 0 < seconds < math.inf else None


def find_dropped(steps: Sequence[Step]) -> tuple[Dropped, ...]:
    """Find the warm-up and bogus steps. Slow steps after the warm-up are stalls, and stay."""
    reasons = {step.step: WARM_UP for step in steps[:ALWAYS_WARM_UP]}
    costs = {}
    for step in steps[ALWAYS_WARM_UP:]:
        if (step_cost := cost(step)) is None:
            reasons[step.step] = NO_TIMING
        else:
            costs[step.step] = step_cost
    if costs:
        numbers = list(costs)
        late = [costs[number] for number in numbers[len(numbers) // 2 :]]
        typical = median(late)
        band = max(0.1 * typical, 4 * 1.48 * median(abs(value - typical) for value in late))
        floor = min(typical, median(costs.values())) / BOGUS_SPEEDUP
        before = cost(steps[ALWAYS_WARM_UP - 1]) or math.inf
        for number in numbers[: len(numbers) // 2]:
            if floor <= costs[number] <= typical + band or (before >= floor and costs[number] > _PAUSE * before):
                break
            reasons[number], before = WARM_UP, costs[number]
        reasons |= {number: TOO_FAST for number in numbers if costs[number] < floor}
    return tuple(Dropped(number, reasons[number]) for number in sorted(reasons))


def steady_steps(steps: Iterable[Step], dropped: Collection[Dropped]) -> list[Step]:
    numbers = {drop.step for drop in dropped}
    return [step for step in steps if step.step not in numbers]


def scored_steps(steps: Sequence[Step], dropped: Collection[Dropped]) -> list[Step]:
    """List the steps whose time counts: all from the end of the warm-up on.

    That includes those that are too fast, since the rest of their time is booked on a neighbour, and those without a
    rate, which may have taken time all the same.
    """
    return list(steps[warm_up_length(steps, dropped) :])


def warm_up_length(steps: Sequence[Step], dropped: Collection[Dropped]) -> int:
    """Count the steps before the first one that is scored."""
    reasons = {drop.step: drop.reason for drop in dropped}
    first = next((index for index, step in enumerate(steps) if step.step not in reasons), len(steps))
    fast = list(takewhile(lambda step: reasons[step.step] == TOO_FAST, reversed(steps[:first])))
    return first - len(fast) if len(fast) > _MOST_DISPATCHES else first


def warm_up_seconds(steps: Sequence[Step], dropped: Collection[Dropped]) -> float:
    """Return how much longer the warm-up after the first step took than as many steady steps would have."""
    scored = scored_steps(steps, dropped)
    times = {step.step: step.seconds or 0 for step in steps}
    for before, step in pairwise(steps):
        if step.time is not None and before.time is not None:
            times[step.step] = max(times[step.step], (step.time - before.time) / (step.step - before.step))
    if not scored:
        return 0
    typical = median(times[step.step] for step in scored)
    warming = [(before, step) for before, step in pairwise(steps) if step.step < scored[0].step]
    return sum(max(0, times[step.step] - typical) * (step.step - before.step) for before, step in warming)


def logged_startup(steps: Sequence[Step]) -> float | None:
    """Return what a log shows of its start-up: the first step's seconds, which hold the compiling, and the warm-up."""
    if not steps or steps[0].seconds is None or not math.isfinite(steps[0].seconds):
        return None
    return steps[0].seconds + warm_up_seconds(steps, find_dropped(steps))


def summarise(steps: Sequence[Step], dropped: Collection[Dropped]) -> Summary:
    """The medians of the steady steps, and the sustained figures."""
    steady, scored = steady_steps(steps, dropped), scored_steps(steps, dropped)
    if (clock := read_clock(steps, scored)) and (seconds := clock.best_seconds()):
        scored = list(on_clock(scored, seconds))
    per_token = _mean_of(1 / rate for step in evened(scored) if (rate := step.tokens_per_s_per_device))
    return Summary(
        step_seconds=median_of(step.seconds for step in steady),
        tokens_per_s_per_device=median_of(step.tokens_per_s_per_device for step in steady),
        tflops_per_device=median_of(step.tflops_per_device for step in steady),
        steady_steps=len(steady),
        sustained_step_seconds=_mean_of(step.seconds for step in scored),
        sustained_tokens_per_s_per_device=1 / per_token if per_token else None,
    )


def _mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(known) if known else None


def median_of(values: Iterable[float | None]) -> float | None:
    """The median of the finite values, or None if there is none."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    return median(known) if known else None
