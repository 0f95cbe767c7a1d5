"""After step 4: says why the candidate is slower or costs more. Nothing here changes the verdict."""

import time

from paceline.explain.difference import compare_profiles
from paceline.explain.findings.assemble import Explained, Question, explain
from paceline.explain.findings.lead import Slowdown
from paceline.launch.launcher import Launcher
from paceline.launch.profiling.launches import can_park, run_profiled
from paceline.launch.profiling.schedule import STEPS_BEFORE_TRACE, Needs, TurnSchedule, choose_schedule, events_of
from paceline.records.base import ARMS, Say
from paceline.records.errors import PacelineError, describe_error
from paceline.records.launch import Launch
from paceline.records.profile import Finding
from paceline.records.result import Cause, GateResult, Verdict
from paceline.stats.steady import scored_steps
from paceline.store.recordings import load_recording
from paceline.verdict.failures import describe_failure, is_failure
from paceline.verdict.measures import Pair, complete_pairs

# Explaining is to take no more than this share of the gate's own time, a part of which goes into reading.
_TIME_SHARE = 0.35
# Unless the result is to have its `profile`, only so many ranks trace.
_TRACED_RANKS = 16
_MOST_STEPS_FOR_A_PERIOD = 40
# The findings that explain each cause of a regression that is no slowdown.
_KINDS_OF_CAUSE = {
    Cause.LOSS: ("numerics", "dtype"),
    Cause.STARTUP: ("startup", "compile"),
    Cause.COMPILE: ("compile", "recompile"),
    Cause.RECOMPILES: ("recompile",),
    Cause.MEMORY: ("donation", "memory", "dtype"),
    Cause.HOST_MEMORY: ("memory",),
}


def add_findings(launcher: Launcher, result: GateResult, say: Say) -> GateResult:
    """Explain a regression and every cost that grew. Whatever goes wrong in that becomes a note."""
    is_regression = result.verdict == Verdict.REGRESSION
    if not (result.ratio and (is_regression or any(cost.grew for cost in result.costs))):
        return result
    try:
        return _explained(launcher, result, say)
    except (PacelineError, OSError) as error:
        note = f"The result could not be explained. {describe_error(error)}"
    except Exception as error:  # noqa: BLE001 - not even a bug here may cost hours of measurements.
        note = f"The result could not be explained, through an internal error: {error!r}"
    return result.model_copy(update={"notes": (*result.notes, note)})


def _explained(launcher: Launcher, result: GateResult, say: Say) -> GateResult:
    started, folder, gate = time.monotonic(), launcher.folder, launcher.plans["baseline"].spec.gate
    pairs = complete_pairs(folder.load().launches)
    wants_profile = gate.profile and result.verdict == Verdict.REGRESSION
    if not all(any(rank.platform for rank in launch.evidence) for launch in pairs[-1]):
        notes = ["There is no profile. The hook saw no process that runs JAX."] if wants_profile else []
        return result.model_copy(update={"notes": (*result.notes, *notes)})
    question, notes = _question(result, pairs[-1]), []
    needs_launch = question.slowdown or question.costs.keys() & {"startup", "recompiles", "host_memory"}
    if wants_profile or (gate.explain and needs_launch):
        say("Launching each arm once more, to find out why")
        notes = _profile_arms(launcher, result, question, pairs[-1], all_ranks=wants_profile)
    recordings = {arm: load_recording(folder, arm) for arm in ARMS}
    explained = explain(recordings, question)
    changes: dict[str, object] = {"findings": _merged(result, explained)}
    if wants_profile and all(each.trace for each in recordings.values()):
        profile = compare_profiles(recordings)
        changes |= {"profile": profile, "reasons": (*result.reasons, profile.sentence)}
    elif wants_profile:
        notes.append("There is no profile, as not both arms left a trace.")
    explanation = explained.explanation.model_copy(update={"wall_seconds": time.monotonic() - started})
    changes |= {"explanation": explanation, "notes": (*result.notes, *notes, *explained.notes)}
    return result.model_copy(update=changes)


def _question(result: GateResult, pair: Pair) -> Question:
    assert result.ratio
    slowdown = None
    is_slower = any(measure.verdict == Verdict.REGRESSION for measure in result.measures)
    if is_slower or result.cause in (Cause.SLOWDOWN, Cause.STALLS):
        step = _step_seconds(pair.candidate)
        for measure in result.measures:
            if measure.unit == "steps/s" and measure.sustained_candidate:
                step = 1 / measure.sustained_candidate
        if step and result.ratio < 1:
            slowdown = Slowdown(step * result.ratio, step * (1 - result.ratio))
    costs = {cost.name: cost.candidate - cost.baseline for cost in result.costs if cost.grew}
    other_loss = result.cause == Cause.LOSS or any(finding.kind == "numerics" for finding in result.findings)
    return Question(slowdown, costs, other_loss)


