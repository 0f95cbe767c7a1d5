"""Part of step 3: from leased nodes to a launcher, by way of the agents, the checks and the arms' plans."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from paceline.clusters.base import Lease
from paceline.clusters.registry import cluster_of
from paceline.experiments.prepare import PreparedWorkload
from paceline.experiments.proofs import check_same_stacks
from paceline.launch.commands import save_agent_commands
from paceline.launch.fleet.preflight import check_node_speeds
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import BadNodes, Nodes, start_nodes
from paceline.launch.plan import ArmPlan, agent_image, plan_arms
from paceline.launch.preflight.checks import preflight
from paceline.launch.sending.project import send_project, with_import_roots
from paceline.launch.sending.stacks import deliver_stacks
from paceline.records.base import Arm, Say
from paceline.records.progress import Progress
from paceline.stacks.sources.freeze import add_installed


@contextmanager
def open_launcher(
    workload: PreparedWorkload, lease: Lease, *, deadline: float, progress: Progress
) -> Iterator[Launcher]:
    """Start the agents, check the nodes, and plan the arms for their GPUs. On leaving, no process is left."""
    began, gate = time.monotonic(), workload.spec.gate
    with open_nodes(workload, lease, progress.say) as (nodes, work):
        check_nodes(workload, nodes, work, progress.say)
        plans = plan_on_nodes(workload, nodes, lease, progress.say)
        deadline += sending_seconds(workload, nodes, since=began)
        launcher = Launcher(
            nodes, plans, workload.folder, work=work, gate=gate, deadline=deadline, status=progress.status
        )
        check_node_speeds(launcher, progress.say)
        yield launcher


@contextmanager
def open_nodes(workload: PreparedWorkload, lease: Lease, say: Say) -> Iterator[tuple[Nodes, Path]]:
    """Start an agent on as many of the leased nodes as the workload asks for. Yields them and their work folder."""
    spec, stacks, folder = workload
    cluster, image = cluster_of(spec), agent_image(spec, stacks["baseline"])
    lease = replace(lease, hosts=lease.hosts[: spec.cluster.nodes])
    with folder.work() as work, start_nodes(cluster, lease, work, spec=spec, image=image, say=say) as nodes:
        save_agent_commands(folder, cluster.agent_commands(lease, nodes.agent))
        yield nodes, work


def sending_seconds(workload: PreparedWorkload, nodes: Nodes, *, since: float) -> float:
    """Return the time since then if, like building, it is no part of the budget: nobody is waiting for the nodes."""
    return time.monotonic() - since if nodes.sender and not cluster_of(workload.spec).scheduler else 0


def check_nodes(workload: PreparedWorkload, nodes: Nodes, work: Path, say: Say, *, again: bool = False) -> None:
    """Send the nodes the project and check them, unless that would be `again` for stacks like these."""
    send_project(nodes, workload.spec, workload.stacks)
    checks = () if again else preflight(nodes, workload.spec, workload.stacks, work=work, say=say)
    if failed := [check for check in checks if check.status == "failed"]:
        reasons = " ".join(f"Node {check.name} is not ready: {check.detail}." for check in failed)
        raise BadNodes(reasons, [check.name for check in failed])


def plan_on_nodes(workload: PreparedWorkload, nodes: Nodes, lease: Lease, say: Say) -> dict[Arm, ArmPlan]:
    """Get the stacks onto checked nodes, plan the arms for their GPUs, and store what will run."""
    spec, folder = workload.spec, workload.folder
    stacks = deliver_stacks(nodes, spec, workload.stacks, say)
    for arm, stack in stacks.items():
        if stack.on_nodes and stack.source:
            stack = add_installed(stack, folder.frozen, arm)
        stacks[arm] = stack.model_copy(update={"notes": (*stack.notes, *lease.notes)})
    plans = with_import_roots(plan_arms(spec, stacks, nodes.machines[0].gpus))
    planned = {arm: plan.stack for arm, plan in plans.items()}
    check_same_stacks(folder, planned)
    folder.save_manifest(folder.manifest().model_copy(update={"stacks": planned, "nodes": nodes.machines}))
    return plans
