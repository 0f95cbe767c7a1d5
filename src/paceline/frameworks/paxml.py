"""Paxml's command line and log lines."""

import re
from collections.abc import Iterable, Iterator

from paceline.frameworks.base import Framework, Invocation, LogFormat, Placement, option_check
from paceline.frameworks.fields import labelled_number, period_of, read_number
from paceline.frameworks.launching import NO_CLOUD_PROBE, assignments, base_command, jax_invocation
from paceline.records.steps import Step
from paceline.spec.workload import Options, Workload

_LINE = re.compile(r"step(?:s/sec: \d|_i: (?P<step>\d{1,18}), training loss:)")
_RATE, _LOSS = map(labelled_number, ("steps/sec:", "training loss:"))
_DEFAULTS: Options = {
    "enable_checkpoint_saving": False,
    "alsologtostderr": True,
    # As often as it measures its rate.
    "SUMMARY_INTERVAL_STEPS": 10,
}


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    """Read steps, each with the rate on a line of its own just before it."""
    seconds = None
    for line in lines:
        if not (found := _LINE.search(line)):
            continue
        if found["step"]:
            yield Step(int(found["step"]), seconds=seconds, loss=read_number(_LOSS, line))
        seconds = period_of(read_number(_RATE, line))


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = _DEFAULTS | {"job_log_dir": str(placement.output)} | workload.options
    # Capitals are an experiment's own settings, as in its class. Fiddle reads Python literals.
    settings = {key: repr(value) for key, value in options.items() if key.isupper() and value is not None}
    flags = {key: value for key, value in options.items() if not key.isupper()}
    command = base_command(workload, placement, "python", "-m", "paxml.main")
    argv = (*command, *assignments(flags), *assignments(settings, prefix="--fdl."))
    return jax_invocation(argv, placement, NO_CLOUD_PROBE)


_check = option_check("fdl_config", "paxml.contrib.gpu.scripts_gpu.configs.Synthetic126M")
FORMAT = LogFormat("paxml", _LINE.pattern, _parse)
FRAMEWORK = Framework("paxml", (FORMAT,), invoke=_invoke, check=_check)
