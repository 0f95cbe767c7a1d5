"""Reads from an .xplane.pb file what each device ran, and when."""

import gzip
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from paceline.agent.profiling.files import TRACED_STEPS
from paceline.explain.classify import Identity, Instruction, describe_instruction, identify, is_control_flow
from paceline.explain.graphs import GRAPH, GraphKernels
from paceline.explain.hlo.program import CallStack, HloProgram
from paceline.explain.hlo.proto import decode_program
from paceline.explain.schema import message
from paceline.records.errors import InputError

# Protocol buffers end here.
MAX_BYTES = 2**31 - 1
_DEVICE = re.compile(r"/device:(GPU:\d+)")
# Lines that viewers derive from the others.
_DERIVED = re.compile(r"XLA (Modules|Ops|TraceMe)|Steps|TensorFlow|Framework|Source code|Launch Stats|NVTX")
_NAMING_STATS = ("hlo_op", "hlo_module", "program_id", "device_ordinal", "cuda_graph_node_id")
# On a CPU, this and an operation's name mark its end.
_END = "end: "
_COMPILING = re.compile(r"backend_compile|lower_sharding_computation|trace_to_jaxpr")


class TracedOp(NamedTuple):
    """What the events of one kernel have in common."""

    identity: Identity
    # Its instruction and the program that has it, as far as the trace says.
    name: str
    module: str
    program: HloProgram | None
    stack: CallStack
    is_control_flow: bool


class TracedTurn(NamedTuple):
    steps: int
    start: int
    end: int


@dataclass(frozen=True)
class Device:
    """One device's events, as columns. Times are picoseconds from the start of the trace."""

    name: str
    ops: list[TracedOp]
    lines: list[str]
    # For each event, its positions in those two lists.
    op: NDArray[np.int64]
    line: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    # Whether it may span others: a loop's event, or an operation's up to the mark of its end. It gets only the time in
    # which nothing else runs.
    is_span: NDArray[np.bool_]
    # How often the program that took longest ran, and how many of a CPU's devices these events are of.
    steps: int
    devices: int


@dataclass(frozen=True)
class Trace:
    """One process's trace. Its turns follow each other without a gap."""

    path: Path
    host: str
    devices: list[Device]
    turns: list[TracedTurn]
    # For how long JAX traced, lowered and compiled in them.
    compile_seconds: float

    @property
    def steps(self) -> int:
        return sum(turn.steps for turn in self.turns)

    @property
    def window(self) -> tuple[int, int]:
        return self.turns[0].start, self.turns[-1].end


