"""Every weight's name, size, sharding and first value. Imports no JAX.

Weights are one flat mapping on every layout, with names such as `embed`, `3.query` and `3.query.bias`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from paceline.train.config import Config

Axis = str | tuple[str, ...] | None

ATTENTION = ("attention_norm", "query", "key", "value", "out")
MLP = ("mlp_norm", "router", "gate", "up", "down")
# Where there are no experts, their axis shards the weights too.
_SHARDED = ("fsdp", "expert")


@dataclass(frozen=True)
class Weight:
    size: tuple[int, ...]
    # The mesh axes that each dimension is split over.
    axes: tuple[Axis, ...]
    start: Literal["noise", "ones", "zeros"] = "noise"


def describe(config: Config) -> dict[str, Weight]:
    shape = config.shape
    words = "tensor" if shape.vocab_size % config.tensor == 0 else None
    weights = {"embed": Weight((shape.vocab_size, shape.width), (words, _SHARDED))}
    if shape.parts.classic:
        weights["positions"] = Weight((shape.context, shape.width), (None, _SHARDED))
    layer = describe_layer(config)
    weights |= {f"{index}.{name}": weight for index in range(shape.layers) for name, weight in layer.items()}
    weights |= _norm("final_norm", config)
    if not shape.tied:
        weights["unembed"] = Weight((shape.width, shape.vocab_size), (_SHARDED, words))
    return weights


def describe_layer(config: Config) -> dict[str, Weight]:
    shape = config.shape
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer = _norm("attention_norm", config) | _norm("mlp_norm", config)
    features = {"query": queries, "key": keys, "value": keys, "out": queries}
    if shape.experts > 1:
        inward = Weight((shape.experts, shape.width, shape.mlp_dim), ("expert", "fsdp", "tensor"))
        outward = Weight((shape.experts, shape.mlp_dim, shape.width), ("expert", "tensor", "fsdp"))
        layer |= {"router": Weight((shape.width, shape.experts), (None, None))}
        layer |= {"gate": inward, "up": inward, "down": outward}
    else:
        features |= dict.fromkeys(("gate", "up", "down")[not shape.parts.gated :], shape.mlp_dim)
    for name, count in features.items():
        order = -1 if name in ("out", "down") else 1
        sizes: tuple[int, ...] = (shape.width, count)[::order]
        axes: tuple[Axis, ...] = (_SHARDED, "tensor")[::order]
        layer[name] = Weight(sizes, axes)
        if shape.parts.classic:
            layer[f"{name}.bias"] = Weight(sizes[1:], (None,), "zeros")
        if config.lora_rank:
            layer[f"{name}.lora_a"] = Weight((sizes[0], config.lora_rank), (axes[0], None))
            layer[f"{name}.lora_b"] = Weight((config.lora_rank, sizes[1]), (None, axes[1]), "zeros")
    return layer


def is_trained(name: str, config: Config) -> bool:
    return not config.lora_rank or ".lora_" in name


def dtype_of(name: str, weight: Weight, config: Config) -> str:
    """A frozen matrix needs no more precision than its products have."""
    return "float32" if is_trained(name, config) or len(weight.size) == 1 else config.dtype


def _norm(name: str, config: Config) -> dict[str, Weight]:
    size = (config.shape.width,)
    bias = {f"{name}.bias": Weight(size, (None,), "zeros")} if config.shape.parts.classic else {}
    return {name: Weight(size, (None,), "ones"), **bias}


def describe_parts(config: Config) -> list[dict[str, str]]:
    """For each part of a pipeline, the whole model's name for each of its weights."""
    names, layer = describe(config), describe_layer(config)

    def part(among: Iterable[str], bases: Sequence[str], prefix: str = "") -> dict[str, str]:
        return {name: prefix + name for name in among if name.partition(".")[0] in bases}

    halves = [part(layer, half, f"{index}.") for index in range(config.shape.layers) for half in (ATTENTION, MLP)]
    head = part(names, ("final_norm", "embed" if config.shape.tied else "unembed"))
    return [part(names, ("embed", "positions")), *halves, head]
