"""Sees every jitted call of a profiled launch: whether the devices have work, and why a function compiles again."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from ..usage import Meter
from ..watch import outputs
from ..watch.wrapping import Call, Callee, Watcher, caller_stack
from .files import CallCount, Recompile
from .own_code import is_library

_MOST_RECOMPILES, _MOST_SIGNATURES = 200, 8
_SHORT_DTYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "s"), ("complex", "c"))


class Argument(NamedTuple):
    """What JAX compiles for, of one leaf of a call's arguments."""

    # An array's type, such as f32[8,96]. Empty for anything else.
    type: str
    sharding: str = ""
    # Of a number or a boolean. Any other value could be a secret, and is only compared.
    text: str = ""
    identity: int = 0


Signature = dict[tuple[Any, ...], Argument]


class Calls:
    """A watcher of all jitted functions. `timer` is the one that times the step, if any."""

    def __init__(self, meter: Meter, timer: Watcher | None) -> None:
        self._meter, self._timer = meter, timer
        self.recompiles: list[Recompile] = []
        # By function, since `counts` was last cleared.
        self.counts: dict[str, CallCount] = {}
        self._output: Any = None
        # By function: how often it was called and jitted, and what it was compiled for.
        self._calls: Counter[str] = Counter()
        self._jits: Counter[str] = Counter()
        self._signatures: dict[str, list[Signature]] = {}

    def call_for(self, callee: Callee) -> Call:
        self._jits[callee.key] += 1
        if not (timed := self._timer and self._timer.call_for(callee)):
            return partial(self.call, callee)

        def timed_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return timed(lambda *_, **__: self.call(callee, function, args, kwargs), (), {})

        return timed_call

    def cannot_attach(self, why: str) -> None:
        """The devices then always look idle."""

    def are_busy(self) -> bool:
        """Tell whether the last call is still being computed."""
        with suppress(Exception):  # There was none, or its output has been donated.
            return not self._output.is_ready()
        return False

    def call(self, callee: Callee, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiles = self._meter.compiles
        result = function(*args, **kwargs)
        self._output = next(iter(outputs.probes(result)), self._output)
        self._calls[callee.key] += 1
        count = self.counts.setdefault(callee.key, CallCount(name=callee.name, calls=0, stack=[]))
        count["calls"] += 1
        if count["calls"].bit_count() == 1:
            count["stack"] = caller_stack()
        if self._meter.compiles > compiles and len(self.recompiles) < _MOST_RECOMPILES:
            with suppress(Exception):
                self._note_compile(callee, args, kwargs)
        return result

    def _note_compile(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves = dict(sys.modules["jax"].tree_util.tree_flatten_with_path((args, kwargs))[0])
        signature = {path: _describe(leaf) for path, leaf in leaves.items()}
        earlier = self._signatures.setdefault(callee.key, [])
        if earlier:
            changes = min((_changes(each, signature) for each in earlier), key=len)
            change = "`jit` is applied to a new function each time" if self._jits[callee.key] > 1 else ""
            # An array always counts, and another value only if it is static.
            if changes and (changes[0][1].type or not change):
                path, before, after = changes[0]
                change = f"`{_name(callee, path, leaves.get(path))}` {_word(before, after)}"
            self.recompiles.append(
                Recompile(name=callee.name, call=self._calls[callee.key], stack=caller_stack(), change=change)
            )
        if len(earlier) < _MOST_SIGNATURES:
            earlier.append(signature)


_ABSENT = Argument("", text="absent")


def _describe(leaf: Any) -> Argument:
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        dtype = str(leaf.dtype)
        dtype = next((short + dtype[len(long) :] for long, short in _SHORT_DTYPES if dtype.startswith(long)), dtype)
        weak = "a weakly typed " if getattr(leaf, "weak_type", False) else ""
        sharding = "uncommitted"
        if getattr(leaf, "committed", False):
            sharding = str(getattr(leaf.sharding, "spec", leaf.sharding))
        return Argument(f"{weak}{dtype}[{','.join(map(str, leaf.shape))}]", sharding)
    if isinstance(leaf, bool | int | float):
        return Argument("", text=repr(leaf))
    with suppress(TypeError):
        return Argument("", identity=hash(leaf))
    return Argument("", identity=id(leaf))


def _changes(before: Signature, after: Signature) -> list[tuple[tuple[Any, ...], Argument, Argument]]:
    """List the leaves that differ: those with another type first, then arrays that moved, and then other values."""
    pairs = ((path, before.get(path, _ABSENT), after.get(path, _ABSENT)) for path in after | before)
    changed = [(path, old, new) for path, old, new in pairs if old != new]
    return sorted(changed, key=lambda each: (each[1].type == each[2].type, each[1].sharding == each[2].sharding))


def _word(before: Argument, after: Argument) -> str:
    if _ABSENT in (before, after):
        return "is not in every call"
    if before.type != after.type:
        return f"changes from {before.type or 'a Python value'} to {after.type or 'a Python value'}"
    if before.sharding != after.sharding:
        return f"changes its sharding from {before.sharding} to {after.sharding}"
    return f"changes from {before.text} to {after.text}" if before.text and after.text else "is a new static value"


def _name(callee: Callee, path: tuple[Any, ...], leaf: Any) -> str:
    """Name a leaf of `(args, kwargs)` by its parameter or, in a library's function, by the caller's variable."""
    _, top, *inner = path
    within, code = outputs.path_text(inner), callee.code
    if code and not is_library(code.co_filename):
        if hasattr(top, "key"):
            return f"{top.key}{within}"
        if top.idx < code.co_argcount and not callee.is_partial:
            return f"{code.co_varnames[top.idx]}{within}"
    return _callers_name(leaf) or (f"{top.key}{within}" if hasattr(top, "key") else f"argument {top.idx}{within}")


def _callers_name(leaf: Any) -> str | None:
    frame: FrameType | None = inspect.currentframe()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    variables = list(frame.f_locals.items()) if frame and leaf is not None else []
    if name := next((name for name, value in variables if value is leaf), None):
        return name
    for name, value in variables:
        for path, array in outputs.array_leaves(value):
            if array is leaf:
                return name + outputs.path_text(path)
    return None
