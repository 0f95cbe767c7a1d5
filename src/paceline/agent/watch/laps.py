"""Times the calls of the step function in laps, and parks the process between turns.

Dispatch is asynchronous, so only the time between two moments at which the devices are idle is exact. A lap ends when
the program comes to its next call, and the last one's outputs are ready. The host has then prepared that call while
the devices worked, as it always does, so waiting there costs only the lead of a host that is several calls ahead.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

from .. import in_process
from ..channel import Channel
from . import outputs
from .messages import WARM_UP_LAPS, HookLap, Watch
from .wrapping import Call, Callee

# Of a longer lap, only the last steps' losses are read.
_LOSSES_KEPT = 64
# So many losses are reported one by one. Rounding has not yet moved them apart, so they are compared most strictly.
_EARLY_STEPS = 24


class Laps:
    """Counts one function's calls. The first is a lap of its own, which ends the start-up."""

    def __init__(self, channel: Channel, watch: Watch) -> None:
        self._channel, self._watch = channel, watch
        config = channel.config
        self._last_step: float = config["last_step"] or math.inf
        self._lock = threading.RLock()
        self._started: float = config["started"]
        # The call with which this lap ends, and how many are left to make.
        self._step = self._left = self._length = 1
        self._laps = self._compiles = 0
        self._probes: list[Any] = []
        self._loss_of: Callable[[Any], Any] | None = None
        # This lap's, each with its step.
        self._early_losses: list[tuple[int, Any]] = []
        self._losses: deque[tuple[int, Any]] = deque(maxlen=_LOSSES_KEPT)

    def call_for(self, callee: Callee) -> Call | None:
        return self._call if callee.key == self._watch["function"] else None

    def cannot_attach(self, why: str) -> None:
        """The survey has said so."""

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            if self._left == 0:
                self._end_lap()
            self._left -= 1
            step, is_last = self._step - self._left, self._left == 0
        result = function(*args, **kwargs)
        if is_last:
            self._probes = outputs.probes(result)
            if (path := self._watch["loss"]) is not None and not self._loss_of:
                self._loss_of = outputs.getter(result, path)
        if self._loss_of:
            with suppress(Exception):  # This call returns something else, which is the program's business.
                (self._losses if step > _EARLY_STEPS else self._early_losses).append((step, self._loss_of(result)))
        return result

    def repeat(self, function: Callable[[], Any]) -> NoReturn:
        """Call a function until the launch is ended, with nothing between two calls of a lap."""
        while True:
            for _ in range(self._left):
                result = function()
            self._probes = outputs.probes(result)
            self._end_lap()

    def finish(self) -> None:
        """Check the losses of the calls after the last whole lap, as the program ends."""
        if self._channel.pid == os.getpid():
            self._report(self._step - self._left, None, check=True)

    def _end_lap(self) -> None:
        channel = self._channel
        if not channel.profiler:
            outputs.wait_for(self._probes)
        seconds = time.monotonic() - self._started
        if self._laps == 0:
            channel.connect()
            channel.keep_programs()
        self._laps += 1
        if parks := channel.turn_is_over(self._length):
            seconds += in_process.drain_seconds()
        is_last = self._step >= self._last_step
        # Ever less often, for a process that ends without running its exit handlers.
        is_due = self._laps.bit_count() == 1
        if is_last or self._laps == 1 or (is_due and channel.meter.compiles > self._compiles):
            channel.report_usage()
        self._report(self._step, seconds, check=is_due or is_last)
        if is_last:
            channel.stand_still()
        if parks:
            channel.park(self._watch["lap"])
        length = self._watch["first_laps"] if self._laps < WARM_UP_LAPS else self._watch["lap"]
        # Each lap weighs the same, so a few calls that are left over join the last one.
        left = self._last_step - self._step
        self._left = self._length = int(left) if left < 1.5 * length else length
        self._step += self._left
        self._started = time.monotonic()

    def _report(self, step: int, seconds: float | None, *, check: bool) -> None:
        """Report a lap with its losses and, if asked to `check`, whether its outputs hold a NaN."""
        compiles = self._channel.meter.compiles
        lap = HookLap(
            event="lap",
            process=os.getpid(),
            step=step,
            seconds=seconds,
            compiles=compiles - self._compiles,
            loss=None,
            single_losses=[],
            nan=False,
        )
        # Reading them would put a wait into the trace.
        if not self._channel.profiler:
            early, later = _read(self._early_losses), _read(self._losses)
            not_finite = [(step, loss) for step, loss in later if not math.isfinite(loss)]
            lap["single_losses"] = early + not_finite[:1]
            if losses := [loss for _, loss in later or early[-1:]]:
                lap["loss"] = sum(losses) / len(losses)
            lap["nan"] = check and outputs.holds_nan(self._probes)
        self._channel.report(lap)
        self._compiles = compiles
        self._early_losses.clear()
        self._losses.clear()
        self._probes = []


def _read(losses: Iterable[tuple[int, Any]]) -> list[tuple[int, float]]:
    kept = dict(list(losses))
    return list(zip(kept, outputs.means_of(list(kept.values())) or (), strict=False)) if kept else []
