"""Counts and describes all jitted calls of a process, so that the controller can choose the step among them.

A survey's times only guide that choice. It waits for the devices at a function's first four calls and then at calls 6,
8, 12, 16, 24 and so on, to see how long a call takes.
"""

import math
import os
import signal
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .. import in_process
from ..channel import Channel, exit_on_sigterm
from . import outputs
from .background import Background
from .messages import FunctionCalls, HookSurvey
from .outputs import Leaf
from .programs import read_program
from .wrapping import Call, Callee

_REPORT_SECONDS = 0.25
_MOST_REPORTED, _MOST_SHAPES = 20, 16
_FIRST_CALLS = 4
# The call by which a step's start-up is over.
_WARM = 8
# Devices that have the work of more than so many calls left show a host that runs ahead.
_QUEUED_CALLS = 1.5


class Survey:
    """Watches every jitted function. `named` is the step function, if the user has named it."""

    def __init__(self, channel: Channel, *, named: str | None) -> None:
        self._channel, self._named = channel, named
        self._started: float = channel.config["started"]
        self._last_step: int | None = channel.config["last_step"]
        self._sites: dict[str, _Site] = {}
        self._background = Background()
        self._problem: str | None = None
        self._report()

    def call_for(self, callee: Callee) -> Call:
        if callee.key not in self._sites:
            self._sites[callee.key] = _Site(callee)
        return partial(self._call, self._sites[callee.key])

    def cannot_attach(self, why: str) -> None:
        self._problem = why
        self._report()

    def finish(self) -> None:
        self._note_background()
        self._report()

    def _call(self, site: "_Site", function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = site.found
        if found["calls"] == self._last_step and (found["name"] == self._named if self._named else found["trains"]):
            self._note_background()
            self._report(still=True)
            self._channel.stand_still()
        calls = found["calls"] = found["calls"] + 1
        if calls > _FIRST_CALLS and (gap := time.monotonic() - self._started - found["last"]) > found["seconds"]:
            site.note_pause(gap)
        if calls <= _FIRST_CALLS or calls // (calls & -calls) in (1, 3):
            return self._examine(site, function, args, kwargs)
        result = function(*args, **kwargs)
        if time.monotonic() > self._next_report:
            self._note_background()
            self._report()
        found["last"] = time.monotonic() - self._started
        return result

    def _examine(
        self, site: "_Site", function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call on idle devices, wait for it, and note what it shows."""
        meter, found = self._channel.meter, site.found
        if in_process.drain_seconds() > _QUEUED_CALLS * found["seconds"] and found["calls"] > _FIRST_CALLS:
            site.runs_ahead = True
        compiling, start = meter.compile_seconds, time.monotonic()
        result = function(*args, **kwargs)
        outputs.wait_for(outputs.probes(result))
        now = time.monotonic()
        site.note_time(now - self._started, max(0, now - start - (meter.compile_seconds - compiling)))
        if found["calls"] <= _WARM:
            found["compile_seconds"] = meter.compile_seconds
        # Nothing that goes wrong in describing a call is a reason to end the program.
        with suppress(Exception):
            if found["calls"] > 1:
                site.note_arrays(outputs.array_leaves((args, kwargs)), outputs.array_leaves(result))
        if found["calls"] == _FIRST_CALLS:
            if self._channel.pid is None:
                self._channel.connect(stepping=False)
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                exit_on_sigterm()
            self._channel.report_usage()
        # The second call often compiles again, for arguments that the first has changed.
        if found["calls"] in (1, _FIRST_CALLS):
            self._channel.keep_programs()
        if found["calls"] >= _FIRST_CALLS or now > self._next_report:
            self._note_background()
            self._report()
        found["last"] = time.monotonic() - self._started
        return result

    def _note_background(self) -> None:
        for found in (site.found for site in list(self._sites.values())):
            if found["calls"] >= _FIRST_CALLS and not found["works_beside"]:
                with suppress(Exception):
                    found["works_beside"] = self._background.worked(found["key"])

    def _report(self, *, still: bool = False) -> None:
        sites = list(self._sites.values())
        called = [site.found for site in sites if site.found["calls"]]
        # Those that may be the step, and then those that took the longest.
        called.sort(key=lambda each: (each["name"] == self._named, each["trains"], each["calls"] * each["seconds"]))
        message = HookSurvey(
            event="survey",
            process=os.getpid(),
            seconds=time.monotonic() - self._started,
            has_jax="jax" in sys.modules,
            problem=self._problem,
            functions=called[-_MOST_REPORTED:],
            has_more=any(site.is_own and not site.found["calls"] for site in sites),
            still=still,
        )
        self._channel.report(message)
        self._next_report = time.monotonic() + _REPORT_SECONDS


class _Site:
    """What is known of one function."""

    def __init__(self, callee: Callee) -> None:
        self._code = callee.code
        self.is_own = bool(callee.code and "-packages/" not in callee.code.co_filename)
        self.found = FunctionCalls(
            key=callee.key,
            name=callee.name,
            place=callee.place if self.is_own else None,
            calls=0,
            first=0,
            last=0,
            seconds=0,
            pace=0,
            compile_seconds=0,
            trains=False,
            gradients=0,
            flops=None,
            loss=None,
            loss_size=0,
            batch_shapes=[],
            state_shapes=[],
            state_size=0,
            seen_shapes=[],
            resident=False,
            works_beside=False,
            hidden_pause=0,
        )
        self.runs_ahead = False
        # The number and the seconds of the gaps between calls that were longer than a call.
        self._pauses = (0, 0.0)
        # The number and the end of the last call that was waited for, and the pace until then.
        self._waited = (0, 0.0)
        self._pace = 0.0
        # Weak references to the third call's arrays: its inputs, and its outputs by their paths.
        self._inputs: list[weakref.ref[Any]] = []
        self._outputs: dict[str, weakref.ref[Any]] = {}

    def note_pause(self, seconds: float) -> None:
        count, total = self._pauses = self._pauses[0] + 1, self._pauses[1] + seconds
        if self.runs_ahead and count > 1:
            self.found["hidden_pause"] = total / count

    def note_time(self, now: float, seconds: float) -> None:
        found, (calls_before, before) = self.found, self._waited
        found["last"] = now
        found["seconds"] = min(seconds, found["seconds"]) if found["calls"] > 2 else seconds
        if calls_before == 0:
            found["first"] = now
        else:
            # The lesser of two stretches, since one may hold a pause that does not recur, such as a late compile.
            pace = (now - before) / max(1, found["calls"] - calls_before)
            found["pace"] = min(pace, self._pace) if calls_before >= _WARM else pace
            self._pace = pace
        self._waited = found["calls"], now

    def note_arrays(self, inputs: Sequence[Leaf], results: Sequence[Leaf]) -> None:
        """Sort a call's inputs into state, which an output replaces, and the batch. Find the loss among its outputs."""
        found = self.found
        shapes = Counter(array.shape for _, array in inputs if array.ndim and not _is_random_key(array))
        state = shapes & Counter(array.shape for _, array in results)
        # A function of one array, such as `x = step(x)`, has no batch but that.
        batch = found["batch_shapes"] = _largest((shapes - state) or shapes)
        found["state_shapes"] = _largest(state if shapes - state else Counter())
        found["state_size"] = sum(math.prod(shape) * count for shape, count in state.items())
        if batch and batch[0] not in found["seen_shapes"]:
            found["seen_shapes"].append(batch[0])
        if found["calls"] == _FIRST_CALLS:
            found["gradients"], found["flops"] = read_program(found["name"])
            found["trains"] = found["gradients"] > 0
            given, before = {id(array) for _, array in inputs}, {id(array()) for array in self._inputs}
            found["resident"] = all(id(array) in before for _, array in inputs if list(array.shape) in batch)
            fed_back = {path for path, array in self._outputs.items() if id(array()) in given}
            loss = outputs.find_loss(results, inputs, state=fed_back, source=self._code, trains=found["trains"])
            if loss:
                found["loss"], found["loss_size"] = outputs.path_text(loss[0]), int(loss[1].size)
        elif found["calls"] == _FIRST_CALLS - 1:
            self._inputs = [weakref.ref(array) for _, array in inputs]
            self._outputs = {outputs.path_text(path): weakref.ref(array) for path, array in results}


def _is_random_key(array: Any) -> bool:
    return str(array.dtype).startswith("key") or (str(array.dtype) == "uint32" and array.shape[-1] == 2)


def _largest(shapes: Counter[tuple[int, ...]]) -> list[list[int]]:
    by_size = sorted(shapes, key=lambda shape: (-math.prod(shape), shape))
    return [list(map(int, shape)) for shape in by_size[:_MOST_SHAPES]]
