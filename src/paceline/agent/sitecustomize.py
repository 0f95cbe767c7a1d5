"""Installs the hook. It is first on a workload's path, so Python runs it at start-up, and it runs the one it hides."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _chain() -> None:
    here = __file__.rpartition("/")[0]
    hidden = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if hidden and hidden.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _chain()
    finally:
        if sys.version_info >= (3, 10):  # noqa: UP036 - a wrapper may run on an older system Python.
            import_module("_paceline_agent.sources").redirect_imports()
            import_module("_paceline_agent.hook").install()
            import_module("_paceline_agent.watch.joining").install()
