"""Bus bandwidth of JAX's collectives, in nccl-tests' table: python -m paceline.train.collectives OPTIONS_JSON"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from paceline.pipeline.arrays import mesh_of, spec
from paceline.train.ranks import join_ranks
from paceline.train.sweep import Sweep, parse_sweep

_AXIS = "all"
_lax: Any = jax.lax
# Each takes a device's array of one row for each device.
_OPERATIONS: dict[str, Callable[[Array], Array]] = {
    "all-reduce": lambda x: _lax.psum(x, _AXIS),
    "all-gather": lambda x: _lax.all_gather(x, _AXIS, tiled=True),
    "reduce-scatter": lambda x: _lax.psum_scatter(x, _AXIS, tiled=True),
    "all-to-all": lambda x: _lax.all_to_all(x, _AXIS, 0, 0, tiled=True),
    "permute": lambda x: _lax.ppermute(x, _AXIS, [(each, (each + 1) % len(x)) for each in range(len(x))]),
}


class CollectiveBenchmark:
    """One operation at one size. As in nccl-tests, the size is that of a device's larger buffer."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._devices = name, jax.device_count()
        self._columns = max(1, size // (4 * self._devices))
        self.bytes = 4 * self._devices * self._columns
        mesh = mesh_of(np.array(jax.devices()), (_AXIS,))

        def on_each(function: Callable[..., Array], out: Any) -> Any:
            return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec(_AXIS), out_specs=out, check_vma=False))

        self._x = on_each(self._fill, spec(_AXIS))()
        self._run, self._count = on_each(_OPERATIONS[name], spec(_AXIS)), on_each(self._wrong, spec())

    def measure(self, iterations: int) -> tuple[float, int]:
        """Return one call's seconds, and the wrong values. Counting those first also brings the ranks together."""
        wrong, began = int(self._count(self._run(self._x))), time.perf_counter()
        for _ in range(iterations):
            y = self._run(self._x)
        y.block_until_ready()
        return (time.perf_counter() - began) / iterations, wrong

    def _value(self, device: Any, row: Any) -> Any:
        """The values in one row of a device's input: small whole numbers, whose sums are exact."""
        return (3 * device + row) % 61 + jnp.arange(self._columns) % 7

    def _fill(self) -> Array:
        rows = jnp.arange(1 if self._name == "all-gather" else self._devices)[:, None]
        return jnp.float32(self._value(_lax.axis_index(_AXIS), rows))  # type: ignore[no-any-return]

    def _wrong(self, y: Array) -> Array:
        """Count the values, on all devices, that differ from what the operation should give."""
        device, all_devices = _lax.axis_index(_AXIS), jnp.arange(self._devices)[:, None]
        expected = {
            "all-reduce": lambda: self._value(all_devices[:, None], all_devices).sum(axis=0),
            "all-gather": lambda: self._value(all_devices, 0),
            "reduce-scatter": lambda: self._value(all_devices, device).sum(axis=0),
            "all-to-all": lambda: self._value(all_devices, device),
            "permute": lambda: self._value((device - 1) % self._devices, all_devices),
        }[self._name]()
        return _lax.psum(jnp.sum(y != expected), _AXIS)  # type: ignore[no-any-return]


def main(sweep: Sweep) -> None:
    """Print one row for each size in each cycle, after an unprinted cycle that warms up."""
    join_ranks(devices=2)
    if (devices := jax.device_count()) < 2:
        sys.exit("error: a collective needs at least 2 devices, and there is 1. Use more GPUs or nodes.")
    # Small sizes may round to the same number of bytes.
    cases = list({(case := CollectiveBenchmark(sweep.op, size)).bytes: case for size in sweep.sizes}.values())
    columns = "bytes, count, type, op, root, us, algorithm and bus GB/s, wrong, in place"
    _print_line(f"# {sweep.op} on {devices} devices: {columns}")
    for case in cases:
        case.measure(2)
    for _ in range(sweep.cycles):
        for case in cases:
            seconds, wrong = case.measure(sweep.iterations)
            rate = case.bytes / seconds / 1e9
            figures = f"{seconds * 1e6:12.2f} {rate:9.4f} {rate * sweep.bus_factor(devices):9.4f} {wrong:6}"
            _print_line(f"{case.bytes:12} {case.bytes // 4:12} float none -1 {figures} N/A N/A N/A N/A")


def _print_line(line: str) -> None:
    if jax.process_index() == 0:
        sys.stdout.write(f"{line}\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main(parse_sweep(json.loads(sys.argv[1] if sys.argv[1:] else "{}")))
