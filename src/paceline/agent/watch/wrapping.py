"""Lets a watcher see the calls of what `jit`, `pjit` and `pmap` return, and of programs compiled ahead of time."""

import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple, Protocol

# Is given a function, its arguments and its keywords. It makes the call, and returns the result.
Call = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
# The code of what was last jitted under each name. A program that was compiled ahead of time has only the name.
_CODE: dict[str, types.CodeType | None] = {}
# The stack in which a function of each name was first jitted.
JIT_SITES: dict[str, list[tuple[str, int, str]]] = {}


class Callee(NamedTuple):
    """A function as the user wrote it. Each time that it is jitted, it has the same `key`."""

    name: str
    # Only its code is kept, as the function would keep what it closes over in memory.
    code: types.CodeType | None = None
    # Its file's name and its line. The folder differs from launch to launch.
    place: str | None = None
    # Whether some of its arguments are bound already.
    is_partial: bool = False

    @property
    def key(self) -> str:
        return f"{self.name}@{self.place}"


class Watcher(Protocol):
    def call_for(self, callee: Callee) -> Call | None:
        """Return what is to make this function's calls, or None to leave the function as it is."""

    def cannot_attach(self, why: str) -> None: ...


def after_import(name: str, then: Callable[[], None]) -> None:
    """Call `then` as soon as a module has been imported, before its importer gets it."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _ImportWatch(name, then))


class _ImportWatch:
    """An import finder that lets the others find one module, and adds to its loading."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module"):
            return spec
        load = loader.exec_module

        def load_and_tell(module: types.ModuleType) -> None:
            load(module)
            if module.__name__ == name:  # An archive's loader serves all its modules.
                self._then()

        loader.exec_module = load_and_tell
        return spec


def wrap_jax(watcher: Watcher) -> None:
    """Replace JAX's ways to compile a function with ones whose results tell the watcher of their calls."""
    global _is_untraced
    jax: Any = sys.modules["jax"]
    try:
        _is_untraced = sys.modules["jax._src.core"].trace_state_clean
        jit, pmap, compiled = jax.jit, jax.pmap, jax.stages.Compiled
    except (KeyError, AttributeError) as error:
        watcher.cannot_attach(f"JAX {getattr(jax, '__version__', '')} lacks what the hook needs ({error})")
        return
    jax.jit, jax.pmap = _watching(jit, watcher), _watching(pmap, watcher)
    _watch_compiled(compiled, watcher)

    def wrap_pjit() -> None:
        module = sys.modules["jax.experimental.pjit"]
        # Where it is deprecated, asking the module for it would warn.
        if "pjit" in vars(module):
            vars(module)["pjit"] = _watching(module.pjit, watcher)
        elif entry := vars(module).get("_deprecations", {}).get("pjit"):
            module._deprecations["pjit"] = (entry[0], entry[1] and _watching(entry[1], watcher))

    after_import("jax.experimental.pjit", wrap_pjit)
    # So that JAX takes the caller's line, and not the hook's, for where an operation was written.
    with suppress(KeyError, AttributeError):
        for module in ("source_info_util", "traceback_util"):
            sys.modules[f"jax._src.{module}"].register_exclusion(__file__.rpartition("/watch/")[0])


def _is_untraced() -> bool:
    """Tell whether a call runs, and is not traced by an outer `jit`, `grad` or `vmap`. JAX's own replaces this."""
    return True


def _watching(transform: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    @functools.wraps(transform)
    def watching(*args: Any, **kwargs: Any) -> Any:
        result = transform(*args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "jax":
            return result
        function = args[0] if args else kwargs.get("fun")
        if function is None:  # Given only options, it has returned a decorator.
            return _watching(result, watcher)
        callee = _identify(function)
        _CODE[callee.name] = callee.code
        if callee.name not in JIT_SITES:
            JIT_SITES[callee.name] = caller_stack()
        call = watcher.call_for(callee)
        return WatchedFunction(result, call) if call else result

    return watching


def caller_stack() -> list[tuple[str, int, str]]:
    """List the file, line and function of each frame that leads here, the innermost first."""
    return [
        (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(sys._getframe())
    ]


def _identify(function: Any) -> Callee:
    with suppress(Exception):  # An object may answer anything when asked for `__wrapped__`.
        is_partial = bool(getattr(function, "args", None) or inspect.ismethod(function))
        while isinstance(function, functools.partial):
            function = function.func
        name = str(getattr(function, "__name__", type(function).__name__))
        code = getattr(inspect.unwrap(function), "__code__", None)
        return Callee(name, code, code and f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}", is_partial)
    return Callee(type(function).__name__)


def _watch_compiled(compiled: Any, watcher: Watcher) -> None:
    run = compiled.__call__

    @functools.wraps(run)
    def call_compiled(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "_paceline_call" not in vars(self):
            name = "compiled"
            with suppress(Exception):
                name = self.runtime_executable().hlo_modules()[0].name.partition("_")[2] or name
            vars(self)["_paceline_call"] = watcher.call_for(Callee(name, _CODE.get(name)))
        if self._paceline_call and _is_untraced():
            return self._paceline_call(types.MethodType(run, self), args, kwargs)
        return run(self, *args, **kwargs)

    compiled.__call__ = call_compiled


class WatchedFunction:
    """Stands for a jitted function in all but `type()`, and hands its calls to a watcher."""

    __slots__ = ("__dict__", "__weakref__", "_paceline_call", "_paceline_real")

    def __init__(self, real: Any, call: Call) -> None:
        self._paceline_real, self._paceline_call = real, call
        # Its name, its docstring, and whatever the program sets on it.
        self.__dict__ = getattr(real, "__dict__", {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_untraced():
            return self._paceline_call(self._paceline_real, args, kwargs)
        return self._paceline_real(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._paceline_real, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._paceline_real)

    def __repr__(self) -> str:
        return repr(self._paceline_real)

    def __copy__(self) -> "WatchedFunction":
        return self

    def __deepcopy__(self, memo: object) -> "WatchedFunction":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it as the real one, for a process that may not have the hook."""
        if isinstance(self._paceline_real, types.FunctionType):  # as `pmap` returns
            return functools.partial, (self._paceline_real,)
        return self._paceline_real.__reduce_ex__(protocol)
