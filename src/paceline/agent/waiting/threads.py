"""What the kernel tells of another process: what its main thread does now, and how its threads have been scheduled."""

import os
import time
from contextlib import suppress
from typing import Literal, NamedTuple

_POLL_SECONDS = 0.003

# Stopped by a signal, asleep for a time of its own choice, or anything else.
MainState = Literal["stopped", "sleeping", "other"]


class CpuTimes(NamedTuple):
    """Seconds on a CPU, by kind of thread, and those that the first two kinds spent in the queue for one."""

    main: float
    workers: float
    # Threads that serve sockets. Gloo's spins, so its time says little of its rank's speed.
    network: float
    queued: float


class Threads:
    """Looks at one process from outside. Its methods raise OSError once the process has ended."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        # By thread: its nanoseconds on a CPU and in the queue, when they were last read.
        self._before: dict[int, tuple[int, int]] = {}
        self._network_threads: set[int] = set()

    def main_state(self) -> MainState:
        state = self._read(self._pid, "stat").rpartition(b") ")[2][:1]
        if state in (b"T", b"t"):
            return "stopped"
        return "sleeping" if state == b"S" and self._is_asleep() and not self._is_polling() else "other"

    def cpu_times(self) -> CpuTimes:
        """Return the times since the last call. A thread that a CPU quota holds back counts as queued."""
        now, main, workers, network, queued = {}, 0, 0, 0, 0
        for thread in map(int, os.listdir(f"/proc/{self._pid}/task")):  # noqa: PTH208
            with suppress(OSError):  # This thread has ended, or the kernel keeps no such times.
                on_cpu, in_queue, _ = map(int, self._read(thread, "schedstat").split())
                now[thread], before = (on_cpu, in_queue), self._before.get(thread, (0, 0))
                if thread == self._pid:
                    main = on_cpu - before[0]
                elif on_cpu > before[0] and self._serves_sockets(thread):
                    network += on_cpu - before[0]
                    continue
                else:
                    workers += on_cpu - before[0]
                queued += in_queue - before[1]
        self._before = now
        return CpuTimes(main / 1e9, workers / 1e9, network / 1e9, queued / 1e9)

    def _serves_sockets(self, thread: int) -> bool:
        """Tell whether a thread has ever been seen to wait for sockets."""
        if self._wait_channel(thread).startswith((b"ep_poll", b"do_epoll_wait")):
            self._network_threads.add(thread)
        return thread in self._network_threads

    def _is_asleep(self) -> bool:
        return b"nanosleep" in self._wait_channel(self._pid)

    def _is_polling(self) -> bool:
        """Tell whether the main thread's sleep is one of many short ones, as in a barrier made of files."""
        # Once may be the end of a step.
        return self._soon_sleeps_anew() and self._soon_sleeps_anew()

    def _soon_sleeps_anew(self) -> bool:
        before = wakeups(self._pid)
        time.sleep(_POLL_SECONDS)
        return wakeups(self._pid) != before and self._is_asleep()

    def _wait_channel(self, thread: int) -> bytes:
        """Return the kernel's function in which a thread waits. Not every kernel says."""
        with suppress(OSError):
            return self._read(thread, "wchan")
        return b""

    def _read(self, thread: int, name: str) -> bytes:
        return read_small_file(f"/proc/{self._pid}/task/{thread}/{name}")


def wakeups(pid: int) -> int:
    """Count how often a process's main thread has been given a CPU."""
    with suppress(OSError, IndexError):
        return int(read_small_file(f"/proc/{pid}/schedstat").split()[2])
    return 0


def read_small_file(path: str) -> bytes:
    """Read a file of the kernel's, at a fraction of the cost of `open`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)
