"""How scripts/nodes.py is started, and what it reports."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, cast

from paceline.frameworks.base import Framework, Invocation, LogFormat, OptionError, Placement
from paceline.frameworks.launching import script_args
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Workload

_MARK = "paceline probe: "
# The group never matches, so no line counts as a step, and a gate's watchdog does not learn its pace from a probe.
_REPORTS = LogFormat("nodes", pattern=rf"{_MARK}(?P<step>(?!))?", parse=lambda lines: iter(()))


def read_reports(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yield what a rank has reported in these lines."""
    for line in lines:
        with suppress(ValueError):  # It was ended in the middle of the line.
            yield json.loads(line.partition(_MARK)[2])


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    raise OptionError("this framework trains nothing. To measure the nodes, run `paceline nodes`.")


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    """Give a rank its own row of the option `tasks`, which has one for each rank."""
    tasks = cast(list[object] | None, workload.options.get("tasks"))
    own = json.dumps(tasks[placement.rank] if tasks else [], separators=(",", ":"))
    argv = (placement.python, *script_args("nodes"), script_args("distributed")[1], own)
    return Invocation(argv, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


FRAMEWORK = Framework(
    "nodes", formats=(_REPORTS,), invoke=_invoke, check=_check, requires=("jax", "numpy"), has_steps=False
)
