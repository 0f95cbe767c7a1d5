"""Counts and describes all jitted calls of a process, so that the controller can choose the step among them.

A survey's times only guide that choice. It waits for the devices at a function's first four calls and then at every
power of two, to see how long a call takes.
"""

import math
import os
import re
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
from ..protocol import FunctionCalls, HookSurvey
from . import outputs
from .feeders import Feeders
from .outputs import Leaf
from .wrapping import Call, Callee

_REPORT_SECONDS = 0.25
_MOST_REPORTED, _MOST_SHAPES = 20, 16
_FIRST_CALLS = 4
# The call by which a step's start-up is over.
_WARM = 8


class Survey:
    """Watches every jitted function. `named` is the step function, if the user has named it."""

    def __init__(self, channel: Channel, *, named: str | None) -> None:
        self._channel, self._named = channel, named
        self._started: float = channel.config["started"]
        self._last_step: int | None = channel.config["last_step"]
        self._sites: dict[str, _Site] = {}
        self._feeders = Feeders()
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
        self._report()

    def _call(self, site: "_Site", function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = site.found
        if found["calls"] == self._last_step and (found["name"] == self._named if self._named else found["trains"]):
            self._report()
            self._channel.stand_still()
        calls = found["calls"] = found["calls"] + 1
        if calls <= _FIRST_CALLS or calls.bit_count() == 1:
            return self._examine(site, function, args, kwargs)
        result = function(*args, **kwargs)
        now = time.monotonic()
        found["last"] = now - self._started
        if now > self._next_report:
            self._report()
        return result

    def _examine(
        self, site: "_Site", function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call on idle devices, wait for it, and note what it shows."""
        meter, found = self._channel.meter, site.found
        with suppress(Exception):
            in_process.drain()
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
            if found["calls"] >= _FIRST_CALLS:
                found["fed_ahead"] = self._feeders.worked(found["key"], found["calls"])
        if found["calls"] == _FIRST_CALLS:
            if self._channel.pid is None:
                self._channel.connect(stepping=False)
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                exit_on_sigterm()
            self._channel.report_usage()
        if found["calls"] >= _FIRST_CALLS or now > self._next_report:
            self._report()
        return result

    def _report(self) -> None:
        called = [site.found for site in list(self._sites.values()) if site.found["calls"]]
        # Those that may be the step, and then those that took the longest.
        called.sort(key=lambda each: (each["name"] == self._named, each["trains"], each["calls"] * each["seconds"]))
        message = HookSurvey(
            event="survey",
            process=os.getpid(),
            seconds=time.monotonic() - self._started,
            has_jax="jax" in sys.modules,
            problem=self._problem,
            functions=called[-_MOST_REPORTED:],
        )
        self._channel.report(message)
        self._next_report = time.monotonic() + _REPORT_SECONDS


class _Site:
    """What is known of one function."""

    def __init__(self, callee: Callee) -> None:
        self._source = callee.source
        self.found = FunctionCalls(
            key=callee.key,
            name=callee.name,
            calls=0,
            first=0,
            last=0,
            seconds=0,
            pace=0,
            compile_seconds=0,
            trains=False,
            flops=None,
            loss=None,
            loss_size=0,
            batch_shapes=[],
            state_shapes=[],
            state_size=0,
            resident=False,
            varies=False,
            fed_ahead=False,
        )
        # The number and the end of the last call that was waited for.
        self._waited = (0, 0.0)
        self._pace = 0.0
        # Weak references to that call's arrays: its inputs, and its outputs by their paths.
        self._inputs: list[weakref.ref[Any]] = []
        self._outputs: dict[str, weakref.ref[Any]] = {}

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
        batch = _largest((shapes - state) or shapes)
        if found["calls"] > 2 and batch != found["batch_shapes"]:
            found["varies"] = True
        found["batch_shapes"], found["state_shapes"] = batch, _largest(state if shapes - state else Counter())
        found["state_size"] = sum(math.prod(shape) * count for shape, count in state.items())
        if found["calls"] == _FIRST_CALLS:
            found["trains"], found["flops"] = _read_program(found["name"])
            given, before = {id(array) for _, array in inputs}, {id(array()) for array in self._inputs}
            found["resident"] = all(id(array) in before for _, array in inputs if list(array.shape) in batch)
            fed_back = {path for path, array in self._outputs.items() if id(array()) in given}
            loss = outputs.find_loss(results, inputs, state=fed_back, source=self._source, trains=found["trains"])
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


def _read_program(name: str) -> tuple[bool, float | None]:
    """Say whether the compiled program of a function takes a gradient, and count its FLOPs if the compiler does."""
    trains, flops = False, None
    with suppress(Exception):
        for program in in_process.running_jax().local_devices()[0].client.live_executables():
            module = program.hlo_modules()[0]
            if _letters(module.name.partition("_")[2]) == _letters(name):
                # JAX names the operations of a backward pass so.
                trains = trains or "transpose(" in "".join(re.findall(r'op_name="([^"]*)"', module.to_string()))
                with suppress(Exception):
                    costs = program.cost_analysis()
                    flops = max(flops or 0, float((costs[0] if isinstance(costs, list) else costs)["flops"]))
    return trains, flops


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)
