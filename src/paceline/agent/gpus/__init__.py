"""The GPUs that a process started from this one would get, found without loading a GPU runtime."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from .amd import amd_gpus
from .devices import VISIBILITY, FoundGpu, visible
from .nvidia import DriverError, nvidia_gpus


class GpuReading(NamedTuple):
    gpus: list[FoundGpu]
    # Why the driver could not be asked.
    error: str | None = None
    # The variables that hide some of the machine's GPUs, as NAME=VALUE.
    hidden_by: str = ""


def read_gpus(env: Mapping[str, str] = os.environ) -> GpuReading:
    """Ask the drivers once, and keep the GPUs that the *_VISIBLE_DEVICES variables leave."""
    try:
        present, error = nvidia_gpus(env.get("CUDA_VISIBLE_DEVICES", "")), None
    except DriverError as failure:
        present, error = [], str(failure)
    # A system image for nodes of both vendors has an nvidia-smi that fails on AMD's.
    if not (present := present or amd_gpus()):
        return GpuReading([], error)
    vendor = present[0].vendor
    gpus = [present[at] for at in visible(vendor, [gpu.uuid for gpu in present], env)]
    variables = [f"{name}={env[name]}" for name in VISIBILITY[vendor] if name in env]
    return GpuReading(gpus, hidden_by=" and ".join(variables) if len(gpus) < len(present) else "")
