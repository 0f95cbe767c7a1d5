"""The life of a `paceline profile` run: one profiled launch of each arm, from a controller that stays here."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from paceline.clusters.base import Lease
from paceline.experiments.leased.launchers import open_launcher
from paceline.experiments.prepare import prepare
from paceline.experiments.publish import publish
from paceline.experiments.surveys import survey_alone
from paceline.experiments.validate import validate
from paceline.explain.difference import profile_or_difference
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import lease_nodes
from paceline.launch.profiling.launches import run_profiled
from paceline.launch.profiling.schedule import fixed_schedule
from paceline.records.base import ARMS, Arm, Say
from paceline.records.errors import PacelineError
from paceline.records.launch import Launch
from paceline.records.profile import Profile, ProfileDifference, ProgramDifference
from paceline.records.progress import Progress
from paceline.records.result import RunResult
from paceline.spec.load import LoadedSpec
from paceline.store.recordings import load_recording
from paceline.verdict.failures import describe_failure, diagnosis_of, is_failure

_NO_STEP = "The budget ended before the program showed a step. Raise gate.budget."
_STEPS_OF_A_SEARCH = 10


def profile_spec(
    loaded: LoadedSpec, *, steps: int, out: Path | None, progress: Progress, lease: Lease | None = None
) -> Profile | ProfileDifference:
    """Trace the baseline, and the candidate too if it differs. A caller that holds nodes gives their `lease`."""
    spec = loaded.spec
    arms = ARMS if spec.baseline != spec.candidate else ARMS[:1]
    validate(loaded, "profile", out=out, leased=lease is not None)
    with (
        prepare(loaded, "profile", out=out, say=progress.say) as experiment,
        nullcontext(lease) if lease else lease_nodes(spec, progress) as nodes,
    ):
        deadline = min(time.monotonic() + spec.gate.budget, nodes.deadline)
        with open_launcher(experiment.workloads[0], nodes, deadline=deadline, progress=progress) as launcher:
            _trace_arms(launcher, arms, steps, progress.say)
    found = profile_or_difference([load_recording(experiment.folder, arm) for arm in arms])
    if isinstance(found, ProgramDifference):
        raise PacelineError(" ".join(found.notes))
    if isinstance(found, Profile):
        result = RunResult(ok=True, step_seconds=found.step_seconds)
    else:
        result = RunResult(ok=True, notes=(found.sentence,))
    publish(experiment.folder, result, notify=False)
    return found.model_copy(update={"run": experiment.folder.path})


def explain_pair(loaded: LoadedSpec, *, out: Path, progress: Progress, lease: Lease | None) -> ProfileDifference:
    """Profile two arms that a search has already found to differ."""
    found = profile_spec(loaded, steps=_STEPS_OF_A_SEARCH, out=out, progress=progress, lease=lease)
    if isinstance(found, Profile):
        raise PacelineError("The arms are the same.")
    return found


def _trace_arms(launcher: Launcher, arms: Sequence[Arm], steps: int, say: Say) -> None:
    for arm in arms:
        if (survey := survey_alone(launcher, arm, say)) and survey.failure:
            raise PacelineError(describe_failure(survey) if is_failure(survey) else _NO_STEP)
        if (timing := launcher.plans[arm].timing) and not timing.has_steps:
            raise PacelineError(f"The {arm} has no steps to trace. {timing.remarks[0]}")
    schedule, ranks = fixed_schedule(steps), launcher.plans["baseline"].spec.cluster.ranks
    for launch in run_profiled(launcher, arms, schedule, traced_ranks=ranks):
        _check_traced(launcher, launch, schedule.before + steps)


def _check_traced(launcher: Launcher, launch: Launch, steps: int) -> None:
    if is_failure(launch):
        diagnosis = diagnosis_of(launch)
        remedy = f" {diagnosis.remedy}" if diagnosis and diagnosis.remedy else ""
        raise PacelineError(describe_failure(launch) + remedy)
    plan = launcher.plans[launch.arm]
    if (traces := len(launcher.folder.traces(launch.arm))) < plan.spec.cluster.ranks:
        # A call is over when the next one begins.
        needs = (
            f"{steps + 1} steps"
            if plan.timing and plan.timing.function
            else f"{steps} steps, each logged by JAX's main thread,"
        )
        raise PacelineError(
            f"The {launch.arm} left {traces} of {plan.spec.cluster.ranks} traces after {len(launch.steps)} steps. "
            f"It needs {needs} within the budget."
        )
