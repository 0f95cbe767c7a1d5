"""torchtitan's logs. Launch it as a command."""

import re
from collections.abc import Iterable, Iterator

from paceline.frameworks.base import Framework, LogFormat
from paceline.frameworks.fields import labelled_number, read_number
from paceline.records.steps import Step

_STEP = re.compile(
    r"step:(?<!validate step:) {0,20}(?P<step>\d{1,18}) {1,4}(?:\x1b\[[\d;]{1,20}m)?loss:.{1,160}?memory:"
)
_LOSS, _TOKENS, _TFLOPS = map(labelled_number, ("loss:", "[tw]ps:", "tflops:"))


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    for line in lines:
        if found := _STEP.search(line):
            fields = line[found.start() :].replace(",", "")
            loss = read_number(_LOSS, fields)
            yield Step(
                step=int(found["step"]),
                tokens_per_s_per_device=read_number(_TOKENS, fields),
                tflops_per_device=read_number(_TFLOPS, fields),
                # Pipeline stages before the last have no loss, and print a negative one.
                loss=None if loss is not None and loss < 0 else loss,
            )


FORMAT = LogFormat("torchtitan", _STEP.pattern, _parse)
FRAMEWORK = Framework("torchtitan", (FORMAT,))
