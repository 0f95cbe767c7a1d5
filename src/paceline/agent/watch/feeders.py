"""Tells whether a process prepares its input ahead, in other threads or processes.

Those go on while the process is parked, so short turns would hide an input pipeline that cannot keep up.
"""

import re
import sys
import threading
from contextlib import suppress
from pathlib import Path

_TASKS = Path("/proc/self/task")
# A thread that feeds the steps wakes at least once in so many of them. One that draws a progress bar does not.
_STEPS_PER_WAKE = 16


class Feeders:
    def __init__(self) -> None:
        # By function: its calls, and the other threads' context switches, when it was last asked.
        self._before: dict[str, tuple[int, int]] = {}

    def worked(self, function: str, calls: int) -> bool:
        """Say whether anything worked beside the calls of a function since the last time."""
        multiprocessing = sys.modules.get("multiprocessing")
        if (multiprocessing and multiprocessing.active_children()) or _has_tf_data():
            return True
        others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        switches = sum(map(_context_switches, others))
        calls_before, switches_before = self._before.get(function, (0, 0))
        self._before[function] = calls, switches
        # Some sandboxes count no switches at all.
        if others and not switches:
            return True
        return abs(switches - switches_before) * _STEPS_PER_WAKE >= calls - calls_before


def _context_switches(thread: threading.Thread) -> int:
    with suppress(OSError):  # It has just ended.
        status = (_TASKS / str(thread.native_id) / "status").read_text()
        return sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))
    return 0


def _has_tf_data() -> bool:
    for name in _TASKS.glob("*/comm") if "tensorflow" in sys.modules else ():
        with suppress(OSError):
            if name.read_text().startswith("tf_data"):
                return True
    return False
