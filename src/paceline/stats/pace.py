"""Tells which nodes hold the others up, and how: by their step times, or else by what they do while others wait."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, median, median_high, median_low
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.records.fleet.pace import HostActivity, NodePace, Series
from paceline.records.steps import Step
from paceline.stats.outliers import FEWEST_STRETCHES, PeerComparison, Table, compare_with_peers
from paceline.stats.steady import cost, find_dropped, steady_steps

MOST_STRETCHES = 12
# A node is slow if it costs the run at least this share of its time.
_LEAST_LOSS = 0.07
# The CPU time of equal work differs by some percent, with what else the machine runs.
_MORE_CPU = 1.15
# On a crowded machine all ranks queue for a CPU, and some by half as much again as others.
_CROWDED, _MORE_QUEUEING = 0.1, 2.0
# A quota matters if the rank gets under the first share of it or of the others'. The rest are shares of its periods.
_SMALLER_QUOTA, _OFTEN_THROTTLED, _ALWAYS_THROTTLED = 0.9, 0.15, 0.85
# Stops and sleeps have no noise to be told from, and may come as seldom as every second.
_LEAST_STEADINESS = 2

Sign = Literal["steps", "quota", "competitor", "stopped", "sleeping", "queued", "computing", "device", "device-idle"]
# The nodes of one launch, in their order.
Paces = Sequence[NodePace]


class Lag(NamedTuple):
    """One sign that a node is slow, with its figure and its peers'."""

    node: int
    sign: Sign
    own: float
    others: float
    # Whether the program may well give this node more to do: it has rank 0, or a stage of a pipeline.
    is_excused: bool = False


