"""Finds the steady state among the steps of a launch, and summarises it."""

import math
from collections.abc import Collection, Iterable, Sequence
from statistics import median

from paceline.records.steps import Dropped, Step, Summary

# Compilation lands in the first step or, where a framework's clock lags by one, in the second.
ALWAYS_WARM_UP = 2
# A step this many times faster than the typical one timed a dispatch, not the work.
BOGUS_SPEEDUP = 3


def cost(step: Step) -> float | None:
    """Time per unit of work. Throughput is preferred because logs round seconds to three decimals."""
    rate, seconds = step.tokens_per_s_per_device, step.seconds
    if rate is not None:
        return 1 / rate if 0 < rate < math.inf else None
    return seconds if seconds is not None and 0 < seconds < math.inf else None


def find_dropped(steps: Sequence[Step]) -> tuple[Dropped, ...]:
    """Find the warm-up and bogus steps. Slow steps after the warm-up are stalls, and stay."""
    reasons = {step.step: "warm-up" for step in steps[:ALWAYS_WARM_UP]}
    costs = {}
    for step in steps[ALWAYS_WARM_UP:]:
        if (step_cost := cost(step)) is None:
            reasons[step.step] = "no timing"
        else:
            costs[step.step] = step_cost
    if costs:
        numbers = list(costs)
        late = [costs[number] for number in numbers[len(numbers) // 2 :]]
        typical = median(late)
        band = max(0.1 * typical, 4 * 1.48 * median(abs(value - typical) for value in late))
        floor = min(typical, median(costs.values())) / BOGUS_SPEEDUP
        for number in numbers[: len(numbers) // 2]:
            if floor <= costs[number] <= typical + band:
                break
            reasons[number] = "warm-up"
        reasons |= {number: "too fast to be a real step" for number in numbers if costs[number] < floor}
    return tuple(Dropped(number, reasons[number]) for number in sorted(reasons))


def steady_steps(steps: Iterable[Step], dropped: Collection[Dropped]) -> list[Step]:
    numbers = {drop.step for drop in dropped}
    return [step for step in steps if step.step not in numbers]


def summarise(steps: Sequence[Step], dropped: Collection[Dropped]) -> Summary:
    """The medians of the steady steps."""
    steady = steady_steps(steps, dropped)
    return Summary(
        step_seconds=median_of(step.seconds for step in steady),
        tokens_per_s_per_device=median_of(step.tokens_per_s_per_device for step in steady),
        tflops_per_device=median_of(step.tflops_per_device for step in steady),
        steady_steps=len(steady),
    )


def median_of(values: Iterable[float | None]) -> float | None:
    """The median of the finite values, or None if there is none."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    return median(known) if known else None
