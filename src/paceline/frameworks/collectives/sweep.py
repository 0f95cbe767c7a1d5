"""The tests that one workload asks for: one for each operation, data type and reduction."""

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from paceline.frameworks.base import OptionError, count_option
from paceline.records.errors import suggest
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Options, Workload

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_OPERATIONS = (
    *(*_REDUCING, "all_gather", "alltoall", "alltoallv", "broadcast"),
    *("gather", "scatter", "sendrecv", "hypercube"),
)
_PROGRAM = re.compile(r"(.*/)?(\w+)_perf")
_LAUNCHERS = ("mpirun", "mpiexec", "srun")


class PlannedTest(NamedTuple):
    """One run of one of the programs."""

    operation: str
    command: tuple[str, ...]
    # The workload's, with one value of each list.
    options: Options


def planned_tests(workload: Workload) -> list[PlannedTest]:
    """List a workload's tests in the order in which they run. Raises OptionError."""
    shared = {key: value for key, value in workload.options.items() if key not in ("operations", "mpirun")}
    tests = []
    for operation, command in _programs(workload):
        reductions = _names(workload.options, "op")
        if operation in _OPERATIONS and operation not in _REDUCING:
            reductions = reductions[:1]
        for dtype in _names(workload.options, "datatype") or [""]:
            for reduction in reductions or [""]:
                chosen = {key: value for key, value in (("datatype", dtype), ("op", reduction)) if value}
                tests.append(PlannedTest(operation, command, shared | chosen))
    return tests


def is_supervised(workload: Workload, cluster: ClusterSpec) -> bool:
    """Tell whether a launch runs under scripts/mpi.py, which one test in one process does not need."""
    return cluster.ranks > 1 or len(planned_tests(workload)) > 1


def mpirun_command(workload: Workload) -> list[str]:
    """Return the program that joins the ranks, and the user's flags for it. Raises OptionError."""
    value = workload.options.get("mpirun") or "mpirun"
    try:
        words = [str(word) for word in value] if isinstance(value, list) else shlex.split(str(value))
    except ValueError:  # An open quote.
        words = []
    if not words or not isinstance(value, str | list) or words[0].startswith("-"):
        raise OptionError(f"this needs a command such as '/opt/ompi/bin/mpirun -v', not {value!r}.", option="mpirun")
    return words


def check_sweep(workload: Workload, cluster: ClusterSpec) -> None:
    """Refuse options that name no tests, and a command that would start ranks of its own on every rank."""
    count_option(workload.options, "run_cycles")
    planned_tests(workload)
    mpirun_command(workload)
    launcher = next((word for word in workload.command if PurePosixPath(word).name in _LAUNCHERS), None)
    if launcher and cluster.ranks > 1:
        raise OptionError(
            f"each of the cluster's {cluster.ranks} ranks would run {launcher}. Paceline starts MPI itself, "
            "so give the test alone as the command, and any flags for mpirun in the option 'mpirun'."
        )


def _programs(workload: Workload) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each operation and its command: the workload's, with that operation's program from the same folder."""
    command = workload.command or ("all_reduce_perf",)
    program = next(filter(None, map(_PROGRAM.fullmatch, command)), None)
    if not (operations := _names(workload.options, "operations")):
        yield program[2] if program else "collective", command
        return
    if not program:
        raise OptionError(
            "the command names no program such as build/all_reduce_perf, beside which the others would be.",
            option="operations",
        )
    for operation in operations:
        if operation not in _OPERATIONS:
            raise OptionError(f"no test is named '{operation}'. {suggest(operation, _OPERATIONS)}", option="operations")
        own = f"{program[1] or ''}{operation}_perf"
        yield operation, tuple(own if word == program[0] else word for word in command)


def _names(options: Options, key: str) -> list[str]:
    """Read an option that holds one name, or several in a list or with commas between them."""
    value = options.get(key)
    if value is None:
        return []
    listed = value if isinstance(value, list) else str(value).split(",")
    names = [name.strip() for name in listed if isinstance(name, str) and re.fullmatch(r"\s*[a-z]\w*\s*", name)]
    if not names or len(names) < len(listed):
        raise OptionError(f"this needs a name or a list of names, not {value!r}.", option=key)
    return list(dict.fromkeys(names))
