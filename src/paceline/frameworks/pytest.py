"""A test suite, which runs under the arm's own Python with a plugin that records each test."""

from pathlib import PurePosixPath

from paceline.frameworks.base import Framework, Invocation, LogFormat, OptionError, Placement
from paceline.frameworks.launching import assignments, script_args
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Workload

# What scripts/pytest_plugin.py writes in a launch's output folder, and what it reads beside that folder.
EVENTS_FILE, REQUEST_FILE = "pytest-events.jsonl", "pytest-request.json"
# A line that a test prints is never a step.
_NO_STEPS = LogFormat("pytest", pattern=r"\Ax\A", parse=lambda lines: iter(()))


def _split(workload: Workload) -> tuple[list[str] | None, list[str]]:
    """Split a command into Python's options, which are None for a bare `pytest`, and pytest's arguments."""
    first, *rest = workload.command or ("pytest",)
    if PurePosixPath(first).name in ("pytest", "py.test"):
        return None, rest
    if first in ("python", "python3") and "-m" in rest and rest[(at := rest.index("-m")) + 1 :][:1] == ["pytest"]:
        return rest[:at], rest[at + 2 :]
    raise OptionError(
        "a suite's command starts with `pytest` or `python -m pytest`, such as 'command: [pytest, tests]'. "
        "To choose the interpreter, set an arm's 'python'."
    )


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    _split(workload)
    if workload.hook is True or workload.step_function:
        raise OptionError("a suite has no steps to time. Leave out 'hook' and 'step_function'.")
    if cluster.ranks > 1:
        raise OptionError(
            f"a suite runs in one process on one node, and this cluster has {cluster.ranks}. "
            "Set cluster.nodes and cluster.processes to 1. With pytest-xdist, `-n` runs tests side by side."
        )


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    python_options, args = _split(workload)
    _, plugin = script_args("pytest_plugin")
    settings = plugin, placement.output, placement.compile_cache, "script" if python_options is None else "module"
    python = placement.python, *(python_options or ()), *script_args("pytest_main")
    return Invocation((*python, *map(str, settings), *assignments(workload.options), *args))


FRAMEWORK = Framework("pytest", formats=(_NO_STEPS,), invoke=_invoke, check=_check, has_steps=False)
