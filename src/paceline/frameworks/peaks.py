"""GPUs' peak FLOP/s, which turn throughput into MFU, and their memory."""

import re

from paceline.frameworks.flops import figure_table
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
    """Dense FLOP/s of one device at the workload's precision, if the table has both."""
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    # Hopper's plug-in cards are slower than the modules in the table.
    if words & {"H100", "H200"} and words & {"PCIE", "NVL"}:
        return None
    for name, teraflops in figure_table("peaks").items():
        if name in words and precision(workload) in teraflops:
            return float(teraflops[precision(workload)]) * 1e12
    return None


def memory_table() -> dict[str, int]:
    """The bytes of memory of each known GPU, by a word of its name."""
    return {name: gigabytes << 30 for name, gigabytes in figure_table("memory").items()}


def memory_bytes(device_name: str) -> int | None:
    return next(filter(None, map(memory_table().get, re.findall(r"[A-Z0-9]+", device_name.upper()))), None)
