"""Tells whether other threads or processes work beside a program's steps, on its input or its checkpoints.

They go on while the process is parked, so short turns would hide that they cannot keep up.
"""

import re
import sys
import threading
from contextlib import suppress
from pathlib import Path

_TASKS = Path("/proc/self/task")
_STARTS = frozenset(("_thread.start_new_thread", "_thread.start_joinable_thread", "subprocess.Popen", "os.fork"))
# It only redraws tqdm's bars.
_IDLE_THREAD = "TMonitor"


class Background:
    """Watches the process for signs of such work."""

    def __init__(self) -> None:
        self._starts = 0
        # By function: the starts and the other threads' context switches, when it was last asked.
        self._before: dict[str, tuple[int, int]] = {}
        sys.addaudithook(self._count_starts)

    def _count_starts(self, event: str, details: object) -> None:
        if event in _STARTS:
            self._starts += 1

    def worked(self, function: str) -> bool:
        """Say whether anything was started or has woken since this was last asked for a function."""
        multiprocessing = sys.modules.get("multiprocessing")
        if (multiprocessing and multiprocessing.active_children()) or _has_tf_data():
            return True
        others = [
            thread
            for thread in threading.enumerate()
            if thread is not threading.current_thread() and type(thread).__name__ != _IDLE_THREAD
        ]
        now = self._starts, sum(map(_context_switches, others))
        before, self._before[function] = self._before.get(function, now), now
        # Some sandboxes count no switches at all.
        return now != before or (bool(others) and not now[1])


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
