"""The collective benchmark's options. Imports no JAX."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from paceline.train.errors import ConfigError, suggest

OPERATIONS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute")
_DEFAULTS = {"op": "all-reduce", "min_bytes": "64K", "max_bytes": "16M", "factor": 4, "cycles": 12, "iterations": 5}
_MULTIPLIERS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Sweep(NamedTuple):
    """One collective at several sizes. Each cycle times `iterations` calls at each size."""

    op: str
    sizes: tuple[int, ...]
    cycles: int
    iterations: int

    def bus_factor(self, devices: int) -> float:
        """The share of a buffer that crosses each link, as nccl-tests defines bus bandwidth."""
        if self.op == "permute":
            return 1
        passes = 2 if self.op == "all-reduce" else 1
        return passes * (devices - 1) / devices


def parse_sweep(options: Mapping[str, object]) -> Sweep:
    """Check the options and fill in their defaults. Raises ConfigError."""
    if unknown := options.keys() - _DEFAULTS.keys():
        name = next(iter(unknown))
        raise ConfigError(f"the collective benchmark has no option '{name}'. {suggest(name, _DEFAULTS)}", option=name)
    given = _DEFAULTS | {name: value for name, value in options.items() if value is not None}
    if (op := str(given.pop("op")).lower().replace("_", "-")) not in OPERATIONS:
        raise ConfigError(f"'{op}' is not a known op. {suggest(op, OPERATIONS)}", option="op")
    least, most, factor, cycles, iterations = (_parse_count(name, value) for name, value in given.items())
    if least > most or factor < 2:
        raise ConfigError(f"no sizes lead from {least} to {most} by a factor of {factor}.", option="max_bytes")
    sizes = [least]
    while sizes[-1] * factor <= most:
        sizes.append(sizes[-1] * factor)
    return Sweep(op, tuple(sizes), cycles, iterations)


def _parse_count(name: str, value: object) -> int:
    if not (found := re.fullmatch(r"([1-9]\d{0,11}) ?(?:([KMG])I?)?B?", str(value).upper())):
        raise ConfigError(f"{name} needs a whole number above 0, such as 8 or 64M, not {value!r}.", option=name)
    return int(found[1]) * _MULTIPLIERS.get(found[2], 1)
