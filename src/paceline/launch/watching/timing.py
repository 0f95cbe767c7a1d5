"""Decides from the surveys what is timed, in laps and turns of which length, and when a launch is ended."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from paceline.agent.protocol import TIMED_CALLABLE, FunctionCalls
from paceline.launch.launcher import Launcher
from paceline.launch.watching.choice import (
    NO_STEP,
    device_seconds,
    find_step,
    is_likely,
    least_seconds,
    named_step,
    processes,
    steady_seconds,
)
from paceline.launch.watching.survey import ArmSurvey, why_no_step
from paceline.launch.watching.work import compare_work
from paceline.records.base import ARMS, Arm
from paceline.records.errors import PacelineError, suggest
from paceline.records.launch import TimingPlan
from paceline.spec.model import FEWEST_STEPS
from paceline.stats.decision import ENOUGH_PAIRS

# A lap is long against the cost of ending it, and a launch has at least so many if it has the steps.
_LAP_SECONDS, _FEWEST_LAPS, _MOST_LAPS = 0.05, 24, 200
# What a launch should have where the budget has room, and what it has in any case.
_USUAL_STEPS, _LEAST_STEPS, _MOST_SECONDS = 30, 12, 60
# An input buffer of B batches hides a slowdown of B in the steps of a turn.
_STEPS_IF_FED_AHEAD, _SECONDS_IF_FED_AHEAD = 400, 12
_TURN_OF_LINES, _LONGEST_PERIOD = 4, 64
# Lines are the steps unless there are more than so many calls to each.
_CALLS_PER_LINE, _FEWEST_LINES = 10, 5
# Without the hook, only the arrival of so many bursts of lines can check the seconds that they claim.
_BURSTS, _BURST_SECONDS = 4, 0.002
# A function that does not look like a step is taken for one with so many calls, however little of the time they take.
_MANY_CALLS = 100

Surveys = Mapping[Arm, ArmSurvey]


class NoStep(PacelineError):
    """The function that the user named is no step of the program, or the candidate has lost its steps."""


class _Pace(NamedTuple):
    """One arm's steps in its survey."""

    seconds: float
    # None unless the program came to its end.
    total: int | None


def apply_timing(launcher: Launcher, timings: Mapping[Arm, TimingPlan]) -> None:
    launcher.plans = {arm: replace(plan, timing=timings.get(arm, plan.timing)) for arm, plan in launcher.plans.items()}


def plan_timing(surveys: Surveys, *, seconds: float) -> dict[Arm, TimingPlan]:
    """Plan all arms alike, for a gate that has so many `seconds` left. Raises NoStep."""
    if any(named_step(survey.live.plan.workload) == NO_STEP for survey in surveys.values()):
        return _by_wall_time(surveys, f"step_function is '{NO_STEP}'")
    steps = _find_steps(surveys)
    if _lines_are_better(surveys, steps):
        return _by_lines(surveys, steps, seconds)
    if missing := [arm for arm in surveys if arm not in steps]:
        _refuse_lost_steps(surveys, steps)
        where = "" if len(missing) == len(surveys) else f"in the {missing[0]}, "
        return _by_wall_time(surveys, where + why_no_step(surveys[missing[0]].live))
    return _by_calls(surveys, steps, seconds)


def _by_wall_time(surveys: Surveys, why: str) -> dict[Arm, TimingPlan]:
    remark = f"The program is judged by its wall time, from start to exit: {why}."
    return dict.fromkeys(surveys, TimingPlan(whole=True, remarks=(remark,)))


def _refuse_lost_steps(surveys: Surveys, steps: Mapping[Arm, FunctionCalls]) -> None:
    """Raise NoStep if only the baseline has steps and the candidate ends sooner, as it would if it did nothing."""
    if len(surveys) < len(ARMS) or "candidate" in steps:
        return
    baseline, candidate = (surveys[arm] for arm in ARMS)
    step = steps.get("baseline")
    calls = step and (is_likely(step) or not _is_mostly_other_work(baseline, step))
    takes_longer = baseline.ended and (candidate.launch.run_seconds or 0) > (baseline.launch.run_seconds or 0)
    if (calls or len(baseline.logged_steps()) >= _FEWEST_LINES) and not takes_longer:
        own = f"calls {step['name']} again and again" if step else "logs steps"
        raise NoStep(
            f"Steps are missing: the baseline {own}, but the candidate ended without any "
            f"({why_no_step(candidate.live)}). "
            f"If it does the same work in another way, compare wall times: --set workload.step_function={NO_STEP}"
        )


def _find_steps(surveys: Surveys) -> dict[Arm, FunctionCalls]:
    """Find each arm's step, under the first arm's name for it where that will do."""
    steps: dict[Arm, FunctionCalls] = {}
    for arm, survey in surveys.items():
        if step := find_step(survey.live, prefer=next((each["name"] for each in steps.values()), None)):
            steps[arm] = step
        elif name := named_step(survey.live.plan.workload):
            raise NoStep(_why_not_named(survey, name))
    return steps


