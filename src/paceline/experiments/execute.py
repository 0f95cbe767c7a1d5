"""Step 3: leases and checks the nodes, and runs each workload on them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from paceline.clusters.base import Lease
from paceline.clusters.registry import cluster_of
from paceline.clusters.timetable import timetable_of
from paceline.experiments.benchmark import run_benchmark
from paceline.experiments.explain import add_findings
from paceline.experiments.gate_loop import GateLoop
from paceline.experiments.prepare import Experiment, PreparedWorkload
from paceline.experiments.proofs import check_same_stacks
from paceline.experiments.publish import (
    aborted_result,
    lost_result,
    publish_experiment,
    publish_interrupted,
    publish_workload,
)
from paceline.experiments.pytest_loop import PytestLoop
from paceline.experiments.self_comparison import self_comparison
from paceline.launch.commands import save_agent_commands
from paceline.launch.fleet.preflight import check_node_speeds
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import BadNodes, NodeLost, Nodes, lease_nodes, start_nodes
from paceline.launch.plan import ArmPlan, agent_image, plan_arms
from paceline.launch.preflight.checks import preflight
from paceline.launch.sending.project import send_project, with_import_roots
from paceline.launch.sending.stacks import deliver_stacks
from paceline.records.base import Arm, Say
from paceline.records.errors import PacelineError, describe_error
from paceline.records.progress import Progress
from paceline.records.result import GateResult, Result, RunResult
from paceline.records.run import RunKind
from paceline.spec.model import Spec
from paceline.spec.units import format_duration
from paceline.stacks.sources.freeze import add_installed
from paceline.store.folder import RunFolder
from paceline.verdict.failures import faulty_node
from paceline.verdict.slow_nodes import with_slow_nodes
from paceline.verdict.telemetry import with_telemetry

# Is given the hosts that failed. It raises Resubmitted, or returns the reasons why it does not.
ReplaceNodes = Callable[[Sequence[str]], Sequence[str]]


class Resubmitted(PacelineError):
    """Another job goes on with the experiment."""


def execute(
    experiment: Experiment,
    progress: Progress,
    *,
    seconds: float,
    lease: Lease | None = None,
    replace_nodes: ReplaceNodes = lambda hosts: (),
) -> Result:
    """Run the workloads in order within `seconds`, and publish each one's result and then the whole's.

    Each gets an equal share of the time that is left, so one that hangs cannot starve the next.
    """
    budget_ends = time.monotonic() + seconds
    suite, results = bool(experiment.folder.members()), {}
    with (
        _reporting_interruption(experiment.folder),
        nullcontext(lease) if lease else lease_nodes(experiment.spec, progress) as nodes,
    ):
        ends = last_launch_deadline(experiment.spec, nodes, budget_ends)
        for index, workload in enumerate(experiment.workloads):
            share = max(0, ends - time.monotonic()) / (len(experiment.workloads) - index)
            if suite:
                progress.say(f"Workload {workload.folder.path.name}, with {format_duration(share)} of the budget")
            if index > 0:
                workload = _without_setup(workload)
            try:
                result = _run_workload(workload, experiment.kind, nodes, share, progress, replace_nodes)
                if (host := faulty_node(result)) and host in nodes.hosts:
                    progress.say(result.reasons[0])
                    result = result.model_copy(update={"reasons": (*result.reasons, *replace_nodes([host]))})
            except Exception as error:
                if not suite or isinstance(error, Resubmitted):
                    raise
                why = (
                    describe_error(error)
                    if isinstance(error, PacelineError | OSError)
                    else f"internal error: {error!r}"
                )
                result = aborted_result("gate", "it could not run", [why])
            results[workload.folder] = publish_workload(workload.folder, result, notify=not suite)
            if suite and isinstance(result, GateResult):
                progress.say(f"{workload.spec.workload.name}: {result.headline}")
    return publish_experiment(experiment.folder, results)


@contextmanager
def _reporting_interruption(folder: RunFolder) -> Iterator[None]:
    """Leave the files for CI behind if a signal or an error ends the run."""
    try:
        yield
    except Resubmitted:
        raise
    except BaseException:
        publish_interrupted(folder)
        raise


def last_launch_deadline(spec: Spec, lease: Lease, budget_ends: float) -> float:
    """Return when launches must have ended. A scheduler will end the controller too, so it needs time to report."""
    reporting = timetable_of(spec).reporting if cluster_of(spec).scheduler else 0
    return min(budget_ends, lease.deadline) - reporting


@contextmanager
def open_launcher(
    workload: PreparedWorkload, lease: Lease, *, deadline: float, progress: Progress
) -> Iterator[Launcher]:
    """Start the agents, check the nodes, and plan the arms for their GPUs. On leaving, no process is left."""
    spec, stacks, folder = workload
    cluster, image, began = cluster_of(spec), agent_image(spec, stacks["baseline"]), time.monotonic()
    with folder.work() as work, start_nodes(cluster, lease, work, spec=spec, image=image, say=progress.say) as nodes:
        save_agent_commands(folder, cluster.agent_commands(lease, nodes.agent))
        send_project(nodes, spec, stacks)
        checks = preflight(nodes, spec, stacks, work=work, say=progress.say)
        if failed := [check for check in checks if check.status == "failed"]:
            reasons = " ".join(f"Node {check.name} is not ready: {check.detail}." for check in failed)
            raise BadNodes(reasons, [check.name for check in failed])
        plans = _plan_for_nodes(workload, nodes, lease, progress.say)
        if nodes.sender and not cluster.scheduler:
            # Like building, sending is no part of the budget where nobody is waiting for the nodes.
            deadline += time.monotonic() - began
        launcher = Launcher(nodes, plans, folder, work=work, gate=spec.gate, deadline=deadline, status=progress.status)
        check_node_speeds(launcher, progress.say)
        yield launcher


def _plan_for_nodes(workload: PreparedWorkload, nodes: Nodes, lease: Lease, say: Say) -> dict[Arm, ArmPlan]:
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


def _run_workload(
    workload: PreparedWorkload,
    kind: RunKind,
    lease: Lease,
    seconds: float,
    progress: Progress,
    replace_nodes: ReplaceNodes,
) -> GateResult | RunResult:
    is_pytest = workload.spec.workload.framework == "pytest"
    # The launcher's passing state is of steps, and a suite's loop tells of its tests.
    of_launcher = Progress(say=progress.say) if is_pytest else progress
    result = None
    try:
        with open_launcher(workload, lease, deadline=time.monotonic() + seconds, progress=of_launcher) as launcher:
            # Only now are stacks known that exist on the nodes alone.
            stacks = {arm: plan.stack for arm, plan in launcher.plans.items()}
            if (
                kind == "gate"
                and not workload.spec.cluster.shares_files
                and (same := self_comparison(workload.spec, stacks))
            ):
                return same
            if is_pytest:
                loop = PytestLoop(launcher, progress, earlier=workload.folder.load().launches)
                return loop.run() if kind == "run" else loop.gate()
            if kind == "run":
                alone = run_benchmark(launcher, progress.say)
                launches = workload.folder.load().launches
                return with_telemetry(with_slow_nodes(alone, launches), launches)
            result = GateLoop(launcher, progress.say, earlier=workload.folder.load().launches).run()
            launches = workload.folder.load().launches
            return with_telemetry(with_slow_nodes(add_findings(launcher, result, progress.say), launches), launches)
    except BadNodes as bad:
        return aborted_result(kind, f"not ready: {', '.join(bad.hosts)}", [str(bad), *replace_nodes(bad.hosts)])
    except NodeLost as loss:
        return result or lost_result(kind, loss)
    except (KeyboardInterrupt, SystemExit):
        if result:
            notes = (*result.notes, "The run was interrupted after its verdict, before that was explained.")
            publish_workload(workload.folder, result.model_copy(update={"notes": notes}), notify=False)
        raise


def _without_setup(workload: PreparedWorkload) -> PreparedWorkload:
    """Drop the nodes' setup commands, which run only before a suite's first workload."""
    cluster = workload.spec.cluster.model_copy(update={"setup": ()})
    return workload._replace(spec=workload.spec.model_copy(update={"cluster": cluster}))
