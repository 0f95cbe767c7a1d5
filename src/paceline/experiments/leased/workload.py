"""Runs one workload on leased nodes, from the start of their agents to its result."""

import time

from paceline.clusters.base import Lease
from paceline.experiments.benchmark import run_benchmark
from paceline.experiments.explain import add_findings
from paceline.experiments.gate_loop import GateLoop
from paceline.experiments.leased.launchers import open_launcher
from paceline.experiments.leased.replacing import Replacer, Resubmitted
from paceline.experiments.prepare import PreparedWorkload
from paceline.experiments.publish import aborted_result, lost_result, publish_workload
from paceline.experiments.pytest_loop import PytestLoop
from paceline.experiments.self_comparison import self_comparison
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import BadNodes, NodeLost
from paceline.records.errors import PacelineError, describe_error
from paceline.records.progress import Progress
from paceline.records.result import GateResult, Judged, RunResult
from paceline.records.run import RunKind
from paceline.store.folder import RunFolder
from paceline.verdict.slow_nodes import with_slow_nodes
from paceline.verdict.telemetry import with_telemetry


def run_workload(
    workload: PreparedWorkload, kind: RunKind, lease: Lease, seconds: float, progress: Progress, replacer: Replacer
) -> GateResult | RunResult:
    """Gate or benchmark a workload within so many seconds. Trouble with the nodes becomes its result."""
    is_pytest, folder = workload.spec.workload.framework == "pytest", workload.folder
    # The launcher's passing state is of steps, and a suite's loop tells of its tests.
    of_launcher = Progress(say=progress.say) if is_pytest else progress
    result: GateResult | RunResult | None = None
    try:
        with open_launcher(workload, lease, deadline=time.monotonic() + seconds, progress=of_launcher) as launcher:
            if kind == "gate" and (same := self_comparison_on_nodes(launcher)):
                return same
            if is_pytest:
                loop = PytestLoop(launcher, progress, earlier=folder.load().launches)
                return loop.run() if kind == "run" else loop.gate()
            if kind == "run":
                result = alone = run_benchmark(launcher, progress.say)
                replacer.replace_slow(launcher, folder.load().launches)
                return with_node_health(alone, folder)
            result = judged = GateLoop(launcher, progress.say, folder.load().launches, replacer.replace_slow).run()
            return with_node_health(add_findings(launcher, judged, progress.say), folder)
    except NodeLost as loss:
        return result or result_of_error(kind, loss, replacer)
    except (KeyboardInterrupt, SystemExit):
        if result:
            notes = (*result.notes, "The run was interrupted after its verdict, before that was explained.")
            publish_workload(folder, result.model_copy(update={"notes": notes}), notify=False)
        raise


def self_comparison_on_nodes(launcher: Launcher) -> GateResult | None:
    """Return `invalid` if stacks that exist on the nodes alone, and so are only now known, have the same build."""
    spec = launcher.plans["baseline"].spec
    if spec.cluster.shares_files:
        return None
    return self_comparison(spec, {arm: plan.stack for arm, plan in launcher.plans.items()})


def with_node_health(result: Judged, folder: RunFolder) -> Judged:
    """Add the slow nodes and the GPUs' telemetry that a run's launches show."""
    try:
        launches = folder.load().launches
        return with_telemetry(with_slow_nodes(result, launches), launches)
    except Exception as error:  # noqa: BLE001 - not even a bug here may cost hours of measurements.
        note = f"The nodes could not be compared with each other: {error!r}"
        return result.model_copy(update={"notes": (*result.notes, note)})


def result_of_error(kind: RunKind, error: Exception, replacer: Replacer) -> GateResult | RunResult:
    """Make the result of a workload that an error ended, so that it hides no other of its suite."""
    if isinstance(error, Resubmitted):
        raise error
    if isinstance(error, BadNodes):
        return aborted_result(
            kind, f"not ready: {', '.join(error.hosts)}", [str(error), *replacer.replace(error.hosts)]
        )
    if isinstance(error, NodeLost):
        return lost_result(kind, error)
    why = describe_error(error) if isinstance(error, PacelineError | OSError) else f"internal error: {error!r}"
    return aborted_result(kind, "it could not run", [why])


class SetupOnce:
    """Keeps the nodes' setup commands and their speed check from running again for each workload of a lease."""

    def __init__(self) -> None:
        self._commands: tuple[str, ...] | None = None
        self._nodes = 0

    def forget(self) -> None:
        """Have the next workload run them after all, as the last one may have failed in them."""
        self._commands = None

    def __call__(self, workload: PreparedWorkload) -> PreparedWorkload:
        """Return the workload that is to run next, without its setup if all of its nodes have just had that."""
        cluster = workload.spec.cluster
        if cluster.setup != self._commands or cluster.nodes > self._nodes:
            self._commands, self._nodes = cluster.setup, cluster.nodes
            return workload
        cluster = cluster.model_copy(update={"setup": (), "check_speed": False})
        return workload._replace(spec=workload.spec.model_copy(update={"cluster": cluster}))
