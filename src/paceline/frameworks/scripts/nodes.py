"""Paceline: measure this process's devices and links, as `python -c THIS DISTRIBUTED_PY TASKS`.

TASKS has an entry for each turn, which all ranks begin together: null to wait, "devices", or the rank at the other end
of a link.
"""

import json
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# The controller ends a hang long before this.
WAIT_MILLISECONDS = 86_400_000
# After an error the other ranks get this long to report theirs, which tells a bad node from a bad stack.
ERROR_SECONDS = 3


class ProbeSizes(NamedTuple):
    dtype: str
    matrix: int
    memory_bytes: int
    link_bytes: int
    # How many calls are dispatched before one is waited for, and how long a sample of a device lasts.
    calls: int
    seconds: float


ON_CPU = ProbeSizes("float32", 512, 128 << 20, 2 << 20, calls=1, seconds=0.1)
# A pass over less memory would take hardly longer than eight threads need to dispatch theirs.
ON_GPU = ProbeSizes("bfloat16", 8192, 4 << 30, 256 << 20, calls=8, seconds=0.5)


def report(**facts: Any) -> None:
    sys.stdout.write(f"paceline probe: {json.dumps(facts)}\n")
    sys.stdout.flush()


def calls_per_second(call: Callable[[], Any], sizes: ProbeSizes) -> float:
    calls, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < sizes.seconds:
        for _ in range(sizes.calls):
            result = call()
        result.block_until_ready()
        calls += sizes.calls
    return calls / seconds


def compile_alone(jitted: Any, *arguments: Any) -> Any:
    """Compile without the other ranks, with which XLA would share the autotuning though they compile other programs."""
    return jitted.lower(*arguments).compile({"xla_gpu_shard_autotuning": False} if RANKS > 1 else None)


