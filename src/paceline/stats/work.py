"""Works out how much each step did from its rate and its seconds, and gives it the rate for other seconds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Literal, NamedTuple

from paceline.records.steps import Step

Rate = Literal["tokens_per_s_per_device", "tflops_per_device"]

# Logs print three decimals.
HALF_DIGIT = 0.0005
# Steps whose work differs by less than this factor, rounding aside, do the same.
_SAME = 1.001


class Work(NamedTuple):
    """The tokens or TFLOP of one device in one step."""

    mean: float
    # By step, if steps differ, as packed batches do. Otherwise it is empty.
    varying: dict[int, float]
    # The share by which rounding may have moved `mean`.
    rounding: float = 0


def find_work(
    steps: Sequence[Step], seconds: Mapping[int, float] | None = None, rate: Rate = "tokens_per_s_per_device"
) -> Work | None:
    """Find the steps' work. The `seconds` of a clock supply the digits that the steps' own lack."""
    rates = {step.step: value for step in steps if (value := getattr(step, rate)) is not None and 0 <= value < math.inf}
    timed = [value * seconds[number] for number, value in rates.items() if value and seconds and number in seconds]
    by_clock = median(timed) if timed else None
    claimed = {
        step.step: step.seconds
        for step in steps
        if step.step in rates and step.seconds is not None and 0 <= step.seconds < math.inf
    }
    if not any(rates[number] * time for number, time in claimed.items()):
        return Work(by_clock, {}) if by_clock else None
    in_time = HALF_DIGIT if all(round(time, 3) == time for time in claimed.values()) else 0
    in_rate = HALF_DIGIT if all(round(value, 3) == value for value in rates.values()) else 0
    low = max(max(0, rates[number] - in_rate) * (time - in_time) for number, time in claimed.items())
    high = min((rates[number] + in_rate) * (time + in_time) for number, time in claimed.items())
    if low > _SAME * high:
        varying = {number: rates[number] * time for number, time in claimed.items() if time}
        return Work(fmean(varying.values()), varying)
    if by_clock and low <= by_clock <= high:
        work = by_clock
    else:
        # From the step in which rounding matters least.
        best = max(claimed, key=lambda number: min(rates[number], claimed[number]))
        work = rates[best] * claimed[best]
    return Work(work, {}, max(0, high - work, work - low) / work)


def on_clock(steps: Sequence[Step], seconds: Mapping[int, float]) -> tuple[Step, ...]:
    """Give steps these seconds in place of their own, and the rates that follow. Only their work is kept."""
    tokens, tflops = find_work(steps, seconds), find_work(steps, seconds, "tflops_per_device")

    def rate(work: Work | None, number: int) -> float | None:
        return work.varying.get(number, work.mean) / seconds[number] if work and seconds.get(number) else None

    return tuple(
        replace(
            step,
            seconds=seconds.get(step.step),
            tokens_per_s_per_device=rate(tokens, step.step),
            tflops_per_device=rate(tflops, step.step),
        )
        for step in steps
    )


def evened(steps: Sequence[Step]) -> list[Step]:
    """Give each step the rate that it would have with the mean work, so that a mean of 1 / rate is time over work."""
    if not (work := find_work(steps)):
        return list(steps)
    return [
        replace(step, tokens_per_s_per_device=work.mean / step.seconds)
        if step.seconds and 0 < step.seconds < math.inf and (work.varying or not step.tokens_per_s_per_device)
        else step
        for step in steps
    ]
