"""How long a running launch may go without a step before it counts as hung."""

import math
import time
from dataclasses import dataclass

from paceline.launch.live import LiveLaunch
from paceline.spec.model import Gate

LONGEST_START = 3600
# Ranks that compute before their first step get this many times as long. A collective that hangs computes too.
BUSY_FACTOR = 5
# An agent looks at least twice in this time.
_BUSY_SECONDS = 25


@dataclass
class Watchdog:
    """Learns the pace from the launches that it has seen."""

    gate: Gate
    longest_start: float | None = None
    longest_wait: float = 0
    # From start to end, of a watched workload's launches.
    longest_whole: float = 0

    def learn(self, launch: LiveLaunch) -> None:
        if launch.startup is not None:
            self.longest_start = max(self.longest_start or 0, launch.startup)
        if launch.plan.workload.watched and launch.ended and not launch.failure:
            self.longest_whole = max(self.longest_whole, launch.ended - launch.started)
            if launch.startup is None:
                self.longest_start = max(self.longest_start or 0, self.longest_whole)
        self.longest_wait = max(self.longest_wait, launch.longest_wait)

    def limit(self, launch: LiveLaunch) -> float:
        """Return the seconds after its last progress at which this launch counts as hung."""
        if not launch.plan.framework.has_steps:
            return math.inf
        # A tenth of the budget leaves time to see whether a hang recurs.
        least = min(max(self.gate.budget / 10, 5), 60)
        if launch.startup is None:
            if self.gate.start_timeout:
                return self.gate.start_timeout
            if self.longest_start is None:
                # A program that has no step shows nothing until it ends.
                return math.inf if launch.plan.workload.watched else LONGEST_START
            # One arm may compile or autotune for much longer than the other.
            limit = max(min(4 * least, 180), 10 * self.longest_start)
            return max(limit, min(BUSY_FACTOR * limit, LONGEST_START)) if _computes(launch) else limit
        if self.gate.hang_timeout:
            return self.gate.hang_timeout
        if launch.plan.timing and not launch.plan.timing.steps:
            least = max(least, 10 * self.longest_whole)
        if launch.profiled or any(map(launch.plan.workload.options.get, launch.plan.framework.solo_options)):
            return LONGEST_START
        # Until the pace shows, the next step may compile again, or sit in a buffer.
        unsure = 2 * launch.startup if launch.waits < 2 else 0
        # Each further program starts as slowly as the first.
        if len(launch.plan.framework.programs(launch.plan.workload)) > 1:
            unsure = BUSY_FACTOR * max(launch.startup, self.longest_start or 0)
        # Nothing is known of a program's evaluations and checkpoints until a survey has ended.
        if launch.plan.surveying:
            unsure = max(unsure, 10 * self.longest_whole or self.gate.budget / 3)
        return max(least, 10 * max(self.longest_wait, launch.longest_wait), unsure)


def _computes(launch: LiveLaunch) -> bool:
    recently = time.monotonic() - _BUSY_SECONDS
    return any(rank.last_busy and rank.last_busy > recently for rank in launch.ranks if rank.running)