def _step_seconds(launch: Launch) -> float:
    """Return the mean time of a step or, for a program that has none, of the whole run."""
    seconds = [step.seconds for step in scored_steps(launch.steps, launch.dropped) if step.seconds]
    return sum(seconds) / len(seconds) if seconds else launch.run_seconds or 0


def _profile_arms(
    launcher: Launcher, result: GateResult, question: Question, pair: Pair, *, all_ranks: bool
) -> list[str]:
    """Launch each arm once more, if the budget has room. Returns notes."""
    starts = [launch.costs.get("startup", 0) for launch in pair]
    if not pair.baseline.warm_cache:
        starts = [start - launch.costs.get("compile", 0) for start, launch in zip(starts, pair, strict=True)]
    # Memory that was enough to take turns is enough to start together, but a start-up is measured alone.
    together = pair.baseline.took_turns and (bool(question.slowdown) or "startup" not in question.costs)
    starting = max(starts) if together else sum(starts)
    left, paces = launcher.deadline - time.monotonic(), [_step_seconds(launch) for launch in pair]
    if not can_park(pair):
        schedule, seconds = TurnSchedule(before=0), sum(launch.wall_seconds for launch in pair)
    elif question.slowdown or question.costs.keys() & {"recompiles", "host_memory"} or all_ranks:
        allowed = min(_TIME_SHARE * (result.seconds or 0), left / 2) - starting
        needs = _needs(launcher, result, pair)
        schedule = choose_schedule(needs, allowed * needs.pace / sum(paces))
        seconds = starting + (schedule.before + sum(schedule.turns)) * schedule.lap * sum(paces)
    else:
        schedule, seconds = TurnSchedule(before=1, sampled=(1,)), starting
    if seconds > left:
        return ["The budget had no room to launch the arms once more, so the findings are of their programs alone."]
    ranks = launcher.plans["baseline"].spec.cluster.ranks if all_ranks else _TRACED_RANKS
    launches = run_profiled(launcher, ARMS, schedule, traced_ranks=ranks, start_together=together)
    return [
        f"A launch that was to explain the result failed. {describe_failure(each)}"
        for each in launches
        if is_failure(each)
    ]


def _needs(launcher: Launcher, result: GateResult, pair: Pair) -> Needs:
    timing = pair.baseline.timing
    in_laps = bool(timing and timing.function)
    made = min(launch.steps[-1].step if in_laps else len(launch.steps) for launch in pair)
    typical = next((measure.typical_ratio for measure in result.measures if measure.ratio == result.ratio), None)
    is_even = result.ratio and typical and 1 - typical > 0.6 * (1 - result.ratio)
    recompiles = any(cost.grew and cost.name == "recompiles" for cost in result.costs)
    needed = 0 if is_even and not recompiles else _steps_to_the_stalls(pair, in_laps=in_laps)
    if timing and timing.long_turns:
        needed = max(needed, timing.turn * timing.lap // 2)
    # A program may end by itself there, and a call is over only when the next begins.
    available = int(0.8 * made) if in_laps and made > 100 else made - STEPS_BEFORE_TRACE - 1
    events = events_of(load_recording(launcher.folder, arm).step for arm in ARMS)
    return Needs(max(map(_step_seconds, pair)), available, needed, in_laps, bool(timing and timing.long_turns), events)


def _steps_to_the_stalls(pair: Pair, *, in_laps: bool) -> int:
    """Count the steps up to the third at which the candidate lost most time, or the last if there are fewer."""
    baseline = {step.step: step.seconds or 0 for step in pair.baseline.steps}
    steps = scored_steps(pair.candidate.steps, pair.candidate.dropped)
    excess = {step.step: (step.seconds or 0) - baseline.get(step.step, 0) for step in steps}
    largest = max(excess.values(), default=0)
    stalls = [step for step, seconds in excess.items() if seconds >= largest / 2]
    if not stalls:
        return 0
    # A third shows their period. Rare ones are dear to wait for, and one of those will do.
    third = stalls[:3][-1]
    last = third if third <= _MOST_STEPS_FOR_A_PERIOD else stalls[0]
    return last + 1 - (0 if in_laps else pair.candidate.steps[0].step)


def _merged(result: GateResult, explained: Explained) -> tuple[Finding, ...]:
    """Join the findings. A cost's own sentence gives way to one that says more, and the verdict's cause leads."""
    found = {finding.kind for finding in explained.findings}
    findings = [*explained.findings, *(finding for finding in result.findings if finding.kind not in found)]
    first = _KINDS_OF_CAUSE.get(result.cause, ()) if result.cause else ()
    return tuple(
        sorted(findings, key=lambda finding: first.index(finding.kind) if finding.kind in first else len(first))
    )
