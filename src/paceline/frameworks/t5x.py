"""T5X's command line and log lines."""

import re
from collections.abc import Iterable, Iterator

from paceline.frameworks.base import Framework, Invocation, LogFormat, Placement, option_check
from paceline.frameworks.fields import labelled_number, period_of, read_number
from paceline.frameworks.launching import NO_CLOUD_PROBE, assignments, base_command, jax_invocation
from paceline.records.steps import Step
from paceline.spec.workload import Options, Workload

# Its other lines in this form, some before it compiles, are no sign of a step.
_STEP = re.compile(r"\[(?P<step>\d{1,18})\] collection=train (?!Got |timing/)")
_RATE = labelled_number(" timing/steps_per_second=")
_SEQUENCES = labelled_number(" timing/seqs_per_second=")
_TOKENS = labelled_number(" timing/target_tokens_per_second_per_core=")
_TOKEN_LOSS = labelled_number(" loss_per_nonpadding_target_token=")
_LOSS = labelled_number(" loss=")
_FLAGS = ("gin_search_paths", "tfds_data_dir", "seqio_additional_cache_dirs")
# Each line reports on one period, which ends by waiting for the device.
_DEFAULTS: Options = {"TRAIN_STEPS": 150, "train.stats_period": 5}


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    for line in lines:
        if (found := _STEP.search(line)) and (seconds := period_of(read_number(_RATE, line))):
            sequences, loss = read_number(_SEQUENCES, line), read_number(_TOKEN_LOSS, line)
            yield Step(
                step=int(found["step"]),
                seconds=seconds,
                tokens_per_s_per_device=read_number(_TOKENS, line),
                # The plain loss is a sum over the batch's tokens.
                loss=read_number(_LOSS, line) if loss is None else loss,
                batch=round(sequences * seconds, 0) if sequences else sequences,
            )


def _binding(value: object) -> str:
    """Write a value as Gin's literal, reference or macro. Null leaves an option out, so None is spelled out."""
    return value if isinstance(value, str) and re.match(r"[@%]|None$", value) else repr(value)


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = _DEFAULTS | {"MODEL_DIR": str(placement.output)} | workload.options
    gin_files = options.pop("gin_file", None) or []
    flags = assignments({key: options.pop(key, None) for key in _FLAGS})
    argv = (
        *base_command(workload, placement, "python", "-m", "t5x.train"),
        "--alsologtostderr",
        *(f"--gin_file={file}" for file in (gin_files if isinstance(gin_files, list) else [gin_files])),
        *flags,
        *(f"--gin.{key}={_binding(value)}" for key, value in options.items() if value is not None),
    )
    return jax_invocation(argv, placement, NO_CLOUD_PROBE)


_check = option_check("gin_file", "t5x/contrib/gpu/t5/t5_1_1/examples/small_c4_pretrain.gin")
FORMAT = LogFormat("t5x", _STEP.pattern, _parse)
FRAMEWORK = Framework("t5x", (FORMAT,), invoke=_invoke, check=_check)
