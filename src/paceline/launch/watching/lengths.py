"""Chooses how many steps a watched launch has, and how many of them make a lap."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paceline.agent.watch.messages import WARM_UP_LAPS, FunctionCalls
from paceline.launch.watching.choice import least_seconds
from paceline.launch.watching.survey import ArmSurvey, Surveys
from paceline.records.base import Arm
from paceline.spec.model import FEWEST_STEPS
from paceline.stats.decision import ENOUGH_PAIRS

# What a launch should have where the budget has room, and what it has in any case.
_USUAL_STEPS, _LEAST_STEPS, _MOST_SECONDS = 30, 12, 60
# Work that is done ahead hides the less, the longer a lap or a turn is.
_STEPS_IF_AHEAD, _SECONDS_IF_AHEAD = 400, 12
# A lap is long against the cost of ending it, and a launch has at least so many if it has the steps.
_LAP_SECONDS, _USUAL_LAPS, _MOST_LAPS = 0.05, 24, 200
# Ending a lap may expose one pause of the host's that queued steps would have hidden. So a lap is as long as so many
# pauses, as long as that leaves a few laps.
_PAUSES_IN_A_LAP, _FEWEST_LAPS = 50, 4
_LONGEST_PERIOD = 64
# Arms that end within so many steps of each other differ in a call to warm up, and not in their training.
_STRAY_STEPS = 3


class Pace(NamedTuple):
    """One arm's steps in its survey."""

    seconds: float
    # None unless the program came to its end.
    total: int | None


class Length(NamedTuple):
    steps: int
    # Whether launches are ended after them, or end by themselves.
    is_cut: bool

    @property
    def last_step(self) -> int | None:
        return self.steps if self.is_cut else None


def choose_length(surveys: Surveys, paces: Sequence[Pace], seconds: float, *, works_ahead: bool) -> Length:
    """Choose the steps of a launch, for a gate that has so many `seconds` left."""
    plan = next(iter(surveys.values())).live.plan
    totals = [pace.total for pace in paces if pace.total]
    if plan.spec.gate.steps and plan.spec.gate.steps <= max(totals, default=math.inf):
        return Length(plan.spec.gate.steps, is_cut=True)
    if len(totals) == len(paces):
        if 0 < max(totals) - min(totals) <= _STRAY_STEPS and min(totals) > FEWEST_STEPS:
            return Length(min(totals) - 1, is_cut=True)
        return Length(min(totals), is_cut=False)
    if plan.spec.gate.steps:
        return Length(plan.spec.gate.steps, is_cut=True)
    pace = max(pace.seconds for pace in paces)
    costs = [survey.launch.costs for survey in surveys.values()]
    start = max(each.get("startup", 0) - each.get("compile", 0) for each in costs)
    # As long as the start, which would otherwise be most of what is paid for.
    wanted = max(_USUAL_STEPS, min(max(least_seconds(plan.workload), start), _MOST_SECONDS) / pace)
    if works_ahead:
        wanted = max(wanted, min(_STEPS_IF_AHEAD, max(_SECONDS_IF_AHEAD, 2 * start) / pace))
    affordable = max(1, seconds / (2 * (ENOUGH_PAIRS + 1)) - start) / pace
    steps = max(_LEAST_STEPS, min(wanted, affordable))
    return Length(int(float(f"{steps:.2g}")), is_cut=True)


def choose_laps(surveys: Surveys, steps: Mapping[Arm, FunctionCalls], length: Length) -> tuple[int, int]:
    """Return how many calls make a lap: during the warm-up, and after it."""
    pace = max(1e-8, *(step["pace"] for step in steps.values()))
    # A program that is to be cut may still end by itself, a little after its survey did.
    count = min(length.steps, 2 * max(step["calls"] for step in steps.values()))
    short = max(1, min(round(_LAP_SECONDS / pace), count // _USUAL_LAPS), length.steps // _MOST_LAPS)
    period = max(_period(surveys[arm], step) for arm, step in steps.items())
    if count // period >= FEWEST_STEPS:
        short = period * max(1, short // period)
    # The warm-up holds one whole round, with the compiling of all that is in it.
    first = max(short, math.ceil(period / (WARM_UP_LAPS - 1)) if count >= _FEWEST_LAPS * period + FEWEST_STEPS else 1)
    pause = max(step["hidden_pause"] for step in steps.values())
    after_warm_up = length.steps - 1 - (WARM_UP_LAPS - 1) * first
    longest = after_warm_up // (_FEWEST_LAPS if length.is_cut else _FEWEST_LAPS + 1)
    wanted = min(round(_PAUSES_IN_A_LAP * pause / pace), longest)
    # In whole rounds, as `short` is.
    return first, max(short, wanted - wanted % short)


def calls_to_each(step: FunctionCalls, other: FunctionCalls) -> int | None:
    """Return how many calls of the step come to each of another function's, if that is a small whole number."""
    period = round(step["calls"] / other["calls"])
    is_regular = other["calls"] >= FEWEST_STEPS and abs(step["calls"] - period * other["calls"]) <= period
    return period if is_regular and 1 <= period <= _LONGEST_PERIOD else None


def _period(survey: ArmSurvey, step: FunctionCalls) -> int:
    """Return after how many calls the loop repeats itself, as when an update follows accumulated gradients."""
    periods = (calls_to_each(step, other) or 1 for other in survey.functions())
    return min((period for period in periods if period > 1), default=1)
