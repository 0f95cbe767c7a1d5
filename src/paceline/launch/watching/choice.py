"""Chooses the step among the jitted functions of a survey, and says when a survey has seen enough.

Any function that the main loop calls once a round is a true clock, since all time between its calls counts. What must
not happen is to take a loop that comes before training, and to end the program there.
"""

import re
from collections.abc import Iterator, Sequence

from paceline.agent.watch.messages import TIMED_CALLABLE, FunctionCalls, HookSurvey
from paceline.launch.live import LiveLaunch, RankState
from paceline.spec.model import FEWEST_STEPS
from paceline.spec.workload import Workload

# For how long a function must have recurred before a survey is ended: if it trains, if nothing speaks for or against
# it, and if it looks like what precedes training. No such wait takes over a twelfth of the budget.
_IF_TRAINING, _IF_UNSURE, _IF_UNLIKELY = 3, 10, 60
_IF_A_CALLABLE, _BUDGET_SHARE = 1, 1 / 12
# Training may pause for so long, to evaluate, before the program is taken to have left it.
_LONGEST_PAUSE = 60
_LIKELY = re.compile(r"train|step|update", re.I)
_UNLIKELY = re.compile(r"eval|valid|test|init|prep|load|token|data|batch|augment|stat|warm|calibr", re.I)
# Of the device time of the function that has most, the share that one with a likelier name needs to be preferred.
_SHARE = 0.1
# As `step_function`, this asks for the wall time.
NO_STEP = "none"


def named_step(workload: Workload) -> str | None:
    """Return the name of the function that is to be the step, if that is not left to the survey."""
    return TIMED_CALLABLE if workload.framework == "function" else workload.step_function


def least_seconds(workload: Workload) -> int:
    """Return for how long a survey, and then each launch, steps at least. A bare callable has no phases to show."""
    return _IF_A_CALLABLE if workload.framework == "function" else _IF_TRAINING


def is_likely(function: FunctionCalls) -> bool:
    """Tell whether a function looks like a training step, by its gradient or its name."""
    name = function["name"]
    return function["trains"] or name == TIMED_CALLABLE or bool(_LIKELY.search(name) and not _UNLIKELY.search(name))


def device_seconds(function: FunctionCalls) -> float:
    return function["calls"] * function["seconds"]


def steady_seconds(function: FunctionCalls) -> float:
    """Return for how long a function has recurred, without the compiling in its first calls."""
    return min(function["calls"] * function["pace"], function["last"] - function["first"])


def processes(live: LiveLaunch) -> Iterator[HookSurvey]:
    """Yield the latest report of each Python process of a launch."""
    for rank in live.ranks:
        yield from rank.surveys.values()


def candidates(reports: Sequence[HookSurvey], *, ended: bool) -> list[FunctionCalls]:
    """List the functions that may be the step, the best first. Of a program that goes on, none that it has left."""
    recurring = [
        function
        for report in reports
        for function in report["functions"]
        if function["calls"] >= FEWEST_STEPS and (ended or not _is_left(function, now=report["seconds"]))
    ]
    most = max(map(device_seconds, recurring), default=0)

    def merit(function: FunctionCalls) -> tuple[bool, bool, float]:
        matters = device_seconds(function) >= _SHARE * most
        return function["trains"], matters and is_likely(function), device_seconds(function)

    return sorted(recurring, key=merit, reverse=True)


def _is_left(function: FunctionCalls, *, now: float) -> bool:
    """Tell whether the program has gone on to something else. Training may pause for a long evaluation."""
    return now - function["last"] > max(_LONGEST_PAUSE if function["trains"] else 1, 3 * function["pace"])


def find_step(live: LiveLaunch, *, prefer: str | None = None) -> FunctionCalls | None:
    """Return the function that the user named, or else the one named `prefer` if it will do, or else the best."""
    reports = list(processes(live))
    if name := named_step(live.plan.workload):
        return next((each for each in candidates(reports, ended=True) if each["name"] == name), None)
    found = candidates(reports, ended=not (live.alive or live.completed))
    for function in found:
        as_good = function["trains"] >= found[0]["trains"]
        if function["name"] == prefer and as_good and device_seconds(function) >= _SHARE * device_seconds(found[0]):
            return function
    return found[0] if found else None


def has_seen_enough(live: LiveLaunch) -> bool:
    """Tell whether a survey that is running can be ended."""
    named, reports = named_step(live.plan.workload), list(processes(live))
    if named == NO_STEP:
        return False
    if any(report["still"] for report in reports) or (not named and any(map(_has_logged_enough, live.ranks))):
        return True
    if not (step := find_step(live)):
        return _never_called(live, reports)
    if named or step["trains"] or ("train" in step["name"].lower() and is_likely(step)):
        return steady_seconds(step) >= least_seconds(live.plan.workload)
    more_to_come = _UNLIKELY.search(step["name"]) or any(report["has_more"] for report in reports)
    return steady_seconds(step) >= _within_budget(live, _IF_UNLIKELY if more_to_come else _IF_UNSURE)


def _within_budget(live: LiveLaunch, seconds: float) -> float:
    return min(seconds, max(_IF_TRAINING, _BUDGET_SHARE * live.plan.spec.gate.budget))


def _has_logged_enough(rank: RankState) -> bool:
    if len(rank.line_times) < FEWEST_STEPS or not rank.steps or (rank.steps < FEWEST_STEPS and not rank.counts_anew):
        return False
    # Lines that come in bursts show no pace.
    return rank.steps * rank.line_pace() >= _IF_TRAINING or rank.line_times[-1] - (rank.startup or 0) >= _IF_UNSURE


def _never_called(live: LiveLaunch, reports: Sequence[HookSurvey]) -> bool:
    """Tell whether another function has been recurring for so long that the one the user named will not come."""
    name, others = live.plan.workload.step_function, candidates(reports, ended=False)
    is_called = any(each["name"] == name for report in reports for each in report["functions"])
    return bool(name and others) and not is_called and steady_seconds(others[0]) >= _within_budget(live, _IF_UNLIKELY)
