"""Is this machine ready?"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from paceline.clusters.local import allocate_local
from paceline.containers import pick_runtime
from paceline.experiments.progress import Progress
from paceline.experiments.setup import check_nodes
from paceline.launch.nodes import Nodes, carry
from paceline.records.base import Record
from paceline.records.errors import PacelineError
from paceline.records.evidence import Node
from paceline.spec.load import Loaded
from paceline.stacks.interpreters import last_words

Status = Literal["ok", "warning", "failed"]

_JAX_PROBE = """
import json, jax, jax.numpy as jnp, optax
assert float(jnp.ones((8, 8)).dot(jnp.ones(8)).sum()) == 64
print(json.dumps([jax.__version__, jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind]))
"""
_GIB = 2**30


class Check(Record, frozen=True):
    name: str
    status: Status
    detail: str


class Checkup(Record, frozen=True):
    ok: bool
    checks: tuple[Check, ...]


def doctor() -> Checkup:
    checks = tuple(Check(name=name, status=status, detail=detail) for name, status, detail in _checks())
    return Checkup(ok=all(check.status != "failed" for check in checks), checks=checks)


def doctor_of_nodes(loaded: Loaded, progress: Progress) -> Checkup:
    found = check_nodes(loaded, progress=progress)
    checks = tuple(Check(name=each.host, status=each.status, detail=each.detail) for each in found.checks)
    return Checkup(ok=not found.bad_hosts, checks=checks)


def _checks() -> Iterator[tuple[str, Status, str]]:
    if sys.platform != "linux":
        yield "system", "failed", "Launching needs Linux. The commands that only read files work here."
        return
    try:
        with tempfile.TemporaryDirectory() as work, allocate_local(1, carry(Path(work))) as allocation:
            node = Nodes(allocation, 1).machines[0]
    except (PacelineError, OSError) as error:
        yield "agent", "failed", str(error)
        return
    gpus = f"{len(node.gpus)} x {node.gpus[0].name}" if node.gpus else "no GPU"
    yield "node", "ok", f"{node.host}: {node.cores} cores, {node.available_bytes / _GIB:.1f} GiB free, {gpus}"
    yield "jax", *_jax(node)
    yield "run folder", *_disk()
    try:
        yield "containers", "ok", pick_runtime("auto")
    except PacelineError as error:
        yield "containers", "warning", f"Needed only for stacks with an image. {error}"


def _jax(node: Node) -> tuple[Status, str]:
    try:
        probe = subprocess.run([sys.executable, "-c", _JAX_PROBE], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return "failed", "JAX did not finish a small product within 120 s. Check the GPU and its driver."
    if probe.returncode:
        return "failed", f"JAX does not run in {sys.executable}: {last_words(probe)}"
    version, platform, count, kind = json.loads(probe.stdout.splitlines()[-1])
    if node.gpus and platform == "cpu":
        return "warning", f"{version} runs on the CPU. To use the GPU, install JAX's {node.gpus[0].vendor} plugin."
    return "ok", f"{version} on {count} x {kind}"


def _disk() -> tuple[Status, str]:
    try:
        # A quota shows only in a real write.
        with tempfile.TemporaryFile(dir=".", buffering=0) as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return "warning", f"Cannot write in {Path.cwd()}: {error.strerror}. Work elsewhere, or pass --out."
    free = shutil.disk_usage(".").free / _GIB
    return "ok" if free >= 1 else "warning", f"{Path.cwd()} is writable, with {free:.1f} GiB free"
