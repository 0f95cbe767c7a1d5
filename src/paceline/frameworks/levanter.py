"""Levanter's command line and log lines."""

import re
from collections.abc import Iterable, Iterator

from paceline.frameworks.base import Framework, Invocation, LogFormat, OptionError, Placement, count_option
from paceline.frameworks.fields import labelled_number, read_number
from paceline.frameworks.flops import flops_from_options
from paceline.frameworks.launching import NO_CLOUD_PROBE, assignments, base_command, jax_invocation, script_args
from paceline.records.steps import Step
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Options, Workload

_EVENT = re.compile(
    r'"event": "(?:summary", "metrics": \{"hardware_topology"'
    r'|log", "step": (?P<step>\d{1,18}), "metrics": \{"t(?:rain/loss|hroughput/total))'
)
_LOSS = labelled_number('"train/loss":')
_SECONDS, _TOKENS, _GFLOPS = (
    labelled_number(f'"throughput/{key}":') for key in ("duration", "tokens_per_second", "gflops_per_second")
)
_DEFAULTS: Options = {
    "trainer.num_train_steps": 30,
    # The default is Weights & Biases.
    "trainer.tracker": {"type": "json_logger"},
    # It would probe for a cloud.
    "trainer.distributed.initialize_jax_distributed": False,
}
_SHAPE_KEYS = {
    "width": "model.hidden_dim",
    "layers": "model.num_layers",
    "heads": "model.num_heads",
    "kv_heads": "model.num_kv_heads",
    "head_dim": "model.head_dim",
    "mlp_dim": "model.intermediate_dim",
    "vocab_size": "data.vocab_size",
    "seq_len": "model.max_seq_len",
}


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    """Read steps from its JSON log. Its rates are for all devices, which it lists once."""
    devices = None
    for line in lines:
        if not (found := _EVENT.search(line)):
            continue
        if not found["step"]:
            listed, complete, _ = line.partition('"local_devices"')
            devices = listed.count('"id":') if complete else None
            continue
        seconds, tokens = read_number(_SECONDS, line), read_number(_TOKENS, line)
        yield Step(
            step=int(found["step"]),
            seconds=seconds,
            tokens_per_s_per_device=read_number(_TOKENS, line, per=devices) if devices else None,
            tflops_per_device=read_number(_GFLOPS, line, per=1000 * devices) if devices else None,
            loss=read_number(_LOSS, line),
            batch=round(seconds * tokens, 0) if seconds and tokens else None,
        )


def _has_own_data(workload: Workload) -> bool:
    keys = workload.options.keys() - {"data.vocab_size"}
    return bool(workload.command) or any(key == "config_path" or key.split(".")[0] == "data" for key in keys)


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = _DEFAULTS | {
        "trainer.require_accelerator": bool(placement.gpus),
        "trainer.log_dir": str(placement.output / str(placement.rank)),
        "trainer.checkpointer.base_path": str(placement.output / "checkpoints"),
        **workload.options,
    }
    config = options.pop("config_path", None)
    data = "own" if _has_own_data(workload) else "random"
    argv = (
        *base_command(workload, placement, "python", *script_args("levanter"), data),
        *(("--config_path", str(config)) if config else ()),
        *assignments(options),
    )
    # Without a prefix it asks Google Cloud which bucket is nearest.
    return jax_invocation(argv, placement, {"MARIN_PREFIX": str(placement.output), **NO_CLOUD_PROBE})


def _expected_steps(workload: Workload) -> int | None:
    return count_option(_DEFAULTS | workload.options, "trainer.num_train_steps")


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    _expected_steps(workload)
    if not _has_own_data(workload) and not count_option(workload.options, "data.vocab_size"):
        raise OptionError("levanter has no data. Give 'config_path', or 'data.vocab_size' to train on random tokens.")


def _flops_per_token(workload: Workload) -> float | None:
    options = workload.options
    if options.get("model.type") != "llama":
        return None
    given = {name: options.get(key) for name, key in _SHAPE_KEYS.items()}
    return flops_from_options(given, {"seq_len": options.get("train_seq_len")})


FORMAT = LogFormat("levanter", _EVENT.pattern, _parse)
FRAMEWORK = Framework(
    name="levanter",
    formats=(FORMAT,),
    invoke=_invoke,
    check=_check,
    requires=("marin-levanter",),
    expected_steps=_expected_steps,
    flops_per_token=_flops_per_token,
)
