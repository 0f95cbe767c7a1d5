"""Gives each moment of a trace to what ran in it, so that the parts add up to the traced time."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from paceline.explain.xplane import Device, Trace
from paceline.records.profile import PART_NAMES, Operation, Part, Profile, RankProfile


def summarise_traces(traces: Iterable[Trace]) -> Profile:
    """Profile a step: every rank's parts, and the slowest rank's operations. One trace is in memory at a time."""
    ranks, paths = [], []
    slowest: tuple[RankProfile, list[Operation], int] | None = None
    for trace in traces:
        paths.append(trace.path)
        for device in trace.devices:
            rank, operations = _summarise_device(trace, device)
            ranks.append(rank)
            if not slowest or _own_time(rank) > _own_time(slowest[0]):
                slowest = rank, operations, trace.steps
    assert slowest
    rank, operations, steps = slowest
    return Profile(
        steps=steps,
        step_seconds=rank.step_seconds,
        parts=rank.parts,
        hidden_communication=rank.hidden_communication,
        slowest_rank=rank.rank,
        ranks=tuple(ranks),
        operations=tuple(sorted(operations, key=lambda each: -each.seconds)),
        traces=tuple(paths),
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


def _summarise_device(trace: Trace, device: Device) -> tuple[RankProfile, list[Operation]]:
    moments, at = np.unique(np.concatenate([device.start, device.end]), return_inverse=True)
    (first, last), lengths = at.reshape(2, -1), np.diff(moments) / (1e12 * trace.steps)

    def running(chosen: Any) -> Any:
        """How many of the chosen events run between each moment and the next."""
        starts, ends = (np.bincount(each[chosen], minlength=len(moments)) for each in (first, last))
        return np.cumsum(starts - ends)[:-1]

    def shares(seconds: Any, overlapping: Any) -> Any:
        """What each event gets of these seconds, where events that overlap get equal parts."""
        so_far = np.concatenate([[0], np.cumsum(seconds / np.maximum(overlapping, 1))])
        return so_far[last] - so_far[first]

    is_communication = np.array([each.part == "exposed_communication" for each in device.identities])[device.identity]
    computing, communicating = running(~is_communication), running(is_communication)
    exposed = np.where(computing == 0, lengths, 0)
    event_seconds = np.where(is_communication, shares(exposed, communicating), shares(lengths, computing))
    totals = np.bincount(device.identity, event_seconds, minlength=len(device.identities)).tolist()
    operations = [
        Operation(name=name, part=part, seconds=seconds)
        for (name, part), seconds in zip(device.identities, totals, strict=True)
    ]
    parts: dict[Part, float] = {part: sum(op.seconds for op in operations if op.part == part) for part in PART_NAMES}
    outside = int(moments[0]) - trace.window[0] + trace.window[1] - int(moments[-1])
    parts["idle"] = float(lengths[computing + communicating == 0].sum()) + outside / (1e12 * trace.steps)
    rank = RankProfile(
        rank=rank_name(trace, device),
        step_seconds=(trace.window[1] - trace.window[0]) / (1e12 * trace.steps),
        parts=parts,
        hidden_communication=float(lengths[(computing > 0) & (communicating > 0)].sum()),
    )
    return rank, operations
