"""Predicting a schedule's time and memory from its stages' costs, and choosing the best. Imports no JAX."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from paceline.pipeline.schedules import BACKWARD, FORWARD, SCHEDULES, Op, PipelineError, Schedule, make_schedule


class Cost(NamedTuple):
    """The time and memory of one microbatch in one stage. A whole backward pass takes `backward` plus `weights`."""

    forward: float = 1.0
    backward: float = 1.0
    weights: float = 1.0
    # What the stage keeps between its forward and backward pass.
    activations: float = 1.0

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + self.weights


class Span(NamedTuple):
    rank: int
    op: Op
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """One step's spans in the order of their starts, and the most activations that each rank held, in Cost's unit."""

    spans: tuple[Span, ...]
    peak_activations: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return max(span.end for span in self.spans)

    @property
    def bubble(self) -> float:
        """The share of all ranks' time in which they wait."""
        busy = sum(span.end - span.start for span in self.spans)
        return 1 - busy / (self.seconds * len(self.peak_activations)) if busy else 0.0

    def rows(self) -> list[tuple[int, str, int, int, float, float]]:
        """Each span as rank, kind, stage, microbatch, start and end."""
        return [(rank, *op, start, end) for rank, op, start, end in self.spans]


def simulate(schedule: Schedule, costs: Sequence[Cost] | None = None, *, transfer: float = 0) -> Timeline:
    """Predict a step from each stage's cost. A transfer between ranks delays its receiver, and keeps no rank busy."""
    costs = costs or [Cost()] * len(schedule.ranks)
    if len(costs) != len(schedule.ranks):
        raise PipelineError(f"{schedule.name} has {len(schedule.ranks)} stages, not {len(costs)}. Give each a cost.")
    free, held, peaks = ([0.0] * len(schedule.orders) for _ in range(3))
    spans: dict[Op, Span] = {}
    for op in schedule.sequence:
        rank, cost = schedule.ranks[op.stage], costs[op.stage]
        start = free[rank]
        if needed := schedule.needs(op):
            delay = transfer if spans[needed].rank != rank else 0
            start = max(start, spans[needed].end + delay)
        free[rank] = start + getattr(cost, op.kind)
        with_weights = op.kind == BACKWARD and not schedule.is_split(op)
        if with_weights:
            free[rank] += cost.weights
        spans[op] = Span(rank, op, start, free[rank])
        if op.kind == FORWARD:
            held[rank] += cost.activations
        elif with_weights or op.kind != BACKWARD:
            held[rank] -= cost.activations
        peaks[rank] = max(peaks[rank], held[rank])
    return Timeline(tuple(sorted(spans.values(), key=lambda span: span.start)), tuple(peaks))


def stage_slices(split: Iterable[int]) -> list[slice]:
    """Each stage's slice of the parts. `split` is how many consecutive parts each stage has."""
    return [slice(*ends) for ends in pairwise([0, *accumulate(split)])]


def balance(seconds: Sequence[float], stages: int) -> tuple[int, ...]:
    """The split whose stages are most alike, by the sum of their squares."""
    totals = [0.0, *accumulate(seconds)]
    # By how many parts they cover: the best stages so far.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (score + (totals[end] - totals[start]) ** 2, (*split, end - start))
                for start, (score, split) in best.items()
                if start < end
            )
            for end in range(stage, len(seconds) - stages + stage + 1)
        }
    return best[len(seconds)][1]


def choose(
    parts: Sequence[Cost], ranks: int, microbatches: int, *, overhead: float = 0, max_activations: float | None = None
) -> tuple[Schedule, tuple[int, ...]]:
    """The fastest schedule and split. Within 1% of it, the one that holds least. Each op costs `overhead` more."""
    plans = []
    for name in SCHEDULES:
        with suppress(PipelineError):  # It does not suit these numbers.
            if len((schedule := make_schedule(name, ranks, microbatches)).ranks) <= len(parts):
                plans.append((schedule, *_best_split(schedule, parts, overhead)))
    least = min(max(timeline.peak_activations) for *_, timeline in plans)
    if max_activations is not None and least > max_activations:
        raise PipelineError(
            f"Every schedule holds at least {least:,.0f} bytes of activations on some rank, and max_activations is "
            f"{max_activations:,.0f}. Use more microbatches, or jax.checkpoint in the stages."
        )
    plans = [plan for plan in plans if max_activations is None or max(plan[2].peak_activations) <= max_activations]
    fastest = min(timeline.seconds for *_, timeline in plans)
    near = [plan for plan in plans if plan[2].seconds <= 1.01 * fastest]
    return min(near, key=lambda plan: max(plan[2].peak_activations))[:2]


def _best_split(schedule: Schedule, parts: Sequence[Cost], overhead: float) -> tuple[tuple[int, ...], Timeline]:
    """From the balanced split, move one part over one border for as long as that helps."""
    extra = overhead * sum(map(len, schedule.orders)) / (3 * len(schedule.ranks) * schedule.microbatches)

    @cache
    def timeline(split: tuple[int, ...]) -> Timeline:
        totals = (map(sum, zip(*parts[cut], strict=True)) for cut in stage_slices(split))
        costs = [Cost(f + extra, b + extra, w + extra, held) for f, b, w, held in totals]
        return simulate(schedule, costs, transfer=overhead)

    split = balance([part.seconds for part in parts], len(schedule.ranks))
    for _ in range(4):
        moves = [
            (*split[:at], split[at] + by, split[at + 1] - by, *split[at + 2 :])
            for at in range(len(split) - 1)
            for by in (-1, 1)
        ]
        better = min([split, *filter(all, moves)], key=lambda each: timeline(each).seconds)
        if better == split:
            break
        split = better
    return split, timeline(split)
