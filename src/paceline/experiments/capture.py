"""An extra launch, never scored, in which the hook traces a few steady steps."""

from collections.abc import Sequence
from pathlib import Path

from paceline.agent.protocol import STEPS_BEFORE_TRACE
from paceline.experiments.trouble import describe_failure, is_failure
from paceline.explain.difference import compare_profiles
from paceline.explain.summary import summarise_traces
from paceline.explain.xplane import read_trace
from paceline.launch.launcher import Launcher
from paceline.records.base import ARMS, Arm
from paceline.records.errors import PacelineError
from paceline.records.profile import Profile
from paceline.records.result import GateResult, Verdict

TRACED = 5


def profile_of(paths: Sequence[Path]) -> Profile:
    return summarise_traces(map(read_trace, paths))


def capture(launcher: Launcher, arm: Arm, steps: int) -> Profile:
    live = launcher.start(arm, 0, steps=STEPS_BEFORE_TRACE + steps, trace=steps)
    launcher.wait(lambda: not live.running or bool(live.failure))
    launcher.stop(live, "its trace was complete")
    launch, paths = launcher.finish(live), []
    for rank in live.ranks:
        for made in rank.seat.trace.rglob("*.xplane.pb"):
            paths.append(made.replace(launcher.folder.trace(live.name, rank.seat.rank, rank.seat.machine.host)))
    if is_failure(launch):
        diagnosis = launch.failure and launch.failure.diagnosis
        raise PacelineError(f"{describe_failure(launch)} {diagnosis.remedy or '' if diagnosis else ''}".strip())
    if len(paths) < len(live.ranks):
        raise PacelineError(
            f"The {arm} left {len(paths)} of {len(live.ranks)} traces after {len(launch.steps)} steps. It needs "
            f"{STEPS_BEFORE_TRACE + steps} steps within the budget, each logged by JAX's main thread, and no "
            "profiler of its own."
        )
    return profile_of(paths)


def explain_regression(launcher: Launcher, result: GateResult) -> GateResult:
    """Nothing that happens here changes the verdict."""
    if result.verdict != Verdict.REGRESSION or result.ratio is None:
        return result
    try:
        found = compare_profiles(*(capture(launcher, arm, TRACED) for arm in ARMS))
    except (PacelineError, OSError) as error:
        return result.model_copy(update={"notes": (*result.notes, f"There is no profile. {error}")})
    return result.model_copy(update={"profile": found, "reasons": (*result.reasons, found.sentence)})
