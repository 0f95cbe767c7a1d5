"""The parameters, FLOPs and memory that a config needs, by arithmetic alone. Imports no JAX."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from paceline.pipeline.schedules import make_schedule
from paceline.pipeline.simulator import Cost, simulate, stage_slices
from paceline.train.config import Config
from paceline.train.flops import flops_per_token
from paceline.train.layout import MAX_STORED_LENGTH, QUERY_BLOCK, Layout, loss_chunks, split_parts, tile_rows
from paceline.train.weights.inventory import WeightSpec, dtype_of, is_trained, layer_specs, part_names, weight_specs

_BYTES = {"bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trained_parameters: int
    flops_per_token: float
    # Bytes on the device that holds most, by use.
    memory: dict[str, int]


def estimate(config: Config, layout: Layout) -> Estimate:
    specs = weight_specs(config)
    sizes = {name: math.prod(weight.size) for name, weight in specs.items()}
    memory = max(_memory_by_rank(config, layout), key=lambda each: sum(each.values()))
    return Estimate(
        parameters=sum(sizes.values()),
        trained_parameters=sum(size for name, size in sizes.items() if is_trained(name, config)),
        flops_per_token=flops_per_token(config.shape, config.seq_len),
        memory={use: round(size) for use, size in memory.items()},
    )


def _memory_by_rank(config: Config, layout: Layout) -> Iterable[dict[str, float]]:
    specs, parts = weight_specs(config), part_names(config)
    kept, working = _activation_bytes(config, layout)
    if layout.stages == 1:
        yield _weight_bytes(config, layout, specs) | {"activations": sum(kept) + working}
        return
    name = "1f1b" if config.schedule == "auto" else config.schedule
    schedule = make_schedule(name, layout.stages, layout.microbatches)
    cuts = stage_slices(split_parts(config))
    peaks = simulate(schedule, [Cost(activations=sum(kept[cut])) for cut in cuts]).peak_activations
    for rank, peak in enumerate(peaks):
        own = [part for cut, home in zip(cuts, schedule.ranks, strict=True) if home == rank for part in parts[cut]]
        weights = {name: specs[name] for part in own for name in part.values()}
        yield _weight_bytes(config, layout, weights) | {"activations": peak + working}


def _weight_bytes(config: Config, layout: Layout, weights: dict[str, WeightSpec]) -> dict[str, float]:
    """One device's bytes for these weights and all that has their size, by use."""

    def shard(weight: WeightSpec, *over: str) -> float:
        """The elements on one device, when split over these mesh axes, or by default over all of its own."""
        axes = [axis for each in weight.axes if each for axis in ([each] if isinstance(each, str) else each)]
        return math.prod(weight.size) / math.prod(layout.mesh[axis] for axis in axes if not over or axis in over)

    itemsize = _BYTES[config.dtype]
    trained = sum(shard(weight) for name, weight in weights.items() if is_trained(name, config))
    # A step casts the weights to the products' precision, and gets their gradients in it.
    copied: float = 0
    if config.scan:
        copied = sum(map(shard, weights.values()))
    elif config.dtype != "float32":
        copied = trained
    if layout.fsdp > 1:
        # The layer in use, the next one and a gradient are gathered whole.
        copied += 3 * sum(shard(weight, "tensor", "expert") for weight in layer_specs(config).values())
    accumulator = 4 if layout.microbatches > 1 or layout.stages > 1 else 0
    return {
        "weights": sum(shard(weight) * _BYTES[dtype_of(name, weight, config)] for name, weight in weights.items()),
        "optimizer": 8 * trained,
        "gradients": (itemsize + accumulator) * trained,
        "copies": itemsize * copied,
    }


def _activation_bytes(config: Config, layout: Layout) -> tuple[list[float], float]:
    """The bytes that each part keeps for its backward pass, and those that the running part needs besides."""
    shape, length, tokens = config.shape, config.seq_len, layout.sequences * config.seq_len
    feature_bytes, width = _BYTES[config.dtype] * tokens, shape.width
    heads = (shape.heads + shape.kv_heads) * shape.head_dim * 2 / layout.tensor
    stores_scores = length <= MAX_STORED_LENGTH
    scores = 4 * layout.sequences * shape.heads / layout.tensor * length * (length if stores_scores else QUERY_BLOCK)
    rows = 1.0
    if shape.experts > 1:
        choices = tokens * layout.expert * shape.routed_experts
        rows = (choices + tile_rows(choices, shape.experts) * shape.experts / layout.expert) / tokens
    hidden = rows * shape.mlp_dim / layout.tensor
    projections = 2 if shape.traits.gated else 1
    # Each has a layer's attention, then its MLP.
    everything: list[float] = [
        feature_bytes * (3 * width + heads) + (scores if stores_scores else 0),
        feature_bytes * ((2 + rows) * width + (2 + projections) * hidden),
    ]
    dots: list[float] = [
        feature_bytes * (width + heads),
        feature_bytes * (width + (projections * hidden if shape.experts == 1 else 0)),
    ]
    inputs: list[float] = [feature_bytes * width, feature_bytes * width if layout.stages > 1 else 0]
    kept = {"none": everything, "dots": dots, "full": inputs}[config.remat]
    logits = 4 * tokens * shape.vocab_size / layout.tensor / loss_chunks(config, layout.sequences)
    running = sum(everything) * (1 if config.remat == "none" else 2) + 2 * scores
    return [0, *kept * shape.layers, feature_bytes * width], max(2 * logits, running)
