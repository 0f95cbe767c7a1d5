"""The weights on the devices, and their first values."""

import math
import zlib
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import Mesh

from paceline.pipeline.arrays import from_host, is_here, sharding, struct
from paceline.train.config import Config
from paceline.train.weights.inventory import Weight, dtype_of

Weights = dict[str, Array]

_INITIAL_STD = 0.02


class Snapshot(NamedTuple):
    """Frozen weights have no moments."""

    weights: Weights
    mu: Weights
    nu: Weights


def placed(name: str, weight: Weight, config: Config, mesh: Mesh) -> ShapeDtypeStruct:
    return struct(weight.size, jnp.dtype(dtype_of(name, weight, config)), sharding(mesh, *weight.axes))


def initialize(wanted: Mapping[str, ShapeDtypeStruct], described: Mapping[str, Weight], seed: int) -> Weights:
    return {
        name: _noise_maker(like)(np.uint32(seed), np.uint32(zlib.crc32(name.encode())))
        if described[name].start == "noise" and is_here(like)
        else filled(like, described[name].start == "ones")
        for name, like in wanted.items()
    }


def filled(like: ShapeDtypeStruct, value: float) -> Array:
    return from_host(np.broadcast_to(np.array(value, like.dtype), like.shape), like)


@cache
def _noise_maker(like: ShapeDtypeStruct) -> Any:
    """One small program for each shape compiles much faster than one for the whole model."""
    return jax.jit(partial(_noise, like.shape, like.dtype), out_shardings=like.sharding)


def _noise(size: tuple[int, ...], dtype: Any, seed: Array, stream: Array) -> Array:
    # jax.random may change its values between releases and settings, which are what a gate compares.
    # A hash of each element's index cannot, is the same on every mesh, and compiles faster.
    steps = (
        jax.lax.broadcasted_iota(jnp.uint32, size, axis) * math.prod(size[axis + 1 :]) for axis in range(len(size))
    )
    bits = _mix(_mix(sum(steps, jnp.uint32(0))) ^ _mix(_mix(seed) + stream))
    centred = (bits >> 8).astype(jnp.float32) - 2**23
    return (centred * (_INITIAL_STD * math.sqrt(3) / 2**23)).astype(dtype)


def _mix(bits: Array) -> Array:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.bitwise_xor(bits, bits >> 16)
