"""Holds the seconds that a program claims against the times at which its steps were logged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from paceline.records.steps import Step

# A line that follows the one before within this share of a step came out of the same buffer.
_BUNCHED = 0.05
# Timestamps time single steps if their resolution is below this share of a step.
_FINE = 0.1


@dataclass(frozen=True)
class Clock:
    """What the times of one launch's lines say about its scored steps. All seconds are for one step."""

    # By step: the time since the line before, and what the program claims.
    elapsed: dict[int, float]
    claimed: dict[int, float]
    # Whether `elapsed` is right for single steps, and not only in sum.
    exact: bool
    # The time that passed over the time that is claimed, and by how much that may be off.
    stretch: float
    error: float

    @property
    def fits(self) -> bool:
        """Whether the claims can be of this clock at all. A replayed or simulated log claims far more than passed."""
        return self.stretch >= 0.5

    @property
    def hides_time(self) -> bool:
        return self.stretch - self.error > 1

    def best_seconds(self) -> dict[int, float] | None:
        """Return each step's seconds by the clock, or None if it knows no better than the claims."""
        if self.exact and self.fits:
            return self.elapsed
        if self.hides_time:
            return {number: seconds * self.stretch for number, seconds in self.claimed.items()}
        return None


def read_clock(steps: Sequence[Step], scored: Sequence[Step]) -> Clock | None:
    """Read the clock over the `scored` ones among a launch's steps. Returns None if too few have a time."""
    numbers = {step.step for step in scored}
    elapsed, claimed, spans = {}, {}, {}
    for before, step in pairwise(steps):
        # Where the steps of two launches meet, the numbers begin anew.
        if step.step in numbers and step.step > before.step and step.time is not None and before.time is not None:
            spans[step.step] = step.step - before.step
            # A clock that is set back says nothing about that step.
            gap = (step.time - before.time) / spans[step.step] if step.time >= before.time else step.seconds or 0
            elapsed[step.step] = max(gap, 1e-7)
            if step.seconds and math.isfinite(step.seconds):
                claimed[step.step] = step.seconds
    if not elapsed or len(elapsed) < 0.9 * len(numbers):
        return None
    gaps = [elapsed[number] * spans[number] for number in elapsed]
    resolution, mean_gap = resolution_of(steps), sum(gaps) / len(gaps)
    expected = {number: claimed.get(number, mean_gap / spans[number]) for number in elapsed}
    bunched = [number for number in elapsed if elapsed[number] < _BUNCHED * expected[number]]
    exact = resolution <= _FINE * mean_gap and len(bunched) <= 0.2 * len(elapsed)
    total = sum(expected[number] * spans[number] for number in elapsed)
    error = resolution
    if bunched and not exact:
        # The first line that is scored may have waited in a buffer, for as long as a bunch takes.
        error += median(gap for gap in gaps if gap >= 0.999 * mean_gap)
    return Clock(elapsed, claimed, exact, sum(gaps) / total, error / total)


def resolution_of(steps: Sequence[Step]) -> float:
    """Return the unit of the timestamps' last digit, in seconds."""
    times = [step.time for step in steps[:200] if step.time is not None]
    return next((10.0**-digits for digits in range(4) if all(round(time, digits) == time for time in times)), 1e-6)
