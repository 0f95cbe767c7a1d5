"""Runs an arm's survey launch, and gathers what it shows."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.agent.watch.messages import FunctionCalls
from paceline.launch.launcher import Launcher
from paceline.launch.live import LiveLaunch, RankState
from paceline.launch.watching.choice import find_step, processes
from paceline.logs.steps import parse_lines
from paceline.records.base import Arm, Say
from paceline.records.launch import Launch
from paceline.records.steps import Step

_EXPLAIN_AFTER_SECONDS = 60
_WITHOUT_SITE = ("-I", "-E", "-S")


@dataclass(frozen=True)
class ArmSurvey:
    """A survey launch that has ended: its record, and all that its processes reported."""

    launch: Launch
    live: LiveLaunch

    @property
    def ended(self) -> bool:
        """Whether the program came to its own end."""
        return not self.live.completed

    @property
    def logging_rank(self) -> RankState:
        return max(self.live.ranks, key=lambda rank: rank.steps)

    def logged_steps(self) -> tuple[Step, ...]:
        return parse_lines(self.logging_rank.lines, self.live.plan.formats, self.logging_rank.line_times).steps

    def all_ranks_can_park_at_lines(self) -> bool:
        return all(rank.ticks for rank in self.live.ranks)

    def callers(self, step: FunctionCalls) -> list[int]:
        """Count, for each rank, the processes that were calling the step at the same time."""
        return [
            sum(
                function["key"] == step["key"] and (len(rank.surveys) == 1 or _overlap(function, step))
                for report in rank.surveys.values()
                for function in report["functions"]
            )
            for rank in self.live.ranks
        ]

    def seconds_after(self, step: FunctionCalls) -> float:
        """Return for how long the program went on after its last step."""
        return max(report["seconds"] for report in processes(self.live)) - step["last"]

    def functions(self) -> list[FunctionCalls]:
        return [function for report in processes(self.live) for function in report["functions"]]


Surveys = Mapping[Arm, ArmSurvey]


def why_no_step(live: LiveLaunch) -> str:
    """Say why no step was found."""
    reports = list(processes(live))
    if not reports:
        if flags := [word for word in live.plan.workload.command if word in _WITHOUT_SITE]:
            return f"the hook could not attach, as Python's {flags[0]} keeps it out"
        return (
            "the hook could not attach: the command starts no Python of 3.10 or newer, or one with -I, -E, -S or "
            "a PYTHONPATH of its own"
        )
    if problem := next((report["problem"] for report in reports if report["problem"]), None):
        return f"the hook could not attach, as {problem}"
    if not any(report["has_jax"] for report in reports):
        return "it does not use JAX, and logs no steps in a known format"
    return "no jitted function recurs enough to be its step"


def run_survey(launcher: Launcher, arm: Arm, pair: int, say: Say, seconds: float = math.inf) -> ArmSurvey:
    """Run a survey, and end it if it shows no step in so many `seconds`. A long wait is explained."""
    live = launcher.start(arm, pair)

    def lacks_step_after(limit: float) -> bool:
        launcher.wait(lambda: not live.alive or time.monotonic() > live.started + limit)
        return bool(live.alive) and not live.failure and not find_step(live) and live.step is None

    if seconds > _EXPLAIN_AFTER_SECONDS and lacks_step_after(_EXPLAIN_AFTER_SECONDS):
        say(f"The {arm} has shown no step yet: {why_no_step(live)}. Without one, it must end by itself.")
    if lacks_step_after(seconds):
        live.completed = True
    return ArmSurvey(launcher.finish(live), live)


def _overlap(first: FunctionCalls, second: FunctionCalls) -> bool:
    return first["first"] <= second["last"] and second["first"] <= first["last"]