class DeviceProbe:
    """A product of two random matrices, and a pass that reads and writes a large array, on one device."""

    def __init__(self, device: Any, sizes: ProbeSizes) -> None:
        import jax
        import numpy as np

        self._sizes = sizes
        # Zeros would draw less power, and so hide a GPU that throttles.
        values = np.random.default_rng(0).standard_normal((sizes.matrix, sizes.matrix), np.float32)
        self._matrix = jax.device_put(values, device).astype(sizes.dtype)
        self._array = jax.device_put(np.zeros(sizes.memory_bytes // 4, np.float32), device)
        self._multiply = compile_alone(jax.jit(lambda a, b: a @ b), self._matrix, self._matrix)
        self._increment = compile_alone(jax.jit(lambda x: x + 1, donate_argnums=0), self._array)
        for call in (self._product, self._pass) * 2:
            call().block_until_ready()

    def _product(self) -> Any:
        return self._multiply(self._matrix, self._matrix)

    def _pass(self) -> Any:
        self._array = self._increment(self._array)
        return self._array

    def sample(self) -> dict[str, float]:
        return {
            "matmul": 2 * self._sizes.matrix**3 * calls_per_second(self._product, self._sizes),
            "memory": 2 * self._sizes.memory_bytes * calls_per_second(self._pass, self._sizes),
        }


class LinkProbe:
    """All-reduces between each device of this process and the same device of another, all at once."""

    def __init__(self, partner: int, sizes: ProbeSizes) -> None:
        import jax
        import numpy as np
        from jax.sharding import Mesh, NamedSharding

        spec: Any = jax.sharding.PartitionSpec
        ranks = sorted((RANK, partner))
        ends = [[device for device in jax.devices() if device.process_index == rank] for rank in ranks]
        width, length = min(map(len, ends)), sizes.link_bytes // 4
        mesh = Mesh(np.array([end[:width] for end in ends]), ("end", "device"))
        self._bytes = width * sizes.link_bytes
        self._array = jax.make_array_from_callback(
            (2, width * length), NamedSharding(mesh, spec("end", "device")), lambda _: np.ones((1, length), np.float32)
        )
        reduce = jax.jit(lambda x: x.sum(axis=0), out_shardings=NamedSharding(mesh, spec("device")))
        self._reduce = compile_alone(reduce, self._array)
        self._seconds_of(1)  # Connects.
        # Both ends must make the same number of calls, so the first chooses it.
        key, calls = f"paceline/calls/{ranks[0]}-{ranks[1]}", max(1, round(sizes.seconds / self._seconds_of(2)))
        if ranks[0] == RANK:
            coordinator().key_value_set(key, str(calls))
        self._calls = int(coordinator().blocking_key_value_get(key, WAIT_MILLISECONDS))

    def _seconds_of(self, calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            self._reduce(self._array).block_until_ready()
        return time.perf_counter() - began

    def sample(self) -> float:
        """Return the bytes a second that went each way, which between two ends is also the bus bandwidth."""
        self._seconds_of(1)  # Brings the ends together.
        return self._calls * self._bytes / self._seconds_of(self._calls)


def coordinator() -> Any:
    """Return JAX's client of the coordinator. Its barriers neither use the measured links nor keep a device busy."""
    return sys.modules["jax._src.distributed"].global_state.client


def kind_of(device: Any) -> str:
    if device.platform != "cpu":
        return str(device.device_kind)
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    return model[1] if model else f"{platform.machine()} CPU"


def software() -> list[str]:
    """List the installed packages that these speeds depend on."""
    named = ((each.metadata["Name"] or "", each.version) for each in distributions())
    wanted = re.compile(r"(jax|jaxlib|nvidia|rocm)($|[-_])", re.I)
    return sorted({f"{name}=={version}" for name, version in named if wanted.match(name)})


def measure(tasks: list[Any]) -> None:
    import jax

    # Ranks compile different programs, and must not wait for each other over a shared cache.
    jax.config.update("jax_enable_compilation_cache", False)  # type: ignore[no-untyped-call, unused-ignore]
    devices = jax.local_devices()
    on_cpu = devices[0].platform == "cpu"
    sizes = ON_CPU if on_cpu else ON_GPU
    first = int(os.environ.get("LOCAL_RANK", 0)) * len(devices)
    numbers = [first + index if on_cpu else device.local_hardware_id for index, device in enumerate(devices)]
    # Before the report, so that autotuning counts as starting and not as a hang.
    probes = [DeviceProbe(device, sizes) for device in devices] if "devices" in tasks else []
    report(platform=devices[0].platform, kind=kind_of(devices[0]), software=software())
    link_to = cache(lambda partner: LinkProbe(partner, sizes))
    # GPUs work all at once, as in training. A CPU's devices share its cores.
    with ThreadPoolExecutor(1 if on_cpu else len(devices)) as threads:
        for turn, task in enumerate([*tasks, None]):
            report(turn=turn)
            if RANKS > 1:
                coordinator().wait_at_barrier(f"paceline-turn-{turn}", WAIT_MILLISECONDS)
            if task == "devices":
                for number, speeds in zip(numbers, threads.map(DeviceProbe.sample, probes), strict=True):
                    report(device=number, speeds=speeds)
            elif task is not None:
                report(partner=task, speed=link_to(task).sample())


def main() -> None:
    distributed, tasks = sys.argv[1:]
    try:
        import jax  # noqa: F401 - a node that hangs here is then behind the others.

        report(turn=-1)
        if RANKS > 1:
            names: dict[str, Any] = {}
            exec(distributed, names)
            names["join"]()
        measure(json.loads(tasks))
    except Exception as error:  # noqa: BLE001 - it is reported, and ends the process.
        traceback.print_exc()
        report(error=f"{type(error).__name__}: {error}".splitlines()[0][:500])
        time.sleep(ERROR_SECONDS)
        # At a normal exit JAX waits for the others, who wait for this rank.
        os._exit(1)


if __name__ == "__main__":
    main()
