"""Paceline's count of a decoder's FLOPs, for every framework: theirs change between versions. Imports no JAX.

Counts are for one token, forward and backward: six for each multiply-add of the forward pass.
"""

from typing import NamedTuple

from paceline.train.shape import Shape


class Extensions(NamedTuple):
    """What other frameworks' models may have beyond a Shape. The built-in trainer builds none of it."""

    shared_experts: int = 0
    # An expert's hidden size, where it is not `mlp_dim`.
    expert_mlp_dim: int | None = None
    # How many layers of a mixture of experts have a plain MLP instead.
    dense_layers: int = 0
    # Latent attention: keys and values come from one narrow vector, and positions from `rope_dim` more features.
    latent_dim: int = 0
    rope_dim: int = 0


_NONE = Extensions()


def flops_per_token(shape: Shape, seq_len: int, extensions: Extensions = _NONE) -> float:
    """The whole model's FLOPs, without rematerialisation."""
    attention, dense = attention_flops(shape, seq_len, extensions), extensions.dense_layers
    dense_layers = dense * (attention + _dense_mlp_flops(shape, shape.mlp_dim))
    other_layers = (shape.layers - dense) * (attention + mlp_flops(shape, extensions))
    return dense_layers + other_layers + head_flops(shape)


def attention_flops(shape: Shape, seq_len: int, extensions: Extensions = _NONE) -> float:
    """One layer's attention, with its projections. As in MaxText, masked positions do not count."""
    window = min(shape.window or seq_len, seq_len)
    # The mean over all tokens, which without a window is half of the positions.
    visible = window - window**2 / (2 * seq_len)
    projections = shape.width * shape.heads + (extensions.latent_dim or shape.width) * shape.kv_heads
    compression = shape.width * (extensions.latent_dim + extensions.rope_dim)
    rope = extensions.rope_dim * shape.heads * (shape.width + visible)
    return 12 * shape.head_dim * (projections + visible * shape.heads) + 6 * (compression + rope)


def mlp_flops(shape: Shape, extensions: Extensions = _NONE) -> float:
    """One layer's MLP, or its router and the experts that a token passes through."""
    if shape.experts == 1:
        return _dense_mlp_flops(shape, shape.mlp_dim)
    active = shape.routed_experts + extensions.shared_experts
    router = 6.0 * shape.width * shape.experts
    return router + active * _dense_mlp_flops(shape, extensions.expert_mlp_dim or shape.mlp_dim)


def head_flops(shape: Shape) -> float:
    return 6.0 * shape.width * shape.vocab_size


def _dense_mlp_flops(shape: Shape, hidden: int) -> float:
    matrices = 3 if shape.traits.gated else 2
    return 6.0 * matrices * shape.width * hidden
