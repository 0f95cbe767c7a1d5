"""Where every run starts, from the command line, from Python and from a search alike."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from paceline.clusters.base import Lease, NodeScheduler
from paceline.clusters.registry import cluster_of
from paceline.experiments.execute import execute
from paceline.experiments.follow import exiting_on_sigterm, follow, job_log_size, wait_or_cancel
from paceline.experiments.prepare import Experiment, prepare
from paceline.experiments.publish import publish_experiment, resume_hint
from paceline.experiments.resume import prepare_again, reopen
from paceline.experiments.self_comparison import publish_self_comparisons
from paceline.experiments.submit import control_here, submit
from paceline.experiments.validate import validate
from paceline.records.errors import PacelineError, describe_error
from paceline.records.progress import QUIET, Progress
from paceline.records.result import GateResult, Result, SuiteResult
from paceline.records.run import ARMS_OF, RunKind, Status
from paceline.spec.load import LoadedSpec, SpecSource, as_suite, load_spec
from paceline.stacks.on_nodes.start import with_pod_images
from paceline.store.folder import RunFolder
from paceline.verdict.matrix import varies_candidate


def gate(
    spec: SpecSource = None,
    *,
    out: str | os.PathLike[str] | None = None,
    set: Sequence[str] = (),
    _progress: Progress = QUIET,
) -> GateResult | SuiteResult:
    """Train both arms and judge the candidate against the baseline. A suite or a matrix gives a SuiteResult.

    `spec` is the path of a YAML spec, or the same as a mapping; None runs the embedded example. `out` and
    `set` are the command line's --out and --set. `_progress` is for the command line, and is not public.
    Raises InputError if the spec cannot be used.
    """
    result = run_spec(load_spec(spec, set), "gate", out=Path(out) if out else None, progress=_progress)
    assert isinstance(result, GateResult | SuiteResult)
    return result


def run_spec(
    loaded: LoadedSpec,
    kind: RunKind,
    *,
    out: Path | None,
    progress: Progress,
    detach: bool = False,
    lease: Lease | None = None,
) -> Result | Status:
    """Run a spec and return its result or, with `detach`, the status of the job that is left to run it.

    A caller that holds nodes for several runs gives their `lease`.
    """
    loaded = as_launched(loaded, kind)
    validate(loaded, kind, out=out, detach=detach, leased=lease is not None)
    return _run(prepare(loaded, kind, out=out, say=progress.say), progress, detach=detach, lease=lease)


def as_launched(loaded: LoadedSpec, kind: RunKind) -> LoadedSpec:
    """Adapt a spec to a kind of run that launches only the baseline."""
    spec = loaded.spec
    if "candidate" in ARMS_OF[kind]:
        return loaded
    if loaded.suite:
        return as_suite([as_launched(each, kind) for each in loaded.suite])
    # Or else the baseline's figures would be listed under each candidate's name.
    if spec.point and any(map(varies_candidate, spec.point.values)):
        spec = spec.model_copy(update={"baseline": spec.candidate})
    # The cluster would pull both images.
    if spec.cluster.starts_images:
        spec = spec.model_copy(update={"candidate": spec.candidate.model_copy(update={"image": spec.baseline.image})})
    return loaded._replace(spec=spec)


def resume_run(
    folder: RunFolder, kind: RunKind, assignments: Sequence[str], *, progress: Progress, detach: bool
) -> Result | Status:
    """Go on with an interrupted gate from its finished pairs, or with a run of several points from those finished."""
    reopened = reopen(folder, kind, assignments, say=progress.say, detach=detach)
    return _run(reopened, progress, detach=detach, lease=None)


def attach_run(folder: RunFolder, progress: Progress) -> Result:
    """Wait for the result of a job that another process submitted."""
    return follow(folder, progress, lambda: prepare_again(folder, progress.say))


def _run(
    preparing: AbstractContextManager[Experiment], progress: Progress, *, detach: bool, lease: Lease | None
) -> Result | Status:
    """Execute the experiment in this process if it has nodes, and otherwise in a job."""
    with preparing as experiment:
        folder = experiment.folder
        decided = publish_self_comparisons(experiment)
        if not (left := [each for each in experiment.workloads if each.folder not in decided]):
            return publish_experiment(folder, decided)
        experiment = experiment._replace(workloads=left)
        cluster = cluster_of(with_pod_images(experiment.spec))
        if lease or not cluster.needs_job or not experiment.needs_one_lease:
            return _execute_here(experiment, progress, lease)
        if isinstance(cluster.scheduler, NodeScheduler) and not detach:
            with exiting_on_sigterm():
                return control_here(experiment, cluster.scheduler, progress)
        already_logged = job_log_size(folder)
        job = submit(experiment, progress.say)
    # The folder's lock has been given up, for the job to take.
    if detach:
        return Status(state="queued", job=job.id, run=folder.path)
    return wait_or_cancel(experiment, progress, offset=already_logged)


def _execute_here(experiment: Experiment, progress: Progress, lease: Lease | None) -> Result:
    spec, folder = experiment.spec, experiment.folder
    # Only a scheduler needs to know how long a single launch will take.
    unlimited = experiment.kind == "run" and not cluster_of(spec).scheduler
    try:
        return execute(experiment, progress, seconds=math.inf if unlimited else spec.gate.budget, lease=lease)
    except OSError as error:
        if experiment.kind != "gate" or not folder.is_used():
            raise
        raise PacelineError(f"{describe_error(error)} The gate has stopped. {resume_hint(folder)}") from error