def read_trace(path: Path) -> Trace:
    """Read the events of a trace's GPUs, or of its CPU if no GPU has any."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is larger than the limit of 2 GiB. Trace fewer steps.")
            space = message("Space").FromString(b"".join(_blocks(file)))
        planes = {plane.name: plane for plane in space.planes}
        programs = _Programs(planes.get("/host:metadata"))
        gpus = [(plane, match[1]) for name, plane in planes.items() if (match := _DEVICE.match(name))]
        devices = [device for plane, name in gpus if (device := _PlaneReader(plane, programs).device(name))]
        host = planes.get("/host:CPU")
        if not devices and host and (cpu := _PlaneReader(host, programs).device("CPU")):
            devices = [cpu]
    except (DecodeError, gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged, or is no .xplane.pb trace. Copy it again, or trace again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give an .xplane.pb file, or its folder.") from None
    turns = sorted(_marked_turns(host), key=lambda turn: turn.start)
    if devices and not turns:
        busy = min(int(each.start.min()) for each in devices), max(int(each.end.max()) for each in devices)
        turns = [TracedTurn(max(each.steps for each in devices), *busy)]
    compile_seconds = _compile_seconds(host, turns)
    devices = [joined for device in devices if len((joined := _join_turns(device, turns)).op)]
    if not devices:
        raise InputError(f"{path} has no operation on a GPU or the CPU. Trace while steps run, and wait for them.")
    ends = np.cumsum([turn.end - turn.start for turn in turns]).tolist()
    turns = [TracedTurn(turn.steps, end - (turn.end - turn.start), end) for turn, end in zip(turns, ends, strict=True)]
    name = _text(space.hostnames[0]) if space.hostnames else path.name.partition(".")[0]
    return Trace(path, name, devices, turns, compile_seconds)


def _blocks(file: Any) -> Iterator[bytes]:
    for _ in range(MAX_BYTES >> 24):
        yield file.read(1 << 24)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _host_events(host: Any, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], int, int]]:
    """Yield the match, the start and the end of each event whose name matches."""
    names = ((entry.key, _text(entry.value.name)) for entry in (host.event_kinds if host else ()))
    if matches := {key: match for key, name in names if (match := pattern.search(name))}:
        for line in host.lines:
            for event in (event for event in line.events if event.kind in matches):
                start = 1000 * line.timestamp_ns + event.offset_ps
                yield matches[event.kind], start, start + event.duration_ps


def _marked_turns(host: Any) -> Iterator[TracedTurn]:
    for match, start, end in _host_events(host, re.compile(rf"^{TRACED_STEPS} ([1-9]\d{{0,17}})$")):
        if end > start:
            yield TracedTurn(int(match[1]), start, end)


def _compile_seconds(host: Any, turns: Sequence[TracedTurn]) -> float:
    total = reached = 0
    for start, end in sorted(event[1:] for event in _host_events(host, _COMPILING)):
        if any(turn.start <= start < turn.end for turn in turns):
            total, reached = total + max(0, end - max(start, reached)), max(end, reached)
    return total / 1e12


def _join_turns(device: Device, turns: Sequence[TracedTurn]) -> Device:
    """Cut out the time between the turns, and what ran in it."""
    _, starts, ends = np.array(turns).T
    turn = np.minimum(np.searchsorted(ends, device.start, side="right"), len(turns) - 1)
    start, end = np.maximum(device.start, starts[turn]), np.minimum(device.end, ends[turn])
    shift, kept = (ends - np.cumsum(ends - starts))[turn], end > start
    columns = {
        "op": device.op,
        "line": device.line,
        "start": start - shift,
        "end": end - shift,
        "is_span": device.is_span,
    }
    return replace(device, **{name: column[kept] for name, column in columns.items()})


class _Programs:
    """The compiled programs in a trace's metadata. Only those that ran are decoded."""

    def __init__(self, plane: Any) -> None:
        entries = plane.event_kinds if plane else ()
        self._blobs = {
            _text(entry.value.name): stat.blob for entry in entries for stat in entry.value.stats if stat.blob
        }
        self._found: dict[tuple[str, str], HloProgram | None] = {}

    def find(self, module: str, number: str) -> HloProgram | None:
        if (module, number) not in self._found:
            namesakes = (blob for name, blob in self._blobs.items() if name.partition("(")[0] == module)
            blob = self._blobs.get(f"{module}({number})") or max(namesakes, key=len, default=b"")
            try:
                self._found[module, number] = decode_program(blob)
            except (DecodeError, RecursionError):
                self._found[module, number] = None
        return self._found[module, number]


