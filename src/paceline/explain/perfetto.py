"""Writes traces in the Trace Event format, which Perfetto and Chrome open."""

import json
from collections.abc import Iterable, Iterator

from paceline.explain.summary import rank_name
from paceline.explain.xplane import Trace


def trace_events(traces: Iterable[tuple[str, Trace]]) -> Iterator[str]:
    """Yield a JSON file in pieces: a process for each device, named after its trace's label, and a thread a stream."""
    yield '{"displayTimeUnit":"ms","traceEvents":[{"ph":"M","name":"process_name","pid":0,"args":{"name":""}}'
    devices = ((label, trace, device) for label, trace in traces for device in trace.devices)
    for pid, (label, trace, device) in enumerate(devices, 1):
        names = [("process", 0, f"{label} {rank_name(trace, device)}".strip())]
        names += [("thread", line, device.lines[line]) for line in set(device.line.tolist())]
        for kind, tid, name in names:
            yield ",\n" + json.dumps(
                {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
            )
        heads = [
            json.dumps({"ph": "X", "name": name, "cat": part.removeprefix("exposed_"), "pid": pid})[:-1]
            for name, part in device.identities
        ]
        columns = (
            device.identity,
            device.line,
            (device.start - trace.window[0]) / 1e6,
            (device.end - device.start) / 1e6,
        )
        for identity, line, start, length in zip(*(column.tolist() for column in columns), strict=True):
            yield f',\n{heads[identity]},"tid":{line},"ts":{start:.3f},"dur":{length:.3f}}}'
    yield "]}\n"
