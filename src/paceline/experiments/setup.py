"""From prepared stacks to a launcher on checked nodes."""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.clusters.local import allocate_local
from paceline.clusters.slurm.queue import Held, held_nodes, surrounding_job
from paceline.clusters.slurm.request import borrow_nodes
from paceline.clusters.slurm.step import start_agents
from paceline.clusters.timetable import Timetable
from paceline.experiments.checks import ARMS_OF, Kind, arm_workload, check_all, check_cluster, needs_job, timetable_of
from paceline.experiments.experiment import Part, begin, stacks_of
from paceline.experiments.progress import Progress
from paceline.frameworks.base import Framework
from paceline.frameworks.registry import framework as framework_named
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import NodeLost, Nodes, carry
from paceline.launch.plan import ArmPlan
from paceline.launch.preflight import Preflight, preflight
from paceline.records.base import Arm
from paceline.records.evidence import Gpu
from paceline.records.stack import PreparedStack
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import Loaded
from paceline.spec.model import Spec
from paceline.stacks.settings import settle
from paceline.stacks.swap import watched_libraries
from paceline.stacks.tuning import load_profile

# A check of the nodes waits this long for them.
_VISIT_QUEUE_SECONDS = 100


class BadNodes(NodeLost):
    """They failed their checks before anything was launched."""


def plan_arms(
    spec: Spec, framework: Framework, stacks: Mapping[Arm, PreparedStack], gpus: Sequence[Gpu]
) -> dict[Arm, ArmPlan]:
    plans = {}
    for arm, stack in stacks.items():
        workload = arm_workload(spec, arm, gpus)
        settled = settle(spec.stack(arm), workload, stack, gpus, folder=spec.folder)
        profile = load_profile(spec.stack(arm).tuning, folder=spec.folder)
        tuned = (
            {name: value for name, value in profile.options.items() if name not in spec.stack(arm).options}
            if profile
            else {}
        )
        settled = settled.model_copy(update={"options": tuned})
        plans[arm] = ArmPlan(arm, spec, framework, workload, settled, watched_libraries(stacks))
    return plans


def nodes_at_hand(cluster: ClusterSpec) -> Held | None:
    """Those of the allocation that this process is in. None stands for this machine."""
    job = surrounding_job()
    return held_nodes(job, cluster) if job and cluster.kind == "slurm" else None


@contextmanager
def open_launcher(part: Part, held: Held | None, *, deadline: float, progress: Progress) -> Iterator[Launcher]:
    """On leaving, however that happens, no process is left."""
    spec, stacks, folder = part
    with folder.work() as work, _agents(spec.cluster, held, work) as nodes:
        checked = preflight(nodes, spec, stacks, work=work, say=progress.say)
        if checked.bad_hosts:
            raise BadNodes(" ".join(checked.problems), checked.bad_hosts)
        plans = plan_arms(spec, framework_named(spec.workload.framework), stacks, nodes.machines[0].gpus)
        settled = {arm: plan.stack for arm, plan in plans.items()}
        folder.save_manifest(folder.manifest().model_copy(update={"stacks": settled, "nodes": nodes.machines}))
        launcher = Launcher(nodes, plans, folder, work=work, gate=spec.gate, deadline=deadline, status=progress.status)
        yield launcher


@contextmanager
def holding_nodes(spec: Spec, progress: Progress, timetable: Timetable | None = None) -> Iterator[None]:
    """Be inside an allocation, as under salloc. The controller stays on this machine, and dies with its session."""
    if not needs_job(spec):
        yield
        return
    progress.status("Waiting for nodes")
    name = f"paceline-{secrets.token_hex(4)}"
    with borrow_nodes(spec.cluster, timetable or timetable_of(spec), name=name) as job:
        os.environ["SLURM_JOB_ID"] = job
        try:
            yield
        finally:
            del os.environ["SLURM_JOB_ID"]


@contextmanager
def open_experiment(loaded: Loaded, kind: Kind, *, out: Path | None, progress: Progress) -> Iterator[Launcher]:
    """A launcher for a caller with a loop of its own."""
    spec = loaded.spec
    with begin(loaded, kind, out=out, say=progress.say) as experiment, holding_nodes(spec, progress):
        held, deadline = nodes_at_hand(spec.cluster), time.monotonic() + spec.gate.budget
        with open_launcher(experiment.parts[0], held, deadline=deadline, progress=progress) as launcher:
            yield launcher


def check_nodes(loaded: Loaded, *, progress: Progress) -> Preflight:
    """Get the nodes, check them as a gate would, and give them back. A suite's first workload stands for all."""
    spec = loaded.spec
    check_all(loaded, "gate")
    check_cluster(spec)
    stacks = stacks_of(spec, ARMS_OF["gate"], progress.say)
    visit = Timetable(60 * timetable_of(spec).minutes + _VISIT_QUEUE_SECONDS, _VISIT_QUEUE_SECONDS)
    with (
        # Run folders are made here too, so the nodes must share it.
        tempfile.TemporaryDirectory(prefix=".paceline-", dir=Path.cwd()) as work,
        holding_nodes(spec, progress, visit),
        _agents(spec.cluster, nodes_at_hand(spec.cluster), Path(work)) as nodes,
    ):
        return preflight(nodes, spec, stacks, work=Path(work), say=lambda line: None)


@contextmanager
def _agents(cluster: ClusterSpec, held: Held | None, work: Path) -> Iterator[Nodes]:
    agent, python = carry(work), cluster.python or sys.executable
    with start_agents(held, agent, python=python) if held else allocate_local(cluster.nodes, agent) as allocation:
        try:
            nodes = Nodes(allocation, cluster.nodes)
        except NodeLost as loss:
            if not held:
                raise
            # Until their agents have spoken, nodes have only numbers.
            hosts = [held.hosts[int(number)] for number in loss.hosts]
            needs = f"Each node needs {python} (cluster.python) and the run folder."
            raise BadNodes(
                f"No agent started on {', '.join(hosts)}:{str(loss).partition(':')[2]} {needs}", hosts
            ) from None
        yield nodes
