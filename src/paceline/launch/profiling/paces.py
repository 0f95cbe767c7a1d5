"""Condenses what a launch's ranks reported into one small record for each node, by which nodes are compared."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from paceline.agent.waiting.activity import Activity, Window
from paceline.launch.live import LiveLaunch, RankState
from paceline.records.fleet.pace import HostActivity, NodePace
from paceline.records.steps import Step
from paceline.stats.pace import MOST_STRETCHES, pace_of_steps


class PaceCollector:
    """Is given each process's steps in turn, and keeps the summary of each node's slowest."""

    def __init__(self, live: LiveLaunch) -> None:
        self._live, self._cluster = live, live.plan.spec.cluster
        self._slowest: dict[int, NodePace] = {}

    def add(self, rank: RankState, steps: Sequence[Step]) -> None:
        if self._cluster.nodes > 1:
            node = self._node_of(rank)
            pace = pace_of_steps(node, rank.slot.machine.host, steps)
            self._slowest[node] = max(self._slowest.get(node, pace), pace, key=lambda each: _mean(each.step_costs))

    def paces(self) -> tuple[NodePace, ...]:
        """Return every node's pace, or nothing if there is nothing to compare."""
        hosts = {self._node_of(rank): rank.slot.machine.host for rank in self._live.ranks}
        busiest: dict[int, HostActivity] = {}
        for rank, activity in _host_activities(self._live.ranks):
            node = self._node_of(rank)
            busiest[node] = max(busiest.get(node, activity), activity, key=_own_time)
        if len(hosts) < 2 or not (busiest or any(pace.step_costs for pace in self._slowest.values())):
            return ()
        paces = (self._slowest.get(node) or NodePace(node=node, host=host) for node, host in hosts.items())
        return tuple(pace.model_copy(update={"activity": busiest.get(pace.node)}) for pace in paces)

    def _node_of(self, rank: RankState) -> int:
        return rank.slot.rank * self._cluster.nodes // len(self._live.ranks)


def _host_activities(ranks: Sequence[RankState]) -> Iterable[tuple[RankState, HostActivity]]:
    """Cut each rank's windows to the time in which all were at their steady steps, in equally many stretches."""
    measured = [(rank, rank.exit["activity"]) for rank in ranks if rank.exit and rank.exit["activity"]]
    if not (spans := [activity["steady"] for _, activity in measured if activity["steady"]]):
        return ()
    first, last = max(span[0] for span in spans), min(span[1] for span in spans)
    kept = [
        [each[2:] for each in activity["windows"] if first <= each[0] and each[1] <= last] for _, activity in measured
    ]
    if not (stretches := min(MOST_STRETCHES, *map(len, kept))):
        return ()
    return (
        (rank, _shares(activity, windows, stretches)) for (rank, activity), windows in zip(measured, kept, strict=True)
    )


def _shares(activity: Activity, windows: Sequence[Sequence[float]], stretches: int) -> HostActivity:
    joined = [Window(*part.sum(0).tolist()) for part in np.array_split(np.array(windows), stretches)]

    def series(field: str) -> tuple[float, ...]:
        return tuple(round(getattr(window, field) / max(window.seconds, 1e-3), 3) for window in joined)

    whole = Window(*np.sum(windows, 0).tolist())
    return HostActivity(
        stopped=series("stopped"),
        sleeping=series("sleeping"),
        main_thread=series("main"),
        other_threads=series("workers"),
        queued=series("queued"),
        quota=activity["quota"],
        throttled=round(whole.throttled / whole.periods, 3) if whole.periods > 0 else 0,
        cores=round((whole.main + whole.workers + whole.network) / max(whole.seconds, 1e-3), 3),
    )


def _own_time(activity: HostActivity) -> float:
    return sum(map(_mean, (activity.stopped, activity.sleeping, activity.main_thread, activity.other_threads)))


def _mean(series: Sequence[float]) -> float:
    return fmean(series) if series else 0
