"""Checks that this machine, or a spec's nodes, are ready."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from paceline.agent.gpus import read_gpus
from paceline.clusters.local import LocalCluster
from paceline.clusters.registry import cluster_of
from paceline.clusters.timetable import Timetable, timetable_of
from paceline.containers import pick_runtime
from paceline.launch.nodes import lease_nodes, start_nodes
from paceline.launch.plan import agent_image
from paceline.launch.preflight.checks import Check, CheckStatus, preflight
from paceline.launch.preflight.problems import gpu_tally
from paceline.launch.sending.project import send_project
from paceline.launch.sending.stacks import deliver_stacks
from paceline.records.base import ARMS, Record
from paceline.records.errors import PacelineError
from paceline.records.evidence import Gpu, Node
from paceline.records.progress import QUIET, Progress
from paceline.spec.model import Spec
from paceline.stacks.interpreters import failure_reason
from paceline.stacks.prepare import prepare_arms

_JAX_PROBE = """
import json, jax, jax.numpy as jnp, optax
assert float(jnp.ones((8, 8)).dot(jnp.ones(8)).sum()) == 64
print(json.dumps([jax.__version__, jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind]))
"""
_GIB = 2**30
# A check of the nodes waits this long for them.
_QUEUE_SECONDS = 100


class Checkup(Record, frozen=True):
    ok: bool
    checks: tuple[Check, ...]


def check_machine() -> Checkup:
    """Check that this machine can run an agent and JAX, write a run folder, and start containers."""
    checks = tuple(Check(name=name, status=status, detail=detail) for name, status, detail in _checks())
    return Checkup(ok=all(check.status != "failed" for check in checks), checks=checks)


def check_nodes(spec: Spec, progress: Progress) -> Checkup:
    """Lease a validated spec's nodes, check them as a gate would, and give them back."""
    stacks = prepare_arms(spec, ARMS, progress.say)
    cluster = cluster_of(spec)
    timetable = Timetable(60 * timetable_of(spec).minutes + _QUEUE_SECONDS, _QUEUE_SECONDS)
    with (
        # Run folders are made here too, so nodes that share files must see it.
        tempfile.TemporaryDirectory(prefix=".paceline-", dir=Path.cwd()) as work,
        lease_nodes(spec, progress, timetable) as lease,
        start_nodes(
            cluster, lease, Path(work), spec=spec, image=agent_image(spec, stacks["baseline"]), say=progress.say
        ) as nodes,
    ):
        send_project(nodes, spec, stacks)
        checks = preflight(nodes, spec, stacks, work=Path(work), say=QUIET.say)
        if all(check.status != "failed" for check in checks):
            deliver_stacks(nodes, spec, stacks, progress.say)
    return Checkup(ok=all(check.status != "failed" for check in checks), checks=checks)


def _checks() -> Iterator[tuple[str, CheckStatus, str]]:
    if sys.platform != "linux":
        yield "system", "failed", "Launching needs Linux. The commands that only read files work here."
        return
    cluster = LocalCluster()
    try:
        with (
            tempfile.TemporaryDirectory() as work,
            cluster.lease() as lease,
            start_nodes(cluster, lease, Path(work)) as nodes,
        ):
            node = nodes.machines[0]
    except (PacelineError, OSError) as error:
        yield "agent", "failed", str(error)
        return
    reading = read_gpus()
    node = node.model_copy(update={"gpus": tuple(Gpu.model_validate(gpu.as_record()) for gpu in reading.gpus)})
    has = f"{node.host}: {node.cores} cores, {node.available_bytes / _GIB:.1f} GiB free"
    if reading.error:
        yield "node", "failed", f"{has}. {reading.error}. Mend its GPU driver."
    elif reading.hidden_by and not node.gpus:
        yield "node", "warning", f"{has}. {reading.hidden_by} hides all of its GPUs."
    else:
        yield "node", "ok", f"{has}, {gpu_tally(node.gpus)}"
    yield "jax", *_jax(node)
    yield "run folder", *_disk()
    try:
        yield "containers", "ok", pick_runtime("auto")
    except PacelineError as error:
        yield "containers", "warning", f"Needed only for stacks with an image. {error}"


def _jax(node: Node) -> tuple[CheckStatus, str]:
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _JAX_PROBE], capture_output=True, text=True, errors="replace", timeout=120
        )
    except subprocess.TimeoutExpired:
        return "failed", "JAX did not finish a small product within 120 s. Check the GPU and its driver."
    if probe.returncode:
        return "failed", f"JAX does not run in {sys.executable}: {failure_reason(probe)}"
    version, platform, count, kind = json.loads(probe.stdout.splitlines()[-1])
    if node.gpus and platform == "cpu":
        return "warning", f"{version} runs on the CPU. To use the GPU, install JAX's {node.gpus[0].vendor} plugin."
    return "ok", f"{version} on {count} x {kind}"


def _disk() -> tuple[CheckStatus, str]:
    try:
        # A quota shows only in a real write.
        with tempfile.TemporaryFile(dir=".", buffering=0) as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return "warning", f"Cannot write in {Path.cwd()}: {error.strerror}. Work elsewhere, or pass --out."
    free = shutil.disk_usage(".").free / _GIB
    return "ok" if free >= 1 else "warning", f"{Path.cwd()} is writable, with {free:.1f} GiB free"
