"""Chooses the step among the jitted functions of a survey, and says when a survey has seen enough.

Any function that the main loop calls once a round is a true clock, since all time between its calls counts. What must
not happen is to take a loop that comes before training, and to end the program there.
"""

import re
from collections.abc import Iterator, Sequence

from paceline.agent.protocol import TIMED_CALLABLE, FunctionCalls, HookSurvey
from paceline.launch.live import LiveLaunch, RankState
from paceline.spec.model import FEWEST_STEPS
from paceline.spec.workload import Workload

# For how long a function must have recurred before a survey is ended: if it looks like the step, if nothing speaks for
# or against it, and if it looks like what precedes training.
_IF_LIKELY, _IF_UNSURE, _IF_UNLIKELY = 3, 10, 60
_IF_A_CALLABLE = 1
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
    return _IF_A_CALLABLE if workload.framework == "function" else _IF_LIKELY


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
    return now - function["last"] > max(_IF_UNLIKELY if function["trains"] else 1, 3 * function["pace"])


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
    named, most_steps = named_step(live.plan.workload), live.plan.spec.gate.steps
    logging = (rank for rank in live.ranks if rank.steps >= FEWEST_STEPS and rank.line_times)
    if named == NO_STEP:
        return False
    if not named and any(map(_has_logged_enough, logging)):
        return True
    if not (step := find_step(live)):
        return _never_called(live)
    # The hook holds the process there.
    called = (function for report in processes(live) for function in report["functions"])
    if any(each["calls"] == most_steps and (each["name"] == named if named else each["trains"]) for each in called):
        return True
    seconds = least_seconds(live.plan.workload)
    if not named and not is_likely(step):
        seconds = _IF_UNLIKELY if _UNLIKELY.search(step["name"]) else _IF_UNSURE
        seconds = min(seconds, max(_IF_LIKELY, round(live.plan.spec.gate.budget / 12)))
    return steady_seconds(step) >= seconds


def _has_logged_enough(rank: RankState) -> bool:
    # Lines that come in bursts show no pace.
    return rank.steps * rank.line_pace() >= _IF_LIKELY or rank.line_times[-1] - (rank.startup or 0) >= _IF_UNSURE


def _never_called(live: LiveLaunch) -> bool:
    """Tell whether another function has been training for so long that the one the user named will not come."""
    limit = min(_IF_UNLIKELY, live.plan.spec.gate.budget / 12)
    others = candidates(list(processes(live)), ended=False)
    name = live.plan.workload.step_function
    is_called = any(each["name"] == name for report in processes(live) for each in report["functions"])
    return bool(name and others) and not is_called and steady_seconds(others[0]) >= limit
