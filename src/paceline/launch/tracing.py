"""An extra launch, never scored, in which the hook traces a few steady steps."""

STEPS_BEFORE_TRACE = 4
from paceline.explain.difference import compare_profiles
from paceline.explain.files import profile_traces
from paceline.launch.launcher import Launcher
from paceline.launch.watching.timing import apply_timing
from paceline.records.base import ARMS, Arm
from paceline.records.errors import PacelineError
from paceline.records.profile import Profile
from paceline.records.result import GateResult, Verdict
from paceline.verdict.failures import describe_failure, diagnosis_of, is_failure

_REGRESSION_STEPS = 5


def trace_arm(launcher: Launcher, arm: Arm, steps: int) -> Profile:
    """Launch an arm, trace so many steady steps, and say where their time went."""
    if timing := launcher.plans[arm].timing:
        if not timing.has_steps:
            raise PacelineError(f"The {arm} has no steps to trace. {timing.remarks[0]}")
        apply_timing(launcher, {arm: timing.model_copy(update={"first_laps": 1, "lap": 1, "steps": None})})
    live = launcher.start(arm, 0, steps=STEPS_BEFORE_TRACE + steps, trace=steps)
    launcher.wait(lambda: not live.running or bool(live.failure))
    launcher.stop(live, "its trace was complete")
    launch, paths = launcher.finish(live), []
    for rank in live.ranks:
        for made in rank.slot.trace.rglob("*.xplane.pb"):
            paths.append(made.replace(launcher.folder.trace(live.name, rank.slot.rank, rank.slot.machine.host)))
    if is_failure(launch):
        message, diagnosis = describe_failure(launch), diagnosis_of(launch)
        if diagnosis and diagnosis.remedy:
            message += f" {diagnosis.remedy}"
        raise PacelineError(message)
    if len(paths) < len(live.ranks):
        # A call is over when the next one begins.
        by_calls, logged = (1, "") if timing and timing.function else (0, "each logged by JAX's main thread, ")
        raise PacelineError(
            f"The {arm} left {len(paths)} of {len(live.ranks)} traces after {len(launch.steps)} steps. It needs "
            f"{STEPS_BEFORE_TRACE + steps + by_calls} steps within the budget, {logged}and no profiler of its own."
        )
    return profile_traces(paths)


def add_profile(launcher: Launcher, result: GateResult) -> GateResult:
    """Trace both arms after a measured regression, and add what differs. Nothing here changes the verdict."""
    if result.verdict != Verdict.REGRESSION or result.ratio is None:
        return result
    try:
        found = compare_profiles(*(trace_arm(launcher, arm, _REGRESSION_STEPS) for arm in ARMS))
    except (PacelineError, OSError) as error:
        return result.model_copy(update={"notes": (*result.notes, f"There is no profile. {error}")})
    return result.model_copy(update={"profile": found, "reasons": (*result.reasons, found.sentence)})
