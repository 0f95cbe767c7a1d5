"""What a configuration needs, by arithmetic alone. Imports no JAX."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from paceline.pipeline.schedules import make_schedule
from paceline.pipeline.simulator import Cost, simulate
from paceline.train.config import Config
from paceline.train.flops import flops_per_token
from paceline.train.layout import BLOCK, KEPT_LENGTH, Layout, loss_chunks, split_parts, tile_rows
from paceline.train.weights.inventory import Weight, describe, describe_layer, describe_parts, dtype_of, is_trained

_BYTES = {"bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trained_parameters: int
    flops_per_token: float
    # Bytes on the device that holds most, by use.
    memory: dict[str, int]


def estimate(config: Config, layout: Layout) -> Estimate:
    described = describe(config)
    sizes = {name: math.prod(weight.size) for name, weight in described.items()}
    memory = max(_ranks(config, layout), key=lambda each: sum(each.values()))
    return Estimate(
        parameters=sum(sizes.values()),
        trained_parameters=sum(size for name, size in sizes.items() if is_trained(name, config)),
        flops_per_token=flops_per_token(config.shape, config.seq_len),
        memory={use: round(size) for use, size in memory.items()},
    )


def _ranks(config: Config, layout: Layout) -> Iterable[dict[str, float]]:
    described, parts = describe(config), describe_parts(config)
    kept, working = _activations(config, layout)
    if layout.stages == 1:
        yield _weights(config, layout, described) | {"activations": sum(kept) + working}
        return
    name = "1f1b" if config.schedule == "auto" else config.schedule
    schedule = make_schedule(name, layout.stages, layout.microbatches)
    cuts = [slice(*ends) for ends in pairwise([0, *accumulate(split_parts(config))])]
    peaks = simulate(schedule, [Cost(activations=sum(kept[cut])) for cut in cuts]).peak_activations
    for rank, peak in enumerate(peaks):
        own = [part for cut, home in zip(cuts, schedule.ranks, strict=True) if home == rank for part in parts[cut]]
        weights = {name: described[name] for part in own for name in part.values()}
        yield _weights(config, layout, weights) | {"activations": peak + working}


def _weights(config: Config, layout: Layout, weights: dict[str, Weight]) -> dict[str, float]:
    def shard(weight: Weight, *over: str) -> float:
        axes = [axis for each in weight.axes if each for axis in ([each] if isinstance(each, str) else each)]
        return math.prod(weight.size) / math.prod(layout.mesh[axis] for axis in axes if not over or axis in over)

    narrow = _BYTES[config.dtype]
    trained = sum(shard(weight) for name, weight in weights.items() if is_trained(name, config))
    # A step casts the weights to the products' precision, and gets their gradients in it.
    copied = sum(map(shard, weights.values())) if config.scan else trained * (narrow < 4)
    # The layer in use, the next one and a gradient are whole.
    whole = sum(shard(weight, "tensor", "expert") for weight in describe_layer(config).values())
    return {
        "weights": sum(shard(weight) * _BYTES[dtype_of(name, weight, config)] for name, weight in weights.items()),
        "optimizer": 8 * trained,
        "gradients": (narrow + 4 * (layout.microbatches > 1 or layout.stages > 1)) * trained,
        "copies": narrow * (copied + 3 * whole * (layout.fsdp > 1)),
    }


def _activations(config: Config, layout: Layout) -> tuple[list[float], float]:
    """What each part keeps for its backward pass, and what the part that is running needs besides."""
    shape, length, tokens = config.shape, config.seq_len, layout.sequences * config.seq_len
    narrow, width = _BYTES[config.dtype] * tokens, shape.width
    heads = (shape.heads + shape.kv_heads) * shape.head_dim * 2 / layout.tensor
    scores = 4 * layout.sequences * shape.heads / layout.tensor * length * (length if length <= KEPT_LENGTH else BLOCK)
    rows = 1.0
    if shape.experts > 1:
        choices = tokens * layout.expert * shape.routed_experts
        rows = (choices + tile_rows(choices, shape.experts) * shape.experts / layout.expert) / tokens
    hidden = rows * shape.mlp_dim / layout.tensor
    everything: list[float] = [
        narrow * (3 * width + heads) + scores * (length <= KEPT_LENGTH),
        narrow * ((2 + rows) * width + (3 + shape.parts.gated) * hidden),
    ]
    dots: list[float] = [
        narrow * (width + heads),
        narrow * (width + (1 + shape.parts.gated) * hidden * (shape.experts == 1)),
    ]
    inputs: list[float] = [narrow * width, narrow * width * (layout.stages > 1)]
    kept = {"none": everything, "dots": dots, "full": inputs}[config.remat]
    logits = 4 * tokens * shape.vocab_size / layout.tensor / loss_chunks(config, layout.sequences)
    running = sum(everything) * (1 if config.remat == "none" else 2) + 2 * scores
    return [0, *kept * shape.layers, narrow * width], max(2 * logits, running)