def pace_of_steps(node: int, host: str, steps: Sequence[Step]) -> NodePace:
    """Summarise one rank's steady steps."""
    steady = steady_steps(steps, find_dropped(steps))
    if not (costs := [each for each in map(cost, steady) if each]):
        return NodePace(node=node, host=host)
    first, last, between = steady[0], steady[-1], None
    if first.time is not None and last.time is not None and last.time > first.time and last.step > first.step:
        between = (last.time - first.time) / (last.step - first.step)
    count = min(len(costs), MOST_STRETCHES)
    stretches = (costs[len(costs) * index // count : len(costs) * (index + 1) // count] for index in range(count))
    means = tuple(float(f"{fmean(stretch):.4g}") for stretch in stretches)
    return NodePace(node=node, host=host, step_costs=means, typical_cost=median(costs), seconds_between_steps=between)


def paces_of_logs(steps_by_name: Mapping[str, Sequence[Step]]) -> tuple[NodePace, ...]:
    """Summarise the logs of one job's nodes, if there are several with steps."""
    logs = [(name, steps) for name, steps in steps_by_name.items() if steps]
    return tuple(pace_of_steps(node, *log) for node, log in enumerate(logs)) if len(logs) > 1 else ()


def find_lags(launches: Sequence[Paces], *, equal_work: bool = True) -> list[Lag]:
    """Find the signs of slow nodes in some launches of one program on the same nodes."""
    hosts = _HostTables.of(launches)
    lags = list(hosts.lags(equal_work)) if hosts else []
    by_steps = list(_step_lags(launches, hosts, equal_work))
    # The seconds that a rank logs may hold its wait for the other, and leave out the cause of that.
    if len(launches[0]) == 2 and any(not lag.is_excused for lag in lags):
        by_steps = [lag for lag in by_steps if any(other.node == lag.node for other in lags)]
    return [*by_steps, *lags]


def _step_lags(launches: Sequence[Paces], hosts: "_HostTables | None", equal_work: bool) -> Iterator[Lag]:
    timed = [paces for paces in launches if all(pace.step_costs for pace in paces)]
    if not timed:
        return
    costs = compare_with_peers(np.log(_table(timed, lambda pace: pace.step_costs)))
    typical = compare_with_peers(np.log(_table(timed, lambda pace: (pace.typical_cost or 1,))))
    for node in _where(costs.is_clear & (1 - np.exp(-costs.excess) >= _LEAST_LOSS)):
        if hosts and hosts.is_only_unlucky(node, math.expm1(costs.excess[node])):
            continue
        # Rank 0 pauses now and then to log and save.
        only_pauses = node == 0 and typical.excess[node] < costs.excess[node] / 2
        yield Lag(node, "steps", math.exp(costs.excess[node]), 1, is_excused=only_pauses or not equal_work)


class _HostTables:
    """The hosts' activity by node and stretch, in shares of the typical node's step."""

    @classmethod
    def of(cls, launches: Sequence[Paces]) -> "_HostTables | None":
        sampled = [paces for paces in launches if all(pace.activity for pace in paces)]
        return cls(sampled) if sampled else None

    def __init__(self, launches: Sequence[Paces]) -> None:
        self._latest = [pace.activity for pace in launches[-1] if pace.activity]

        def table(series: Callable[[HostActivity], Series]) -> Table:
            return np.hstack(
                [_table([paces], lambda pace: series(pace.activity)) * _step_lengths(paces) for paces in launches]
            )

        self._stopped, self._sleeping = table(lambda each: each.stopped), table(lambda each: each.sleeping)
        self._workers, self._queued = table(lambda each: each.other_threads), table(lambda each: each.queued)
        self._running = table(lambda each: each.main_thread) + self._workers
        self._queueing = compare_with_peers(self._queued)

    def lags(self, equal_work: bool) -> Iterator[Lag]:
        if self._running.shape[1] >= FEWEST_STRETCHES:
            yield from self._quota_lags()
            yield from (pauses := list(self._pause_lags()))
            yield from self._queue_lags()
            yield from self._computing_lags(equal_work, paused=[lag.node for lag in pauses])

    def is_only_unlucky(self, node: int, excess: float) -> bool:
        """Tell whether steps that are longer by this share come from a crowded machine, on which all ranks queue."""
        return bool(self._queueing.others[node] > _CROWDED and self._queueing.excess[node] > excess / 2)

    def _quota_lags(self) -> Iterator[Lag]:
        quotas = [each.quota or math.inf for each in self._latest]
        usual = sorted(quotas)[len(quotas) // 2]
        for node, each in enumerate(self._latest):
            if not each.quota or each.throttled < _OFTEN_THROTTLED:
                continue
            if each.quota <= _SMALLER_QUOTA * usual:
                yield Lag(node, "quota", each.quota, usual)
            elif each.cores <= _SMALLER_QUOTA * each.quota and self._is_most_throttled(node):
                yield Lag(node, "competitor", each.cores, each.quota)

    def _is_most_throttled(self, node: int) -> bool:
        """Tell whether a node's cgroup is always at its quota, unlike the others', and its rank queues for that."""
        throttled = self._latest[node].throttled
        others = median(each.throttled for index, each in enumerate(self._latest) if index != node)
        queues = self._queueing.is_clear[node] and self._queueing.excess[node] >= _LEAST_LOSS
        return bool(queues and throttled >= max(_ALWAYS_THROTTLED, others + _OFTEN_THROTTLED))

    def _pause_lags(self) -> Iterator[Lag]:
        stopped = compare_with_peers(self._stopped, steadiness=_LEAST_STEADINESS)
        yield from _lags("stopped", stopped, stopped.excess >= _LEAST_LOSS)
        sleeping = compare_with_peers(self._sleeping, steadiness=_LEAST_STEADINESS)
        # A rank that sleeps only while the others work is waiting for them.
        in_all = compare_with_peers(self._sleeping + self._stopped + self._running + self._queued)
        is_cause = (in_all.excess >= sleeping.excess / 2) | self._sleeps_unlike_most()
        yield from _lags("sleeping", sleeping, (sleeping.excess >= _LEAST_LOSS) & is_cause)

    def _sleeps_unlike_most(self) -> NDArray[np.bool_]:
        """Tell a rank that sleeps while the others spin from those that poll while another works: they are more."""
        sleeping = self._sleeping.mean(1)
        if median_high(sleeping) >= _LEAST_LOSS:
            # Of ranks that poll, the one that queues least for a CPU sleeps most.
            sleeping = sleeping + self._queued.mean(1)
        return np.asarray(sleeping >= median_high(sleeping) + _LEAST_LOSS)

    def _queue_lags(self) -> Iterator[Lag]:
        queued, running = self._queueing, compare_with_peers(self._running)
        # A rank that has more to compute queues for longer too.
        expected = queued.others * np.maximum(1, running.own / np.maximum(running.others, 1e-9))
        yield from _lags("queued", queued, queued.own >= _MORE_QUEUEING * expected + _LEAST_LOSS)

    def _computing_lags(self, equal_work: bool, *, paused: list[int]) -> Iterator[Lag]:
        running, workers = compare_with_peers(self._running), compare_with_peers(self._workers)
        # Ranks that spin while they wait are always running or queued, and the luckiest runs most.
        not_waiting = self._running + self._queued
        # They also spin for as long as a slow one is stopped or sleeps.
        not_waiting[paused] += (self._stopped + self._sleeping)[paused]
        busy = compare_with_peers(not_waiting)
        more = running.excess / np.maximum(running.own, 1e-9)
        matters = (more * np.minimum(1, busy.own) >= _LEAST_LOSS) & (busy.excess >= running.excess / 2)
        # Work costs more after a pause, as the caches are cold.
        matters[paused] = False
        # Two of three that spin for the third are both above the mean of their peers.
        usual = np.maximum(running.others, median_low(running.own))
        for lag in _lags("computing", running, matters & (running.own >= _MORE_CPU * usual)):
            # Rank 0 logs in its main thread, and XLA computes in others.
            logs = lag.node == 0 and workers.excess[0] < running.excess[0] / 2
            yield lag._replace(is_excused=logs or not equal_work)


def find_device_lags(paces: Paces) -> list[Lag]:
    """Find the nodes whose traced devices spend less time in collectives than the others', which wait for them."""
    computing_table = _table([paces], lambda pace: pace.traced.computing)
    computing = compare_with_peers(computing_table)
    outside = compare_with_peers(computing_table + _table([paces], lambda pace: pace.traced.idle))
    idling = _lags("device-idle", outside, (outside.excess >= _LEAST_LOSS) & (computing.excess < _LEAST_LOSS))
    slow_devices = _lags("device", computing, computing.excess >= _LEAST_LOSS)
    return [*slow_devices, *(lag._replace(is_excused=lag.node == 0) for lag in idling)]


def _lags(sign: Sign, standing: PeerComparison, matters: NDArray[np.bool_]) -> Iterator[Lag]:
    for node in _where(standing.is_clear & matters):
        yield Lag(node, sign, float(standing.own[node]), float(standing.others[node]))


def _where(chosen: NDArray[np.bool_]) -> list[int]:
    return [int(index) for index in np.flatnonzero(chosen)]


def _table(launches: Sequence[Paces], series: Callable[[Any], Series]) -> Table:
    """Make a row of each node's series, launch after launch. In a launch, all are cut to the shortest."""
    parts = []
    for paces in launches:
        rows = list(map(series, paces))
        shortest = min(map(len, rows))
        parts.append(np.array([row[len(row) - shortest :] for row in rows], float))
    return np.hstack(parts)


def _step_lengths(paces: Paces) -> Table:
    """Return a column of each node's step as a multiple of the typical node's. It is 1 where they step together."""
    lengths = np.array([[pace.seconds_between_steps or math.nan] for pace in paces])
    return np.ones_like(lengths) if np.isnan(lengths).any() else lengths / np.median(lengths)
