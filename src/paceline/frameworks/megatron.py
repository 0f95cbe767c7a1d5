"""Megatron-LM, directly or through Primus. Megatron-DeepSpeed's logs are read too."""

import math
import re
from collections.abc import Iterable, Iterator

from pydantic import JsonValue

from paceline.frameworks import primus
from paceline.frameworks.base import Framework, Invocation, LogFormat, Placement, count_option
from paceline.frameworks.fields import labelled_number, read_number
from paceline.frameworks.flops import flops_from_options
from paceline.frameworks.launching import base_command, option_text
from paceline.records.steps import Step
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Options, Workload

_STEP = re.compile(r"iteration {1,20}(?P<step>\d{1,18})/ {0,20}\d{1,18} \|")
_MILLISECONDS = labelled_number(r"elapsed time per iteration \(ms\):")
_TFLOPS = labelled_number(r"per GPU \(TFLOP/s/GPU\):|TFLOPs:")
# Primus prints "this step/running mean".
_TOKENS = labelled_number(r"\(tokens/s/GPU\):|tokens/s/GPU inst/harmonic mean:|per gpu per second \(tgs\):")
_LOSS, _BATCH, _NANS = map(labelled_number, ("lm loss:", "global batch size:", "number of nan iterations:"))
_DEFAULTS: Options = {"train_iters": 30, "log_interval": 1, "log_throughput": True, "eval_iters": 0}
_SHAPE_KEYS = {
    "width": "hidden_size",
    "layers": "num_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "mlp_dim": "ffn_hidden_size",
    "gated": "swiglu",
    "vocab_size": "vocab_size",
    "seq_len": "seq_length",
}


def _parse(lines: Iterable[str]) -> Iterator[Step]:
    for line in lines:
        if found := _STEP.search(line):
            yield Step(
                step=int(found["step"]),
                seconds=read_number(_MILLISECONDS, line, per=1000),
                tokens_per_s_per_device=read_number(_TOKENS, line),
                tflops_per_device=read_number(_TFLOPS, line),
                # A NaN loss is counted and not printed.
                loss=math.nan if read_number(_NANS, line) else read_number(_LOSS, line),
                batch=read_number(_BATCH, line),
            )


def _flag(key: str, value: JsonValue) -> list[str]:
    """One option as Megatron's arguments. True gives the bare flag, and false or null leaves it out."""
    if value is None or value is False:
        return []
    flag = f"--{key.replace('_', '-')}"
    if value is True:
        return [flag]
    return [flag, *map(option_text, value if isinstance(value, list) else [value])]


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = _DEFAULTS | workload.options
    if options.get(primus.CONFIG):
        return primus.primus_invocation(workload, placement, options, {})
    first, *rest = base_command(workload, placement, "python", "pretrain_gpt.py")
    cluster = placement.cluster
    if first == placement.python and cluster.processes == 1 and len(placement.gpus) > 1:
        torchrun = {
            "nnodes": cluster.nodes,
            "nproc_per_node": len(placement.gpus),
            "node_rank": placement.rank,
            "master_addr": placement.coordinator_host,
            "master_port": placement.coordinator_port,
        }
        rest = ["-m", "torch.distributed.run", *(f"--{key}={value}" for key, value in torchrun.items()), *rest]
    return Invocation((first, *rest, *(word for key, value in options.items() for word in _flag(key, value))))


def _expected_steps(workload: Workload) -> int | None:
    options = _DEFAULTS | workload.options
    steps, interval = count_option(options, "train_iters"), count_option(options, "log_interval")
    return steps // interval if steps and interval else None


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    _expected_steps(workload)
    primus.check_primus(workload, cluster)


def _flops_per_token(workload: Workload) -> float | None:
    options = workload.options
    if options.get("num_experts") or options.get("multi_latent_attention"):
        return None
    return flops_from_options({"gated": False}, {name: options.get(key) for name, key in _SHAPE_KEYS.items()})


FORMAT = LogFormat("megatron", _STEP.pattern, _parse)
FRAMEWORK = Framework(
    "megatron",
    (FORMAT,),
    invoke=_invoke,
    check=_check,
    expected_steps=_expected_steps,
    flops_per_token=_flops_per_token,
)
