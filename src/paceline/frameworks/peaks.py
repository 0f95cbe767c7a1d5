"""GPUs' peak FLOP/s, which turn throughput into MFU, and their memory."""

import re

from paceline.frameworks.flops import figure_table
from paceline.records.errors import InputError
from paceline.records.evidence import Gpu
from paceline.spec.workload import Workload


def precision(workload: Workload) -> str:
    """The precision of a workload's matrix products: bf16 unless a framework's usual option says otherwise."""
    options = workload.options
    quantization = str(options.get("quantization") or "")
    named = f"{quantization} {options.get('primus_config')}".lower()
    if "fp8" in named or any(options.get(key) for key in ("fp8", "fp8_format", "trainer.quantization.fp8")):
        return "fp8"
    dtype = str(options.get("dtype") or options.get("trainer.mp") or "bfloat16")
    return quantization or ("bf16" if re.search(r"f(loat|p)?16", dtype) else dtype)


def peak_flops(workload: Workload, device_name: str) -> float | None:
    """Dense FLOP/s of one device at the workload's precision, if the table has both. A part of a GPU has none."""
    if not (model := _model(device_name)) or not _is_whole(device_name):
        return None
    teraflops = figure_table("gpus")[model]["peaks"].get(precision(workload))
    return teraflops * 1e12 if teraflops else None


def memory_table() -> dict[str, int]:
    """The bytes of memory of each known GPU."""
    return {name: figures["memory"] << 30 for name, figures in figure_table("gpus").items()}


def memory_of(gpu: Gpu) -> int | None:
    """The bytes of a GPU's memory: the driver's total or, if it gave none, the table's for a whole GPU."""
    if gpu.memory_bytes or not _is_whole(gpu.name):
        return gpu.memory_bytes
    return memory_table().get(_model(gpu.name) or "")


def gpu_named(name: str) -> Gpu:
    """Describe a GPU of the table from its name, such as `h100` or `AMD Instinct MI355 OAM`. Raises InputError."""
    if not (model := _model(name)):
        raise InputError(f"The GPU '{name}' is not in the table, which has {', '.join(figure_table('gpus'))}.")
    arch, size = figure_table("gpus")[model]["arch"], memory_table()[model]
    if arch.startswith("gfx"):
        return Gpu(vendor="rocm", name=f"AMD Instinct {model}", arch=arch, memory_bytes=size)
    if profile := re.search(r"\d+g\.(\d+)gb", name.lower()):
        model, size = f"{model} MIG {profile[0]}", int(profile[1]) << 30
    return Gpu(vendor="cuda", name=f"NVIDIA {model}", arch=arch, memory_bytes=size)


def _model(device_name: str) -> str | None:
    """Find the table's entry for a device."""
    words = _words(device_name)
    return max((model for model in figure_table("gpus") if _words(model) <= words), key=len, default=None)


def _is_whole(device_name: str) -> bool:
    return _words(device_name).isdisjoint({"MIG", "PARTITION"})


def _words(name: str) -> set[str]:
    # AMD's boards leave out the X.
    return set(re.findall(r"[A-Z0-9]+", re.sub(r"\b(MI3(25|50|55))\b", r"\1X", name.upper())))