def _why_not_named(survey: ArmSurvey, name: str) -> str:
    arm, calls = survey.launch.arm, {each["name"]: each["calls"] for each in survey.functions()}
    if name == TIMED_CALLABLE:
        return f"The {arm}'s function ended its process before it could be timed."
    if name in calls:
        return f"step_function is '{name}', which the {arm} called {calls[name]} times. A step needs {FEWEST_STEPS}."
    hint = suggest(name, calls) if calls else f"It has no jitted calls to see: {why_no_step(survey.live)}."
    return f"step_function is '{name}', but the {arm} called no jitted function of that name. {hint}"


def _lines_are_better(surveys: Surveys, steps: Mapping[Arm, FunctionCalls]) -> bool:
    """Tell whether every arm logs its steps, and says at least as much in them as its calls do."""
    for arm, survey in surveys.items():
        logged = survey.logged_steps()
        if len(logged) < _FEWEST_LINES or named_step(survey.live.plan.workload):
            return False
        if len(steps) < len(surveys):
            continue
        has_loss = not steps[arm]["loss"] or any(step.loss is not None for step in logged)
        often = len(logged) * _CALLS_PER_LINE >= steps[arm]["calls"]
        if not (often and has_loss and survey.all_ranks_can_park_at_lines()):
            return False
    return True


