"""Every time limit of a job, from the one budget."""

import math
from dataclasses import dataclass

from paceline.spec.model import Spec
from paceline.spec.units import format_duration


@dataclass(frozen=True)
class Timetable:
    """A job's time limits, in seconds from its submission."""

    budget: float
    # The part of the budget that the user has set aside for the queue.
    queue_wait: float | None = None

    @property
    def queue(self) -> float:
        """The longest wait in the queue. A job that has not started by then never does."""
        return min(self.queue_wait, self.budget) if self.queue_wait else self.budget / 2

    @property
    def minutes(self) -> int:
        """The scheduler's time limit, which only backs up the controller's own."""
        return max(1, math.ceil((self.budget - (self.queue_wait or 0)) / 60))

    @property
    def reporting(self) -> float:
        """The time for writing reports: launches end this long before the budget or the lease does."""
        return min(self.budget / 4, 15 + min(self.budget, 60 * self.minutes) / 50, 180)

    def cut_to(self, seconds: float) -> "Timetable":
        """Return the timetable for what is left of the budget. The queue's share goes first."""
        if not self.queue_wait:
            return Timetable(seconds)
        return Timetable(seconds, max(seconds - 60 * self.minutes, 0))

    def describe(self) -> str:
        budget, queue, reporting = map(format_duration, (self.budget, self.queue, self.reporting))
        return f"{budget} in all: up to {queue} in the queue, a time limit of {self.minutes}m, {reporting} to report"


def timetable_of(spec: Spec) -> Timetable:
    # Only kinds of cluster with a queue have this key.
    return Timetable(spec.gate.budget, getattr(spec.cluster, "queue_wait", None))
