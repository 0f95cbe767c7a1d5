"""Measuring what parts, stages and whole steps take."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from paceline.pipeline import graph
from paceline.pipeline.arrays import Tree
from paceline.pipeline.executor import Dispatch
from paceline.pipeline.parts import Parts
from paceline.pipeline.schedules import Op, Schedule
from paceline.pipeline.simulator import Cost, Span
from paceline.pipeline.stage import Stage, StageOutput, Values

_REPEATS = 5
_PHASES = (graph.FORWARD, graph.BACKWARD, graph.WEIGHTS)


def time_parts(parts: Parts, mesh: Mesh) -> list[Cost]:
    """Time each part alone, on zeros. Parts that trace alike, as a model's layers do, are timed once."""
    stages = [parts.stage(range(number, number + 1), mesh, split=True) for number in range(len(parts))]
    keys = [(s.first, str(jax.make_jaxpr(s.function)(s.params, s.x, s.targets))) for s in stages]
    costs = {key: _time_stage(stage) for key, stage in dict(zip(keys, stages, strict=True)).items()}
    return [costs[key] for key in keys]


def _time_stage(stage: Stage) -> Cost:
    like = (stage.params, stage.x, stage.targets if stage.last else stage.received_back)
    places = jax.tree.map(lambda leaf: leaf.sharding, like)
    params, x, dy = jax.jit(lambda: jax.tree.map(jnp.zeros_like, like), out_shardings=places)()
    shared, totals = stage.prepare(params)
    seconds = np.zeros((_REPEATS, len(_PHASES)))
    for repeat in range(_REPEATS):
        own = stage.receive_forward(jax.tree.leaves(x)) | stage.receive_backward(jax.tree.leaves(dy))
        for at, phase in enumerate(_PHASES):
            began = time.perf_counter()
            totals = _ready(stage.run(phase, phase, shared, own, totals)).totals
            seconds[repeat, at] = time.perf_counter() - began
    return Cost(*seconds.min(axis=0).tolist(), stage.activation_bytes)  # type: ignore[call-arg, unused-ignore]


def _ready(tree: Tree) -> Any:
    return jax.block_until_ready(tree)  # type: ignore[no-untyped-call, unused-ignore]


class SerialTimer:
    """An Observer that times each dispatch from when its inputs are there, with nothing else running here."""

    def __init__(self) -> None:
        self._seconds: defaultdict[tuple[int, int, int], list[float]] = defaultdict(list)

    def __call__(self, dispatch: Dispatch, reads: Values, start: Callable[[], StageOutput]) -> StageOutput:
        _ready(reads)
        began = time.perf_counter()
        output: StageOutput = _ready(start())
        self._seconds[dispatch.ops[0].stage, dispatch.first, dispatch.last].append(time.perf_counter() - began)
        return output

    def costs(self, stages: int) -> Any:
        """Seconds by stage and phase. A program of several phases is shared evenly among those not seen alone."""
        seconds = np.zeros((stages, len(_PHASES)))
        for stage, first, last in sorted(self._seconds, key=lambda key: key[2] - key[1]):
            own = seconds[stage, first - 1 : last]
            if unknown := np.sum(own == 0):
                own[own == 0] = max(0, median(self._seconds[stage, first, last]) - own.sum()) / unknown
        return seconds


class AsyncTimer:
    """An Observer that notes when each dispatch ends, from a thread for each rank, and so holds nothing up."""

    def __init__(self, schedule: Schedule) -> None:
        self._ranks, self._zero = schedule.ranks, time.perf_counter()
        self._threads: defaultdict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._times: dict[Dispatch, tuple[float, Future[float]]] = {}

    def __call__(self, dispatch: Dispatch, reads: Values, start: Callable[[], StageOutput]) -> StageOutput:
        queued, output = self._now(), start()
        thread = self._threads[self._ranks[dispatch.ops[0].stage]]
        self._times[dispatch] = queued, thread.submit(self._now, output.token)
        return output

    def times(self, dispatches: Sequence[Dispatch]) -> Any:
        """When each dispatch was queued and when it ended, or zeros for another process's."""
        for thread in self._threads.values():
            thread.shutdown()
        known = {dispatch: (queued, ended.result()) for dispatch, (queued, ended) in self._times.items()}
        return np.array([known.get(dispatch, (0, 0)) for dispatch in dispatches], float)

    def _now(self, after: Tree = None) -> float:
        _ready(after)
        return time.perf_counter() - self._zero


def measured_spans(schedule: Schedule, dispatches: Sequence[Dispatch], times: Any) -> Iterator[Span]:
    """Infer spans from an AsyncTimer's ends: a dispatch starts once it is queued, its rank free and its input made."""
    free = [0.0] * len(schedule.orders)
    ends: dict[Op | None, float] = {None: 0.0}
    for dispatch, (queued, ended) in zip(dispatches, (times - times[0, 0]).tolist(), strict=True):
        rank = schedule.ranks[dispatch.ops[0].stage]
        start = max(free[rank], min(ended, max(queued, ends[schedule.needs(dispatch.ops[0])])))
        free[rank] = ended = max(start, ended)
        for op in dispatch.ops:
            end = ended if op == dispatch.ops[-1] else start + (ended - start) / (dispatch.last - dispatch.first + 1)
            yield Span(rank, op, start, end)
            start = ends[op] = end
