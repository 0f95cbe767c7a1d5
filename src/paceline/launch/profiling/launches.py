"""Runs launches that are never scored, in which the hook samples the host and traces the devices."""

from collections.abc import Sequence

from paceline.agent.protocol import Profiling
from paceline.launch.launcher import Launcher
from paceline.launch.live import LiveLaunch
from paceline.launch.plan import switches_images
from paceline.launch.profiling.schedule import STEPS_BEFORE_TRACE, TurnSchedule
from paceline.launch.turns import lack_of_memory
from paceline.launch.watching.timing import apply_timing
from paceline.records.base import Arm
from paceline.records.launch import Launch


def run_profiled(
    launcher: Launcher, arms: Sequence[Arm], schedule: TurnSchedule, *, traced_ranks: int, start_together: bool = False
) -> list[Launch]:
    """Launch each arm once. If both fit in memory they take turns, so that they meet the same noise."""
    for arm in arms:
        if schedule.turns and (timing := launcher.plans[arm].timing):
            changes = {"first_laps": schedule.lap, "lap": schedule.lap, "steps": None}
            apply_timing(launcher, {arm: timing.model_copy(update=changes)})
    profiling = Profiling(turns=len(schedule.turns), traced_turns=len(schedule.traced), traced_ranks=traced_ranks)
    waiting, launches = list(arms), []

    def start() -> LiveLaunch:
        return launcher.start(waiting.pop(0), 0, steps=schedule.before or None, profiling=profiling)

    while waiting:
        live = [start() for _ in range(len(waiting) if start_together and not switches_images(launcher.plans) else 1)]
        _wait(launcher, live)
        if waiting and _has_room_beside(launcher, live[0]):
            live.append(start())
            _wait(launcher, live)
        for turn, steps in enumerate(schedule.turns):
            # AB, BA, AB...: a steady drift then falls on both alike.
            for launch in live[::-1] if turn % 2 else live:
                if launch.alive and not any(each.failure for each in live):
                    launcher.allow(launch, steps)
                    _wait(launcher, live)
        for launch in live:
            launcher.stop(launch, "it had been profiled")
        launches += [launcher.finish(launch) for launch in live]
    return launches


def can_park(launches: Sequence[Launch]) -> bool:
    """Tell whether launches like these can be run in turns, and have steps enough to be traced."""
    if timing := launches[0].timing:
        return timing.turn > 0
    is_hooked = all(rank.witness == "hook" for launch in launches for rank in launch.evidence)
    return is_hooked and all(len(launch.steps) > STEPS_BEFORE_TRACE + 1 for launch in launches)


def _wait(launcher: Launcher, live: Sequence[LiveLaunch]) -> None:
    launcher.wait(lambda: any(each.failure for each in live) or not any(each.running for each in live))


def _has_room_beside(launcher: Launcher, first: LiveLaunch) -> bool:
    if first.plan.spec.gate.turns == "off" or not all(rank.parked and not rank.exit for rank in first.ranks):
        return False
    return (
        not first.failure and not switches_images(launcher.plans) and not lack_of_memory(launcher.nodes, [first, first])
    )
