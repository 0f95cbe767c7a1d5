"""Reads from a function's compiled program whether it trains."""

import re
from contextlib import suppress
from typing import NamedTuple

from ..in_process import running_jax

_OPERATION = re.compile(r'op_name="([^"]*)"')
_LOOP = re.compile(r' while\(.*op_name="([^"]*)".*"known_trip_count":\{"n":"(\d+)"')
# JAX names the operations of a backward pass so.
_BACKWARD = "transpose("


class CompiledStep(NamedTuple):
    # How many a call takes: none, one, or one in each round of a loop.
    gradients: int = 0
    flops: float | None = None


def read_program(name: str) -> CompiledStep:
    """Describe the live program of this name that trains most. Runtimes differ in what they can tell."""
    found = [CompiledStep()]
    with suppress(Exception):
        for program in running_jax().local_devices()[0].client.live_executables():
            module = program.hlo_modules()[0]
            if _letters(module.name.partition("_")[2]) == _letters(name):
                found.append(CompiledStep(_gradients(module.to_string())))
                with suppress(Exception):
                    costs = program.cost_analysis()
                    flops = (costs[0] if isinstance(costs, list) else costs)["flops"]
                    found[-1] = found[-1]._replace(flops=float(flops))
    return max(found, key=lambda step: (step.gradients, step.flops or 0))


def _gradients(text: str) -> int:
    backward = {name for name in _OPERATION.findall(text) if _BACKWARD in name}
    # A loop over layers is itself a part of the forward or backward pass.
    loops = [(name, int(rounds)) for name, rounds in _LOOP.findall(text) if "jvp(" not in name]
    for name, rounds in sorted(loops, key=lambda loop: len(loop[0])):
        if any(each.startswith(f"{name}/") for each in backward):
            return rounds
    return int(bool(backward))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)
