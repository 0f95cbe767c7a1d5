"""Gives each moment of a trace to what ran in it, so that the parts add up to the traced time."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.explain.classify import Identity
from paceline.explain.code import Code
from paceline.explain.hlo.program import Frame
from paceline.explain.xplane import Device, Trace, TracedOp
from paceline.records.profile import PART_NAMES, Operation, Part, Profile, RankProfile


@dataclass(frozen=True)
class DeviceTime:
    """Where the time of one device's steps went, turn by turn."""

    rank: RankProfile
    ops: list[TracedOp]
    # The seconds of a step, for each operation and turn, and for each turn.
    seconds: NDArray[np.float64]
    step_seconds: NDArray[np.float64]
    # How often each operation ran in a step.
    runs: NDArray[np.float64]
    # How many steps each turn has.
    steps: list[int]
    # In a step.
    compile_seconds: float
    on_cpu: bool


@dataclass(frozen=True)
class TraceSummary:
    """The traces of one launch: every rank's parts, and all about the slowest."""

    ranks: list[RankProfile]
    slowest: DeviceTime
    paths: list[Path]


def summarise_traces(traces: Iterable[Trace]) -> TraceSummary:
    """Summarise a launch's traces, of which one is in memory at a time."""
    ranks, paths, slowest = [], [], None
    for trace in traces:
        paths.append(trace.path)
        for device in trace.devices:
            time = summarise_device(trace, device)
            ranks.append(time.rank)
            if not slowest or _own_time(time.rank) > _own_time(slowest.rank):
                slowest = time
    assert slowest
    return TraceSummary(ranks, slowest, paths)


def profile_of(summary: TraceSummary, code: Code, waits: Iterable[Operation]) -> Profile:
    time = summary.slowest
    places: dict[Identity, dict[Frame | None, float]] = defaultdict(lambda: defaultdict(float))
    for op, seconds in zip(time.ops, np.average(time.seconds, 1, time.steps).tolist(), strict=True):
        places[op.identity][next(iter(code.own_frames(op.stack)), None)] += seconds
    operations = []
    for (name, part), seconds_at in places.items():
        frame = max(seconds_at, key=seconds_at.__getitem__)
        file, line = (frame.file, frame.line) if frame else (None, None)
        operations.append(Operation(name=name, part=part, seconds=sum(seconds_at.values()), file=file, line=line))
    return Profile(
        steps=sum(time.steps),
        step_seconds=time.rank.step_seconds,
        parts=time.rank.parts,
        hidden_communication=time.rank.hidden_communication,
        slowest_rank=time.rank.rank,
        ranks=tuple(summary.ranks),
        operations=tuple(sorted(operations, key=lambda each: -each.seconds)),
        waits=tuple(waits),
        traces=tuple(summary.paths),
    )


def rank_name(trace: Trace, device: Device) -> str:
    """Name a device for people, such as `rank 3 on node1, GPU:0`."""
    numbered = re.match(r"rank-(\d+)\.", trace.path.name)
    process = f"rank {numbered[1]} on {trace.host}" if numbered else trace.host
    return process if device.name == "CPU" else f"{process}, {device.name}"


def _own_time(rank: RankProfile) -> float:
    """A step's time less waiting, which is greatest on the slowest rank: the others wait for it in collectives."""
    waiting = rank.parts["exposed_communication"]
    return rank.step_seconds - (waiting or rank.parts["idle"])


def summarise_device(trace: Trace, device: Device) -> DeviceTime:
    """Share out one device's traced time among its operations."""
    moments, at = np.unique(np.concatenate([device.start, device.end]), return_inverse=True)
    (first, last), lengths = at.reshape(2, -1), np.diff(moments) / 1e12

    def running(chosen: Any) -> Any:
        """How many of the chosen events run between each moment and the next."""
        starts, ends = (np.bincount(each[chosen], minlength=len(moments)) for each in (first, last))
        return np.cumsum(starts - ends)[:-1]

    communicates = np.array([op.identity.part == "exposed_communication" for op in device.ops])[device.op]
    is_loop = np.array([op.is_control_flow for op in device.ops])[device.op]
    # A moment goes to the first of these kinds of event that runs in it, and events that overlap get equal parts.
    kinds = ~device.is_span & ~communicates, ~device.is_span & communicates, device.is_span & ~is_loop, is_loop
    event_seconds, unclaimed = np.zeros(len(device.op)), lengths
    counts = [running(chosen) for chosen in kinds]
    for chosen, overlapping in zip(kinds, counts, strict=True):
        so_far = np.concatenate([[0], np.cumsum(unclaimed / np.maximum(overlapping, 1))])
        event_seconds[chosen] = (so_far[last] - so_far[first])[chosen]
        unclaimed = np.where(overlapping == 0, unclaimed, 0)

    steps, starts, ends = np.array(trace.turns).T
    cell = device.op * len(steps) + np.searchsorted(ends, device.start, side="right")
    totals = np.bincount(cell, event_seconds, minlength=len(device.ops) * len(steps)).reshape(-1, len(steps))
    parts: dict[Part, float] = dict.fromkeys(PART_NAMES, 0.0)
    for op, seconds in zip(device.ops, totals.sum(1).tolist(), strict=True):
        parts[op.identity.part] += seconds / trace.steps
    step_seconds = (trace.window[1] - trace.window[0]) / (1e12 * trace.steps)
    parts["idle"] = max(0, step_seconds - sum(parts.values()))
    rank = RankProfile(
        rank=rank_name(trace, device),
        step_seconds=step_seconds,
        parts=parts,
        hidden_communication=float(lengths[(counts[0] > 0) & (counts[1] > 0)].sum()) / trace.steps,
    )
    runs = np.bincount(device.op[~device.is_span], minlength=len(device.ops)) / (trace.steps * device.devices)
    compiling = trace.compile_seconds / trace.steps
    by_turn = totals / steps, (ends - starts) / 1e12 / steps
    return DeviceTime(rank, device.ops, *by_turn, runs, steps.tolist(), compiling, on_cpu=device.name == "CPU")
