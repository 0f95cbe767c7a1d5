"""Step 3: leases the nodes, and runs each workload on them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from paceline.clusters.base import Lease
from paceline.clusters.registry import cluster_of
from paceline.clusters.timetable import timetable_of
from paceline.experiments.leased.replacing import ReplaceNodes, Replacer, Resubmitted, SpareNodes, allowed_replacements
from paceline.experiments.leased.workload import SetupOnce, result_of_error, run_workload
from paceline.experiments.matrix.schedule import run_gates
from paceline.experiments.prepare import Experiment, PreparedWorkload
from paceline.experiments.publish import aborted_result, publish_experiment, publish_interrupted, publish_workload
from paceline.launch.nodes import lease_nodes
from paceline.records.errors import PacelineError, describe_error
from paceline.records.progress import Progress
from paceline.records.result import GateResult, Result, RunResult
from paceline.reports.wording import headline
from paceline.spec.matrix import lease_groups, spec_to_lease
from paceline.spec.model import Spec
from paceline.spec.units import format_duration
from paceline.store.folder import RunFolder


def execute(
    experiment: Experiment,
    progress: Progress,
    *,
    seconds: float,
    lease: Lease | None = None,
    replace_nodes: ReplaceNodes | None = None,
) -> Result:
    """Run the workloads within `seconds`, and publish each one's result and then the whole's.

    Only a matrix can need more than one lease. Each then gets its points' share of the time that is left.
    """
    ends, execution = time.monotonic() + seconds, _Execution(experiment, progress, replace_nodes)
    groups = lease_groups([each.spec for each in experiment.workloads])
    with _reporting_interruption(experiment.folder):
        for index, group in enumerate(groups):
            workloads = [experiment.workloads[each] for each in group]
            share = (ends - time.monotonic()) * len(group) / sum(map(len, groups[index:]))
            try:
                execution.lease_and_run(workloads, lease, seconds=share)
            except PacelineError as error:
                if len(groups) == 1 or isinstance(error, Resubmitted):
                    raise
                for each in execution.without_result(workloads):
                    execution.publish(each, aborted_result(experiment.kind, "it had no nodes", [describe_error(error)]))
    return publish_experiment(experiment.folder, execution.results)


@dataclass
class _Execution:
    experiment: Experiment
    progress: Progress
    # None unless this is a job's controller, which submits another job.
    replace_nodes: ReplaceNodes | None
    results: dict[RunFolder, GateResult | RunResult] = field(default_factory=dict)

    def without_result(self, workloads: Sequence[PreparedWorkload]) -> list[PreparedWorkload]:
        return [each for each in workloads if each.folder not in self.results]

    def lease_and_run(self, workloads: Sequence[PreparedWorkload], held: Lease | None, *, seconds: float) -> None:
        """Run workloads that fit in one lease, and lease again whenever spare nodes take the place of bad ones."""
        budget_ends = time.monotonic() + seconds
        spares = SpareNodes(spec_to_lease([each.spec for each in workloads]), self.experiment.folder)
        replace_nodes = self.replace_nodes or (None if held or cluster_of(spares.spec).needs_job else spares)
        while left := self.without_result(workloads):
            spec = spares.spec
            timetable = timetable_of(spec).cut_to(max(1, min(budget_ends - time.monotonic(), spec.gate.budget)))
            try:
                with nullcontext(held) if held else lease_nodes(spec, self.progress, timetable) as lease:
                    enabled = bool(replace_nodes and allowed_replacements(spec))
                    self._replacer = Replacer(
                        replace_nodes or (lambda hosts: ()), lease.hosts, enabled, self.progress.say
                    )
                    lease = replace(lease, notes=(*lease.notes, *spares.notes))
                    self._run(left, lease, last_launch_deadline(spec, lease, budget_ends))
            except Resubmitted as news:
                if replace_nodes is not spares:
                    raise
                self.progress.say(str(news))

    def publish(self, workload: PreparedWorkload, result: GateResult | RunResult) -> None:
        is_whole = workload.folder == self.experiment.folder
        self.results[workload.folder] = publish_workload(workload.folder, result, notify=is_whole)
        if not is_whole:
            name = workload.folder.path.name if workload.spec.point else workload.spec.workload.name
            self.progress.say(f"{name}: {headline(result)}")

    def _conclude(self, workload: PreparedWorkload, result: GateResult | RunResult) -> None:
        self.publish(workload, self._replacer.replace_failed(result))

    def _run(self, workloads: Sequence[PreparedWorkload], lease: Lease, ends: float) -> None:
        if workloads[0].spec.point and self.experiment.kind == "gate":
            run_gates(
                workloads, lease, ends=ends, progress=self.progress, replacer=self._replacer, publish=self._conclude
            )
        else:
            self._run_in_order(workloads, lease, ends)

    def _run_in_order(self, workloads: Sequence[PreparedWorkload], lease: Lease, ends: float) -> None:
        """Give each an equal share of the time that is left, so that one that hangs cannot starve the next."""
        kind, setup_once = self.experiment.kind, SetupOnce()
        for index, workload in enumerate(workloads):
            share = max(0, ends - time.monotonic()) / (len(workloads) - index)
            if in_suite := workload.folder != self.experiment.folder:
                limit = f", with {format_duration(share)} of the budget" if share < float("inf") else ""
                self.progress.say(f"Workload {workload.folder.path.name}{limit}")
            try:
                result = run_workload(setup_once(workload), kind, lease, share, self.progress, self._replacer)
            except Exception as error:
                if not in_suite:
                    raise
                result = result_of_error(kind, error, self._replacer)
            if not workload.folder.launch_count():
                setup_once.forget()
            self._conclude(workload, result)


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
