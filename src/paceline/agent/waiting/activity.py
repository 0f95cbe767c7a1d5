"""Measures, from outside, the time that a rank spends on anything but waiting for the other ranks.

Ranks that step together take equally long. The slow one computes, queues for a CPU, sleeps or is stopped for longer,
and the others wait for it meanwhile. The kernel counts the first two, and the other two are sampled.
"""

import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypedDict

from .quota import read_quota
from .threads import MainState, Threads, wakeups

# Sampling starts at the first pace, and slows down to the second as the launch goes on.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.1
# Neighbouring windows are joined once there are this many.
_MOST_WINDOWS, _WINDOW_SECONDS = 32, 0.08
# So many steps are left out, as they compile.
_WARM_UP_STEPS = 3
_LATE_SECONDS = 0.002
# A thread that serves sockets is known only by being seen to wait for them, so it is looked for several times.
_FIRST_LOOKS = 6


class Window(NamedTuple):
    """A stretch of a rank's time, without that in which it was parked. All but the last two are seconds."""

    seconds: float
    stopped: float
    sleeping: float
    # As in CpuTimes.
    main: float
    workers: float
    network: float
    queued: float
    # As in CpuQuota.
    periods: float
    throttled: float


class Activity(TypedDict):
    """What was measured of a rank. Times are in seconds since it was started."""

    # Each window's start and end, and then its fields.
    windows: list[list[float]]
    # From the end of its warm-up to its last step. None for a rank that tells of no steps.
    steady: tuple[float, float] | None
    # In cores.
    quota: float | None


class ActivitySampler:
    """Samples one rank from the launch's first step to the rank's end, but not while it is parked.

    `find_processes` returns the process that trains and the rank's keeper.
    """

    def __init__(self, find_processes: Callable[[], tuple[int, int]], *, enabled: bool) -> None:
        self._find_processes, self._enabled = find_processes, enabled
        self._origin = time.monotonic()
        self._begun = threading.Lock()
        self._running = threading.Event()
        self._running.set()
        self._ended = False
        self._step: int | None = None
        self._steps = 0
        self._steady: tuple[float, float] | None = None
        self._windows: list[list[float]] = []
        self._quota: float | None = None

    def begin(self) -> None:
        """Start sampling, unless that has been done."""
        if self._enabled and self._begun.acquire(blocking=False):
            threading.Thread(target=self._run, daemon=True).start()

    def note_step(self, step: int) -> None:
        if step == self._step:
            return
        self._step, self._steps = step, self._steps + 1
        if self._steps >= _WARM_UP_STEPS:
            now = self._clock()
            self._steady = (self._steady[0] if self._steady else now), now
        self.begin()

    def pause(self) -> None:
        self._running.clear()

    def resume(self) -> None:
        self._running.set()

    def finish(self) -> Activity | None:
        """Stop sampling, and return what there is."""
        self._ended = True
        self._running.set()
        windows = [[round(value, 4) for value in window] for window in self._windows]
        return Activity(windows=windows, steady=self._steady, quota=self._quota) if windows else None

    def _clock(self) -> float:
        return time.monotonic() - self._origin

    def _run(self) -> None:
        time.sleep(_LONGEST_PAUSE / 2)  # A short program may be over by then.
        with suppress(OSError, ValueError):  # The process has ended.
            if not self._ended:
                self._sample(_Probe(*self._find_processes()))

    def _sample(self, probe: "_Probe") -> None:
        length, pause = _WINDOW_SECONDS, _FIRST_PAUSE
        while not self._ended:
            began = self._clock()
            window = probe.close_window(self._sample_states(probe, length, pause))
            windows = [*self._windows, [began, self._clock(), *window]]
            if len(windows) == _MOST_WINDOWS:
                windows = list(map(_joined, windows[::2], windows[1::2]))
                length, pause = 2 * length, min(1.5 * pause, _LONGEST_PAUSE)
            self._windows = windows
            if probe.quota:  # A process that is ending has left its cgroup.
                self._quota = probe.quota.cores

    def _sample_states(self, probe: "_Probe", length: float, pause: float) -> dict[MainState, float]:
        """Add up the main thread's time in each state, for so many seconds. Steps must not be in tune with it."""
        seconds: dict[MainState, float] = {"stopped": 0, "sleeping": 0, "other": 0}
        while sum(seconds.values()) < length and not self._ended:
            self._running.wait()
            began, planned = time.monotonic(), pause * random.uniform(0.5, 1.5)
            time.sleep(planned)
            if self._running.is_set():
                state = probe.state(is_late=time.monotonic() - began > planned + _LATE_SECONDS)
                # Telling a sleep from polling takes time too, in which the rank's CPU time goes on counting.
                seconds[state] += time.monotonic() - began
        return seconds


class _Probe:
    """Reads one rank's state and counters."""

    def __init__(self, pid: int, keeper: int) -> None:
        self._pid, self._keeper, self._threads = pid, keeper, Threads(pid)
        for _ in range(_FIRST_LOOKS):
            time.sleep(_FIRST_PAUSE)
            self._threads.cpu_times()
        self._keepers_wakeups = wakeups(keeper)
        self.quota = read_quota(pid)

    def state(self, *, is_late: bool) -> MainState:
        """Tell the main thread's state. If the whole node was stopped, the sample is late and the idle keeper woke."""
        if is_late:
            before, self._keepers_wakeups = self._keepers_wakeups, wakeups(self._keeper)
            if self._keepers_wakeups != before:
                return "stopped"
        return self._threads.main_state()

    def close_window(self, seconds: dict[MainState, float]) -> Window:
        before, self.quota = self.quota, read_quota(self._pid)
        periods = throttled = 0
        if before and self.quota and before.cores == self.quota.cores:
            periods, throttled = self.quota.periods - before.periods, self.quota.throttled - before.throttled
        cpu = self._threads.cpu_times()
        return Window(sum(seconds.values()), seconds["stopped"], seconds["sleeping"], *cpu, periods, throttled)


def _joined(first: list[float], second: list[float]) -> list[float]:
    return [first[0], second[1], *map(sum, zip(first[2:], second[2:], strict=True))]