class _PlaneReader:
    """Turns a plane's events into columns. Each distinct event is numbered, and identified only once."""

    def __init__(self, plane: Any, programs: _Programs) -> None:
        self._plane, self._programs = plane, programs
        self._event_names = {entry.key: _text(entry.value.name) for entry in plane.event_kinds}
        self._stat_names = {entry.key: _text(entry.value.name) for entry in plane.stat_kinds}
        # A packed stat begins with its kind, so those that name an event are found without unpacking any.
        self._naming = tuple(
            message("Stat")(kind=kind).SerializeToString()
            for kind, name in self._stat_names.items()
            if name in _NAMING_STATS
        )
        self._ops: list[TracedOp] = []
        self._ordinals: set[str] = set()
        self._graphs = cache(GraphKernels)

    def device(self, name: str) -> Device | None:
        """Read the plane as a device, or return None if no operation ran on it."""
        lines = [line for line in self._plane.lines if not _DERIVED.match(line.name)]
        columns, counts, numbers, naming = array("q"), [], dict[tuple[Any, ...], int](), self._naming
        for line in lines:
            for event in line.events:
                key = (event.kind, *[stat for stat in event.stats if stat.startswith(naming)])
                if (number := numbers.get(key)) is None:
                    number = numbers[key] = self._identify(event, on_gpu=name != "CPU")
                columns.extend((number, event.kind, event.offset_ps, event.duration_ps))
            counts.append(len(line.events))
        op_n, kind_n, offset_n, duration_n = np.frombuffer(columns, np.int64).reshape(-1, 4).T
        if not (kept := (op_n >= 0) & (duration_n > 0)).any():
            return None
        line_n = np.repeat(np.arange(len(lines)), counts)
        start_n = offset_n + 1000 * np.array([line.timestamp_ns for line in lines])[line_n]
        op_k, line_k, start_k, end_k = op_n[kept], line_n[kept], start_n[kept], (start_n + duration_n)[kept]
        is_span_k = np.array([op.is_control_flow for op in self._ops])[op_k]
        marked_k = self._marked_ends(kind_n[kept], end_k, kind_n, start_n)
        longer = marked_k > end_k
        return Device(
            name,
            self._ops,
            [line.name for line in lines],
            op=np.concatenate([op_k, op_k[longer]]),
            line=np.concatenate([line_k, line_k[longer]]),
            start=np.concatenate([start_k, end_k[longer]]),
            end=np.concatenate([end_k, marked_k[longer]]),
            is_span=np.concatenate([is_span_k, np.ones(longer.sum(), bool)]),
            steps=self._count_steps(op_k, end_k - start_k),
            devices=max(1, len(self._ordinals)),
        )

    def _identify(self, event: Any, *, on_gpu: bool) -> int:
        """Number a new event. On the host only those of XLA's operations count, and the others get -1."""
        stats = {
            self._stat_names.get(stat.kind): _text(stat.text)
            or self._stat_names.get(stat.reference)
            or str(stat.signed or stat.unsigned)
            for stat in map(message("Stat").FromString, event.stats)
        }
        kernel, op, module = self._event_names.get(event.kind, ""), stats.get("hlo_op", ""), stats.get("hlo_module", "")
        if not (op or on_gpu):
            return -1
        if not on_gpu:
            self._ordinals.add(stats.get("device_ordinal", ""))
        program = self._programs.find(module, stats.get("program_id", "")) if module else None
        if op.startswith(GRAPH):
            op = self._graphs(program).instruction_of(kernel) if program else ""
        instruction = (program and describe_instruction(program, op)) or Instruction(source=stats.get("name", ""))
        spans = not on_gpu and is_control_flow(op, instruction)
        self._ops.append(TracedOp(identify(kernel, op, instruction), op, module, program, instruction.stack, spans))
        return len(self._ops) - 1

    def _marked_ends(self, kind_k: Any, end_k: Any, all_kinds_n: Any, all_starts_n: Any) -> Any:
        """Find each event's mark of its end, or 0. Work that is handed to other threads outlasts the event itself."""
        kinds = {name: kind for kind, name in self._event_names.items()}
        marks = {kinds[name]: kinds[_END + name] for name in kinds if _END + name in kinds}
        marked_k = np.zeros_like(end_k)
        if not marks:
            return marked_k
        events, all_events = _positions_by_value(kind_k), _positions_by_value(all_kinds_n)
        for kind, mark in marks.items():
            # Each run has one mark, so they pair off in their order.
            if kind in events and len(events[kind]) == len(all_events.get(mark, ())):
                marked_k[events[kind][np.argsort(end_k[events[kind]])]] = np.sort(all_starts_n[all_events[mark]])
        return marked_k

    def _count_steps(self, op_k: Any, duration_k: Any) -> int:
        """Count the runs of the main program's rarest operation: one that is in no loop runs once a step."""
        seconds: Counter[str] = Counter()
        runs: Counter[tuple[str, str]] = Counter()
        totals = zip(np.bincount(op_k).tolist(), np.bincount(op_k, duration_k).tolist(), strict=True)
        for op, (count, total) in zip(self._ops, totals, strict=False):
            if op.name and count:
                seconds[op.module] += total
                runs[op.module, op.name] += count
        rarest = min((runs[key] for key in runs if key[0] == seconds.most_common(1)[0][0]), default=1)
        return max(1, rarest // max(1, len(self._ordinals)))


def _positions_by_value(values: Any) -> dict[int, Any]:
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True))
