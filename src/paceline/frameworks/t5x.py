"""T5X."""

import re
from collections.abc import Iterable, Iterator

from paceline.frameworks.base import Framework, Invocation, LogFormat, Placement
from paceline.frameworks.fields import labelled, number, period
from paceline.frameworks.launching import NO_CLOUD_PROBE, assignments, jax_process, program, require
from paceline.records.steps import Step
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Options, Workload

# Its other lines in this form, some before it compiles, are no sign of a step.
_STEP = re.compile(r"\[(?P<step>\d{1,18})\] collection=train (?!Got |timing/)")
_RATE, _SEQUENCES, _TOKENS, _TOKEN_LOSS, _LOSS = (
    labelled(f" {key}=")
    for key in (
        "timing/steps_per_second",
        "timing/seqs_per_second",
        "timing/target_tokens_per_second_per_core",
        "loss_per_nonpadding_target_token",
        "loss",
    )
)
_FLAGS = ("gin_search_paths", "tfds_data_dir", "seqio_additional_cache_dirs")
# Each line reports on one period, which ends by waiting for the device.
_DEFAULTS: Options = {"TRAIN_STEPS": 150, "train.stats_period": 5}


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    for line in lines:
        if (found := _STEP.search(line)) and (seconds := period(number(_RATE, line))):
            sequences, loss = number(_SEQUENCES, line), number(_TOKEN_LOSS, line)
            yield Step(
                step=int(found["step"]),
                seconds=seconds,
                tokens_per_s_per_device=number(_TOKENS, line),
                # The plain loss is a sum over the batch's tokens.
                loss=number(_LOSS, line) if loss is None else loss,
                batch=sequences and round(sequences * seconds, 0),
            )


def _binding(value: object) -> str:
    """Gin reads Python literals, references and macros. Null leaves an option out, so None is spelled out."""
    return value if isinstance(value, str) and re.match(r"[@%]|None$", value) else repr(value)


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = _DEFAULTS | {"MODEL_DIR": str(placement.output)} | workload.options
    gin_files = options.pop("gin_file", None) or []
    flags = assignments({key: options.pop(key, None) for key in _FLAGS})
    argv = (
        *program(workload, placement, "python", "-m", "t5x.train"),
        "--alsologtostderr",
        *(f"--gin_file={file}" for file in (gin_files if isinstance(gin_files, list) else [gin_files])),
        *flags,
        *(f"--gin.{key}={_binding(value)}" for key, value in options.items() if value is not None),
    )
    return jax_process(argv, placement, NO_CLOUD_PROBE)


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    require(workload, "gin_file", "t5x/contrib/gpu/t5/t5_1_1/examples/small_c4_pretrain.gin")


FORMAT = LogFormat("t5x", _STEP.pattern, _parse)
FRAMEWORK = Framework("t5x", (FORMAT,), invoke=_invoke, check=_check)
