"""What only the workload's own process can tell. JAX is used if the workload uses it, and never imported."""

import os
import platform
import re
import resource
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .process_info import mapped_libraries, relevant_env
from .protocol import ProcessInfo

_PACKAGES = re.compile(
    r"jax|optax|flax|orbax|numpy|maxtext|.*levanter|equinox|t5x|paxml|torch-|transformer_engine|"
    r"nvidia_(nccl|cudnn|cublas|cuda_runtime)|rocm|primus|megatron",
    re.I,
)
_DEFAULT_MEMORY_FRACTION = 0.75


def running_jax() -> Any:
    """Return the JAX module if it has devices already. Asking it for them would otherwise claim a GPU."""
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", lambda: True)
    return sys.modules.get("jax") if started() else None


def describe_process(env_names: Sequence[str], libraries: Sequence[str]) -> ProcessInfo:
    """Report this process's settings, libraries, versions and devices."""
    info = ProcessInfo(
        witness="hook",
        executable=sys.executable,
        env=relevant_env(os.environ, env_names),
        libraries=mapped_libraries(os.getpid(), libraries),
        versions=_versions(),
    )
    if jax := running_jax():
        info["devices"] = [device.device_kind for device in jax.local_devices()]
        info["platform"] = jax.default_backend()
        info["global_devices"] = jax.device_count()
    return info


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for entry in sys.path:
        for folder in Path(entry).glob("*-*.dist-info"):
            if _PACKAGES.match(folder.name):
                name, version = folder.stem.split("-", 1)
                versions.setdefault(name.lower().replace("_", "-"), version)
    # What was imported outranks what is installed.
    for name in ("jax", "jaxlib"):
        if imported := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(imported)
    return versions


def drain() -> None:
    """Wait until the devices have done all the work that was dispatched."""
    if jax := running_jax():
        jax.block_until_ready(jax.live_arrays())


def drain_seconds() -> float:
    """Drain the devices, and return how long that took, less what looking for their work takes."""
    with suppress(Exception):  # Another thread has donated an array meanwhile.
        start = time.monotonic()
        drain()
        drained = time.monotonic()
        drain()
        return max(0, (drained - start) - (time.monotonic() - drained))
    return 0


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def peak_device_share() -> float:
    """Return the largest share of a GPU's memory that this process holds or has held."""
    jax = running_jax()
    if not jax or jax.default_backend() == "cpu":
        return 0.0
    return max((device_share(device.memory_stats()) for device in jax.local_devices()), default=0.0)


def device_share(stats: dict[str, int] | None) -> float:
    """Work out the share of one GPU that JAX holds, from its allocator's statistics. Unknown counts as all."""
    if not stats or not stats.get("bytes_limit"):
        return 1.0
    # JAX reports its allocator's limit, which is this fraction of the device.
    given = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    fraction = float(given or _DEFAULT_MEMORY_FRACTION)
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0"):
        return fraction
    held = max(stats.get(name, 0) for name in ("peak_pool_bytes", "pool_bytes", "peak_bytes_in_use"))
    return fraction * held / stats["bytes_limit"]
