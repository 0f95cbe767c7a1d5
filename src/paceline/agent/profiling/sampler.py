"""Samples the main thread's Python stack from another thread, and notes each time whether the devices had work."""

import gc
import random
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from .. import in_process
from .calls import Calls
from .files import Inside, Phase, RawFrame, StackTime
from .own_code import AGENT_FOLDER, is_library

_PERIOD = 0.002
# Python lets a thread run for 5 ms before another may, and shorter work would be taken for what follows it.
_SWITCH_INTERVAL = 0.0002
_MOST_STACKS = 50_000
_HOOK = f"{AGENT_FOLDER}hook/"
# A thread whose innermost frame is in one of these waits for another.
_WAITING = ("/threading.py", "/queue.py", "/concurrent/futures/thread.py", "/selectors.py")

_Frame = tuple[CodeType, int]


def _collecting(phase: str, info: object) -> None:
    """Do nothing. A collection holds the interpreter's lock, so the sample that waited for it finds this frame."""


class _Key(NamedTuple):
    stack: tuple[int, ...]
    inside: Inside
    phase: Phase
    busy: bool


class _Reading(NamedTuple):
    time: float
    phase: Phase | None
    busy: bool
    cpu_seconds: float
    peak_bytes: int


class Sampler:
    """Adds up the time of each stack, as long as `phase` is not None."""

    def __init__(self, are_busy: Callable[[], bool]) -> None:
        self.phase: Phase | None = "startup"
        self._are_busy, self._main = are_busy, threading.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._main)
        self._frames: dict[RawFrame, int] = {}
        self._times: dict[_Key, StackTime] = {}
        sys.setswitchinterval(_SWITCH_INTERVAL)
        gc.callbacks.append(_collecting)
        threading.Thread(target=self._run, name="paceline sampler", daemon=True).start()

    def read(self) -> tuple[list[RawFrame], list[StackTime]]:
        """Return the frames, and the times of the stacks that are made of them."""
        times = list(self._times.values())
        return list(self._frames), times

    def _run(self) -> None:
        # The workload's own random numbers must stay as they are.
        jitter, before = random.Random(0), self._reading()
        while True:
            time.sleep(_PERIOD * jitter.uniform(0.5, 1.5))
            frames = _main_stack(self._main) if self.phase else []
            now = self._reading()
            if frames and now.phase and now.phase == before.phase and len(self._times) < _MOST_STACKS:
                self._add(frames, now.phase, before, now)
            before = now

    def _reading(self) -> _Reading:
        cpu_seconds = time.clock_gettime(self._cpu_clock)
        return _Reading(time.monotonic(), self.phase, self._are_busy(), cpu_seconds, in_process.peak_host_bytes())

    def _add(self, frames: list[_Frame], phase: Phase, before: _Reading, now: _Reading) -> None:
        """Count a sample for all the time since the last, as a call into C may have kept this thread waiting."""
        codes = [code for code, _ in frames]
        if any(code is in_process.drain.__code__ for code in codes):  # It is the hook that waits.
            return
        inside: Inside = "call" if any(code is Calls.call.__code__ for code in codes) else ""
        if codes[0] is _collecting.__code__:
            inside = "gc"
        named = ((code.co_filename, line, code.co_name) for code, line in frames)
        stack = tuple(
            self._frames.setdefault(each, len(self._frames)) for each in named if not each[0].startswith(_HOOK)
        )
        for busy in (before.busy, now.busy):
            key = _Key(stack, inside, phase, busy)
            if key not in self._times:
                self._times[key] = StackTime(
                    stack=list(stack), phase=phase, busy=busy, inside=inside, seconds=0, cpu_seconds=0, bytes=0
                )
            self._times[key]["seconds"] += (now.time - before.time) / 2
            self._times[key]["cpu_seconds"] += (now.cpu_seconds - before.cpu_seconds) / 2
        self._times[key]["bytes"] += now.peak_bytes - before.peak_bytes


def _main_stack(main: int) -> list[_Frame]:
    """Return the main thread's stack. If it waits, a thread that is at work in the user's code goes on top of it."""
    # Before Python 3.12 a collection may start inside any allocation, and let the thread run on whose frame is being
    # made. That crashes the process.
    pauses_collector = sys.version_info < (3, 12) and gc.isenabled()
    if pauses_collector:
        gc.disable()
    try:
        tops = sys._current_frames()
        del tops[threading.get_ident()]
        stack = _walk(tops.pop(main, None))
        if stack and stack[0][0].co_filename.endswith(_WAITING):
            return next(filter(_is_at_work, map(_walk, tops.values())), []) + stack
        return stack
    finally:
        if pauses_collector:
            gc.enable()


def _walk(frame: FrameType | None) -> list[_Frame]:
    frames = []
    while frame:
        frames.append((frame.f_code, frame.f_lineno or 0))
        frame = frame.f_back
    return frames


def _is_at_work(stack: list[_Frame]) -> bool:
    files = [code.co_filename for code, _ in stack]
    return not files[0].endswith(_WAITING) and not all(map(is_library, files))
