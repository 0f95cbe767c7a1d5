"""The life of a `paceline profile` run: one traced launch of each arm, from a controller that stays here."""

import time
from pathlib import Path

from paceline.clusters.registry import cluster_of
from paceline.experiments.execute import open_launcher
from paceline.experiments.prepare import prepare
from paceline.experiments.publish import publish
from paceline.experiments.surveys import survey_alone
from paceline.experiments.validate import validate
from paceline.explain.files import profile_or_difference
from paceline.launch.nodes import lease_nodes
from paceline.launch.tracing import trace_arm
from paceline.records.base import ARMS
from paceline.records.errors import PacelineError
from paceline.records.profile import Profile, ProfileDifference
from paceline.records.progress import Progress
from paceline.records.result import RunResult
from paceline.spec.load import LoadedSpec
from paceline.verdict.failures import describe_failure, is_failure

_NO_STEP = "The budget ended before the program showed a step. Raise gate.budget."


def profile_spec(
    loaded: LoadedSpec, *, steps: int, out: Path | None, progress: Progress
) -> Profile | ProfileDifference:
    """Trace the baseline, and the candidate too if it differs."""
    spec = loaded.spec
    arms = ARMS if spec.baseline != spec.candidate else ARMS[:1]
    validate(loaded, "profile", out=out)
    with (
        prepare(loaded, "profile", out=out, say=progress.say) as experiment,
        lease_nodes(cluster_of(spec), progress) as lease,
    ):
        deadline = time.monotonic() + spec.gate.budget
        with open_launcher(experiment.workloads[0], lease, deadline=deadline, progress=progress) as launcher:
            for arm in arms:
                if (survey := survey_alone(launcher, arm, progress.say)) and survey.failure:
                    raise PacelineError(describe_failure(survey) if is_failure(survey) else _NO_STEP)
            found = profile_or_difference([trace_arm(launcher, arm, steps) for arm in arms])
    if isinstance(found, Profile):
        result = RunResult(ok=True, step_seconds=found.step_seconds)
    else:
        result = RunResult(ok=True, notes=(found.sentence,))
    publish(experiment.folder, result, notify=False)
    return found.model_copy(update={"run": experiment.folder.path})