def _by_lines(surveys: Surveys, steps: Mapping[Arm, FunctionCalls], seconds: float) -> dict[Arm, TimingPlan]:
    paces = []
    for survey in surveys.values():
        logged = survey.logged_steps()
        # Where lines come in bursts, their own figures know better.
        if (pace := survey.logging_rank.line_pace()) < 1e-3:
            pace = median(step.seconds or 0 for step in logged)
        paces.append(_Pace(max(pace, 1e-4), len(logged) if survey.ended else None))
    fed_ahead = any(step["fed_ahead"] for step in steps.values())
    last, count = _length(surveys, paces, seconds, fed_ahead=fed_ahead)
    parks = all(survey.all_ranks_can_park_at_lines() for survey in surveys.values())
    if last and not parks:
        last = max(last, _BURSTS * max(map(_lines_in_a_burst, surveys.values())))
    turn = max(_TURN_OF_LINES, count // 2 if fed_ahead else 0) if parks else 0
    beside = f", which come with the calls of {next(iter(steps.values()))['name']}" if steps else ""
    remarks = [f"The steps are the lines that the program logs{beside}.", *_length_remarks(surveys, last)]
    if fed_ahead and turn:
        remarks.append(_fed_ahead_remark(turn))
    plan = TimingPlan(by_lines=True, turn=turn, steps=last, remarks=tuple(remarks))
    return _with_work(dict.fromkeys(surveys, plan), steps)


def _lines_in_a_burst(survey: ArmSurvey) -> int:
    """Count the lines that arrive at once, as they do from a buffer."""
    times = survey.logging_rank.line_times
    return math.ceil(len(times) / (1 + sum(after - before > _BURST_SECONDS for before, after in pairwise(times))))


def _by_calls(surveys: Surveys, steps: Mapping[Arm, FunctionCalls], seconds: float) -> dict[Arm, TimingPlan]:
    whole = any(_is_mostly_other_work(surveys[arm], step) for arm, step in steps.items())
    if whole and not all(is_likely(step) or step["calls"] >= _MANY_CALLS for step in steps.values()):
        return _by_wall_time(surveys, "what recurs takes little of that")
    paces = [
        _Pace(max(step["pace"], 1e-8), step["calls"] if surveys[arm].ended else None) for arm, step in steps.items()
    ]
    fed_ahead = any(step["fed_ahead"] for step in steps.values())
    last, count = _length(surveys, paces, seconds, fed_ahead=fed_ahead)
    lap = min(round(_LAP_SECONDS / max(pace.seconds for pace in paces)), count // _FEWEST_LAPS)
    lap = max(1, lap, count // _MOST_LAPS)
    period = max(_period(surveys[arm], step) for arm, step in steps.items())
    if count // period >= _LEAST_STEPS:
        lap = period * max(1, lap // period)
    turn = math.ceil(count / lap / 2) if fed_ahead else 1
    callers = {arm: surveys[arm].callers(step) for arm, step in steps.items()}
    remarks = _step_remarks(steps)
    if whole:
        turn, last = 0, None
        remarks.append("Most of the program's time is not in its steps, so its wall time is judged too.")
    elif any(count != 1 for each in callers.values() for count in each):
        turn = 0
        remarks.append("The arms take no turns, as the step is not called by exactly one process of each rank.")
    elif fed_ahead:
        remarks.append(_fed_ahead_remark(turn * lap))
    remarks += _length_remarks(surveys, last)
    has_loss = all(step["loss"] is not None for step in steps.values())
    plans = {
        arm: TimingPlan(
            function=step["key"],
            whole=whole,
            lap=lap,
            turn=turn,
            steps=last,
            processes=sum(callers[arm]),
            loss=step["loss"] if has_loss else None,
            remarks=tuple(remarks),
        )
        for arm, step in steps.items()
    }
    return _with_work(plans, steps)


def _period(survey: ArmSurvey, step: FunctionCalls) -> int:
    """Return after how many calls of the step another function follows, as an update follows accumulated gradients."""
    for other in sorted(survey.functions(), key=lambda each: each["calls"], reverse=True):
        period = round(step["calls"] / other["calls"])
        is_regular = other["calls"] >= FEWEST_STEPS and abs(step["calls"] - period * other["calls"]) <= period
        if 1 < period <= _LONGEST_PERIOD and is_regular:
            return period
    return 1


def _is_mostly_other_work(survey: ArmSurvey, step: FunctionCalls) -> bool:
    """Tell whether a program that has ended spent far longer on something else than on this function's loop."""
    if not survey.ended or named_step(survey.live.plan.workload):
        return False
    after = max(report["seconds"] for report in processes(survey.live)) - step["last"]
    before = sum(device_seconds(each) for each in survey.functions() if each["last"] < step["first"])
    loop = steady_seconds(step)
    if not is_likely(step) and step["calls"] < _MANY_CALLS and step["first"] - step["compile_seconds"] > 2 + 10 * loop:
        return True
    return before + after > max(1, 2 * loop)


def _length(surveys: Surveys, paces: list[_Pace], seconds: float, *, fed_ahead: bool) -> tuple[int | None, int]:
    """Return after how many steps launches are ended, if they are, and how many steps they will have."""
    counts = [pace.total for pace in paces if pace.total]
    plan = next(iter(surveys.values())).live.plan
    last, least = plan.spec.gate.steps, least_seconds(plan.workload)
    if not last and len(counts) < len(paces):
        pace = max(pace.seconds for pace in paces)
        costs = [survey.launch.costs for survey in surveys.values()]
        start = max(each.get("startup", 0) - each.get("compile", 0) for each in costs)
        # As long as the start, which would otherwise be most of what is paid for.
        wanted = max(_USUAL_STEPS, min(max(least, start), _MOST_SECONDS) / pace)
        if fed_ahead:
            wanted = max(wanted, min(_STEPS_IF_FED_AHEAD, max(_SECONDS_IF_FED_AHEAD, 2 * start) / pace))
        affordable = (seconds / (2 * (ENOUGH_PAIRS + 1)) - start) / pace
        last = _two_digits(max(_LEAST_STEPS, min(wanted, max(affordable, 1 / pace))))
    return last, min([*counts, last] if last else counts)


def _two_digits(number: float) -> int:
    return int(float(f"{number:.2g}"))


def _with_work(plans: dict[Arm, TimingPlan], steps: Mapping[Arm, FunctionCalls]) -> dict[Arm, TimingPlan]:
    if len(steps) < len(ARMS) or not (work := compare_work(steps["baseline"], steps["candidate"])):
        return plans
    return {
        arm: plan.model_copy(update={"batch": getattr(work, arm), "remarks": (*plan.remarks, work.remark)})
        for arm, plan in plans.items()
    }


def _step_remarks(steps: Mapping[Arm, FunctionCalls]) -> list[str]:
    """Say which function was taken for the step, and which output for the loss."""
    first, *others = steps.values()
    if first["name"] == TIMED_CALLABLE:
        return []
    place = first["key"].partition("@")[2]
    taken = f"{first['name']} ({place})" if place.split(":")[0] not in ("", "_jit.py") else first["name"]
    if others and others[0]["name"] != first["name"]:
        taken += f" in the baseline, and of {others[0]['name']} in the candidate"
    remarks = [f"A step is a call of {taken}, with all the time until the next. workload.step_function names another."]
    if not all(map(is_likely, steps.values())):
        remarks.append("That function takes no gradient. If the program goes on to train, name its step.")
    if all(step["loss"] is not None for step in steps.values()):
        remarks.append(f"The loss is its output{first['loss']}.")
    else:
        remarks.append("None of its outputs is clearly the loss, so they are only checked for NaN.")
    return remarks


def _length_remarks(surveys: Surveys, last: int | None) -> list[str]:
    plan = next(iter(surveys.values())).live.plan
    if last in (None, plan.spec.gate.steps) or plan.framework.name == "function":
        return []
    return [f"A launch is ended after {last:,} steps, so nothing later is seen. gate.steps sets another number."]


def _fed_ahead_remark(turn: int) -> str:
    return (
        f"Other threads or processes work beside the steps, so a turn has {turn:,} of them. If they fill an input "
        f"buffer, each batch that it holds can hide {1 / turn:.1%} of a slower input pipeline."
    )
