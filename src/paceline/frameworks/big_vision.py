"""Big Vision's command line and log lines."""

import re
from collections.abc import Iterable, Iterator

from paceline.frameworks.base import Framework, Invocation, LogFormat, Placement, option_check
from paceline.frameworks.fields import NUMBER
from paceline.frameworks.launching import NO_CLOUD_PROBE, assignments, base_command, jax_invocation
from paceline.records.steps import Step
from paceline.spec.workload import Workload

_PATTERN = r"\[(?P<step>\d{1,18})\](?:\x1b\[0m)? (?P<name>training_loss|uptime|examples_seen) = "
_MEASUREMENT = re.compile(rf"{_PATTERN}(?P<value>{NUMBER})")


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    """Derive steps from the running totals at every logged step. It prints no step time."""
    totals: dict[str, tuple[int, float]] = {}
    for found in filter(None, map(_MEASUREMENT.search, lines)):
        step, name, value = int(found["step"]), found["name"], float(found["value"])
        if name == "training_loss":
            yield Step(step, loss=value)
            continue
        last_step, last_value = totals.get(name, (step, value))
        totals[name] = step, value
        if step > last_step:
            per_step = (value - last_value) / (step - last_step)
            yield Step(step, seconds=per_step) if name == "uptime" else Step(step, batch=per_step)


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = dict(workload.options)
    flags = {"config": options.pop("config", None), "workdir": str(placement.output)}
    # Its flags parse Python literals.
    changes = {key: None if value is None else str(value) for key, value in options.items()}
    command = base_command(workload, placement, "python", "-m", "big_vision.train")
    argv = (*command, *assignments(flags), *assignments(changes, prefix="--config."))
    return jax_invocation(argv, placement, NO_CLOUD_PROBE)


_check = option_check("config", "big_vision/configs/vit_s16_i1k.py")
FORMAT = LogFormat("big-vision", _PATTERN, _parse)
FRAMEWORK = Framework("big-vision", (FORMAT,), invoke=_invoke, check=_check)
