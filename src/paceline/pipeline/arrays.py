"""Putting arrays on a mesh, and moving them between meshes that may belong to other processes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

Tree = Any
AnyMesh = Mesh | AbstractMesh


def auto_axis_types(names: Sequence[str]) -> tuple[AxisType, ...]:
    """Axis types on which the compiler decides what we leave open. JAX's default varies with the release."""
    return (AxisType.Auto,) * len(names)


def mesh_of(devices: Any, names: Sequence[str]) -> Mesh:
    return Mesh(devices, tuple(names), axis_types=auto_axis_types(names))


def sharding(mesh: AnyMesh, *axes: Any) -> NamedSharding:
    return NamedSharding(mesh, spec(*axes))


def spec(*axes: Any) -> PartitionSpec:
    return PartitionSpec(*axes)  # type: ignore[no-untyped-call, unused-ignore]


def struct(shape: Sequence[int], dtype: Any, where: NamedSharding | None = None) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, dtype, sharding=where)  # type: ignore[no-untyped-call, unused-ignore]


def is_addressable(array: Any) -> bool:
    """Whether this process holds a shard of the array. It holds none of another process's stage."""
    return bool(array.sharding.addressable_devices)


def placeholder(like: Any) -> Array:
    """An array without local shards, which stands for one that other processes hold."""
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, [], dtype=like.dtype)


def from_host(values: Any, like: ShapeDtypeStruct) -> Array:
    """Place a host array like `like`. Each process takes only its own shards, as copies that may be donated."""
    parts = like.sharding.addressable_devices_indices_map(like.shape).items()
    shards = [jax.device_put(np.array(values[part], like.dtype), device) for device, part in parts]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards, dtype=like.dtype)


def put(value: Any, like: ShapeDtypeStruct) -> Array:
    """Place a host or device array like `like`, without a copy if it is there already."""
    if not is_addressable(like):
        return placeholder(like)
    if isinstance(value, Array) and value.sharding == like.sharding:
        return value
    if isinstance(value, Array) and like.sharding.is_fully_addressable:
        return jax.device_put(value, like.sharding, may_alias=False)  # type: ignore[no-any-return]
    return from_host(np.asarray(value), like)


def transfer(arrays: Sequence[Array] | None, sources: Sequence[Any], targets: Sequence[Any]) -> list[Array]:
    """Start sending arrays from the shardings of `sources` to those of `targets`. Only the sender has `arrays`.

    Every process calls it, in the same order, even one at neither end: JAX pairs the ends by counting transfers.
    """
    sent = list(arrays or map(placeholder, sources))
    return list(jax.device_put(sent, [target.sharding for target in targets]))


class CrossMeshSum:
    """Adds up one small vector from each mesh, and gives every mesh the sum, without waiting for it."""

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        self._meshes = meshes
        self._all = mesh_of(np.concatenate([mesh.devices.ravel() for mesh in meshes]), ("all",))
        firsts = np.concatenate([np.arange(mesh.size) == 0 for mesh in meshes])[:, None]
        self._add = jax.jit(
            lambda joined: joined.reshape(len(firsts), -1).sum(axis=0, where=firsts), out_shardings=sharding(self._all)
        )

    def __call__(self, vectors: dict[int, Array]) -> dict[int, Array]:
        """Sum the vectors. Both they and the results are keyed by the number of each mesh that is partly local."""
        shards = [shard.data for vector in vectors.values() for shard in vector.addressable_shards]
        size = len(shards[0])
        joined = jax.make_array_from_single_device_arrays((size * self._all.size,), sharding(self._all, "all"), shards)
        sums = {shard.device: shard.data for shard in self._add(joined).addressable_shards}
        results: dict[int, Array] = {}
        for rank in vectors:
            local = [sums[device] for device in self._meshes[rank].local_devices]
            results[rank] = jax.make_array_from_single_device_arrays((size,), sharding(self._meshes[rank]), local)
        return results

    def of_host(self, vectors: dict[int, Any]) -> Any:
        """Sum NumPy arrays in the same way, and wait for the result."""
        placed = {
            rank: from_host(vector.ravel(), struct((vector.size,), np.float32, sharding(self._meshes[rank])))
            for rank, vector in vectors.items()
        }
        rank = min(vectors)
        return np.asarray(self(placed)[rank].addressable_data(0), float).reshape(vectors[rank].shape)
