"""Samples the main thread's Python stack from another thread, and notes each time whether the devices had work."""

import gc
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .. import in_process
from .calls import Calls
from .files import Phase, RawFrame, StackTime
from .own_code import AGENT_FOLDER, is_library

_PERIOD = 0.002
# Python lets a thread run for 5 ms before another may, and shorter work would be taken for what follows it.
_SWITCH_INTERVAL = 0.0002
_MOST_STACKS = 50_000
_HOOK = f"{AGENT_FOLDER}hook/"
# A thread whose innermost frame is in one of these waits for another.
_WAITING = ("/threading.py", "/queue.py", "/concurrent/futures/thread.py", "/selectors.py")


def _collecting(phase: str, info: object) -> None:
    """Do nothing. A collection holds the interpreter's lock, so the sample that waited for it finds this frame."""


class Sampler:
    """Adds up the time of each stack, as long as `phase` is not None."""

    def __init__(self, are_busy: Callable[[], bool]) -> None:
        self.phase: Phase | None = "startup"
        self._are_busy = are_busy
        self._frames: dict[RawFrame, int] = {}
        self._seconds: Counter[tuple[Any, ...]] = Counter()
        self._bytes: Counter[tuple[Any, ...]] = Counter()
        sys.setswitchinterval(_SWITCH_INTERVAL)
        gc.callbacks.append(_collecting)
        threading.Thread(target=self._run, name="paceline sampler", daemon=True).start()

    def read(self) -> tuple[list[RawFrame], list[StackTime]]:
        """Return the frames, and the times of the stacks that are made of them."""
        times = [
            StackTime(
                stack=list(key[0]), phase=key[1], inside=key[2], busy=key[3], seconds=seconds, bytes=self._bytes[key]
            )
            for key, seconds in self._seconds.copy().items()
        ]
        return list(self._frames), times

    def _run(self) -> None:
        # The workload's own random numbers must stay as they are.
        jitter, main = random.Random(0), threading.main_thread().ident
        before, phase_before, was_busy, peak = time.monotonic(), self.phase, False, in_process.peak_host_bytes()
        while True:
            time.sleep(_PERIOD * jitter.uniform(0.5, 1.5))
            now, phase, threads = time.monotonic(), self.phase, sys._current_frames()
            found = self._stack(threads.pop(main), threads) if phase and main in threads else None
            # A frame keeps its arrays alive.
            del threads
            busy, peak_before, peak = self._are_busy(), peak, in_process.peak_host_bytes()
            if found and phase == phase_before and len(self._seconds) < _MOST_STACKS:
                # A call into C may keep this thread waiting, so a sample stands for all the time since the last.
                for state in (was_busy, busy):
                    self._seconds[found[0], phase, found[1], state] += (now - before) / 2  # type: ignore[assignment]
                self._bytes[found[0], phase, found[1], busy] += peak - peak_before
            before, phase_before, was_busy = now, phase, busy

    def _stack(self, top: FrameType, others: dict[int, FrameType]) -> tuple[tuple[int, ...], str] | None:
        """Return the main thread's stack and what it is inside of, or None if it is the hook that waits."""
        frames = list(_outwards(top))
        codes = {frame.f_code for frame in frames}
        if in_process.drain.__code__ in codes:
            return None
        inside = "gc" if top.f_code is _collecting.__code__ else "call" if Calls.call.__code__ in codes else ""
        if top.f_code.co_filename.endswith(_WAITING):
            frames = _awaited(others) + frames
        own = (frame for frame in frames if not frame.f_code.co_filename.startswith(_HOOK))
        named = ((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in own)
        return tuple(self._frames.setdefault(frame, len(self._frames)) for frame in named), inside


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _awaited(threads: dict[int, FrameType]) -> list[FrameType]:
    """Return the stack of a thread that is at work in the user's code, for which the main one is taken to wait."""
    for top in threads.values():
        files = [frame.f_code.co_filename for frame in _outwards(top)]
        if not files[0].endswith(_WAITING) and not all(map(is_library, files)):
            return list(_outwards(top))
    return []
