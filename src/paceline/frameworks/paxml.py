"""Paxml."""

import re
from collections.abc import Iterable, Iterator

from paceline.frameworks.base import Framework, Invocation, LogFormat, Placement
from paceline.frameworks.fields import labelled, number, period
from paceline.frameworks.launching import NO_CLOUD_PROBE, assignments, jax_process, program, require
from paceline.records.steps import Step
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Options, Workload

_LINE = re.compile(r"step(?:s/sec: \d|_i: (?P<step>\d{1,18}), training loss:)")
_RATE, _LOSS = map(labelled, ("steps/sec:", "training loss:"))
_DEFAULTS: Options = {
    "enable_checkpoint_saving": False,
    "alsologtostderr": True,
    # As often as it measures its rate.
    "SUMMARY_INTERVAL_STEPS": 10,
}


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    """The rate has a line of its own, just before the step that it belongs to."""
    seconds = None
    for line in lines:
        if not (found := _LINE.search(line)):
            continue
        if found["step"]:
            yield Step(int(found["step"]), seconds=seconds, loss=number(_LOSS, line))
        seconds = period(number(_RATE, line))


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = _DEFAULTS | {"job_log_dir": str(placement.output)} | workload.options
    # Capitals are an experiment's own settings, as in its class. Fiddle reads Python literals.
    settings = {key: repr(value) for key, value in options.items() if key.isupper() and value is not None}
    flags = {key: value for key, value in options.items() if not key.isupper()}
    command = program(workload, placement, "python", "-m", "paxml.main")
    argv = (*command, *assignments(flags), *assignments(settings, prefix="--fdl."))
    return jax_process(argv, placement, NO_CLOUD_PROBE)


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    require(workload, "fdl_config", "paxml.contrib.gpu.scripts_gpu.configs.Synthetic126M")


FORMAT = LogFormat("paxml", _LINE.pattern, _parse)
FRAMEWORK = Framework("paxml", (FORMAT,), invoke=_invoke, check=_check)
