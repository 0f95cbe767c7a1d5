"""Exports traces in the Trace Event format, which Perfetto and Chrome open."""

import gzip
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from paceline.explain.summary import rank_name
from paceline.explain.xplane import Trace, read_trace
from paceline.records.profile import Profile, ProfileDifference


def export_perfetto(found: Profile | ProfileDifference, path: Path) -> None:
    """Write the traces behind a profile or a difference as one new file for Perfetto."""
    sides = {"": found} if isinstance(found, Profile) else {"baseline": found.baseline, "candidate": found.candidate}
    traces = ((label, read_trace(each)) for label, side in sides.items() for each in side.traces)
    with gzip.open(path, "xt", compresslevel=1) if path.suffix == ".gz" else path.open("x") as file:
        file.writelines(_trace_events(traces))


def _trace_events(traces: Iterable[tuple[str, Trace]]) -> Iterator[str]:
    """Yield a JSON file in pieces: a process for each device, named after its trace's label, and a thread a stream."""
    yield '{"displayTimeUnit":"ms","traceEvents":[{"ph":"M","name":"process_name","pid":0,"args":{"name":""}}'
    devices = ((label, trace, device) for label, trace in traces for device in trace.devices)
    for pid, (label, trace, device) in enumerate(devices, 1):
        names = [("process", 0, f"{label} {rank_name(trace, device)}".strip())]
        names += [("thread", line, device.lines[line]) for line in set(device.line.tolist())]
        for kind, tid, name in names:
            metadata = {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
            yield f",\n{json.dumps(metadata)}"
        heads = [
            json.dumps({"ph": "X", "name": name, "cat": part.removeprefix("exposed_"), "pid": pid})[:-1]
            for name, part in (op.identity for op in device.ops)
        ]
        start_us, length_us = (device.start - trace.window[0]) / 1e6, (device.end - device.start) / 1e6
        is_loop = np.array([op.is_control_flow for op in device.ops])[device.op]
        columns = (column[~device.is_span | is_loop] for column in (device.op, device.line, start_us, length_us))
        for identity, line, start, length in zip(*(column.tolist() for column in columns), strict=True):
            yield f',\n{heads[identity]},"tid":{line},"ts":{start:.3f},"dur":{length:.3f}}}'
    yield "]}\n"
