"""Reads from an .xplane.pb file what each device ran, and when."""

import gzip
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from paceline.agent.profiling.files import TRACED_STEPS
from paceline.explain.classify import Identity, Instruction, identify, read_module
from paceline.explain.schema import message
from paceline.records.errors import InputError

# Protocol buffers end here.
MAX_BYTES = 2**31 - 1
_DEVICE = re.compile(r"/device:(GPU:\d+)")
# Lines that viewers derive from the others.
_DERIVED = re.compile(r"XLA (Modules|Ops|TraceMe)|Steps|TensorFlow|Framework|Source code|Launch Stats|NVTX")


@dataclass(frozen=True)
class Device:
    """One device's events, as columns. Times are picoseconds from the start of the trace."""

    name: str
    identities: list[Identity]
    lines: list[str]
    # For each event, its positions in those two lists.
    identity: NDArray[np.int64]
    line: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    # How often the program that took longest ran.
    steps: int


@dataclass(frozen=True)
class Trace:
    """One process's trace: its devices, and how many steps they ran between the two times of `window`."""

    path: Path
    host: str
    devices: list[Device]
    steps: int
    window: tuple[int, int]


def read_trace(path: Path) -> Trace:
    """Read the events of a trace's GPUs, or of its CPU if no GPU has any."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is larger than the limit of 2 GiB. Trace fewer steps.")
            space = message("Space").FromString(b"".join(_blocks(file)))
        planes = {plane.name: plane for plane in space.planes}
        program = dict(_modules(planes["/host:metadata"])) if "/host:metadata" in planes else {}
        gpus = [(plane, match[1]) for name, plane in planes.items() if (match := _DEVICE.match(name))]
        devices = [device for plane, name in gpus if (device := _PlaneReader(plane, program).device(name))]
        host = planes.get("/host:CPU")
        if not devices and host and (cpu := _PlaneReader(host, program).device("CPU")):
            devices = [cpu]
    except (DecodeError, gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged, or is no .xplane.pb trace. Copy it again, or trace again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give an .xplane.pb file, or its folder.") from None
    if not devices:
        raise InputError(f"{path} has no operation on a GPU or the CPU. Trace while steps run, and wait for them.")
    busy = min(int(each.start.min()) for each in devices), max(int(each.end.max()) for each in devices)
    marked = _marked_steps(host) if host else None
    steps, window = marked or (max(each.steps for each in devices), busy)
    name = _text(space.hostnames[0]) if space.hostnames else path.name.partition(".")[0]
    return Trace(path, name, devices, steps, (min(window[0], busy[0]), max(window[1], busy[1])))


def _blocks(file: Any) -> Iterator[bytes]:
    for _ in range(MAX_BYTES >> 24):
        yield file.read(1 << 24)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _modules(plane: Any) -> Iterator[tuple[str, dict[str, Instruction]]]:
    """Yield the name and instructions of each compiled program in the trace's metadata."""
    for stat in (stat for entry in plane.event_kinds for stat in entry.value.stats if stat.blob):
        module = message("Hlo").FromString(stat.blob).module
        yield module.name, read_module(module)


def _marked_steps(host: Any) -> tuple[int, tuple[int, int]] | None:
    """The number of steps and their window, if Paceline's hook marked the steps that it traced."""
    names = {entry.key: _text(entry.value.name) for entry in host.event_kinds}
    if marks := {key: name.rpartition(" ")[2] for key, name in names.items() if name.startswith(TRACED_STEPS)}:
        for line in host.lines:
            for event in (event for event in line.events if event.kind in marks):
                start = 1000 * line.timestamp_ns + event.offset_ps
                return int(marks[event.kind]), (start, start + event.duration_ps)
    return None


class _PlaneReader:
    """Turns a plane's events into columns. Each distinct event is numbered, and identified only once."""

    def __init__(self, plane: Any, program: dict[str, dict[str, Instruction]]) -> None:
        self._plane, self._program = plane, program
        self._event_names = {entry.key: _text(entry.value.name) for entry in plane.event_kinds}
        self._stat_names = {entry.key: _text(entry.value.name) for entry in plane.stat_kinds}
        # For each kind of event, where among its stats the operation and the module are.
        self._stat_positions: dict[int, list[int]] = {}
        self._numbers: dict[tuple[Any, ...], int] = {}
        # By number: module, operation and identity.
        self._seen: list[tuple[str, str, Identity | None]] = []

    def device(self, name: str) -> Device | None:
        """Read the plane as a device, or return None if no operation ran on it."""
        lines = [line for line in self._plane.lines if not _DERIVED.match(line.name)]
        columns, counts = array("q"), []
        for line in lines:
            for event in line.events:
                kind, stats = event.kind, event.stats
                if (positions := self._stat_positions.get(kind)) is None:
                    positions = self._stat_positions[kind] = self._find_positions(stats)
                try:
                    key = (kind, stats[positions[0]], stats[positions[-1]]) if positions else (kind,)
                except IndexError:  # The same kernel, started outside XLA.
                    key = (kind,)
                if (number := self._numbers.get(key)) is None:
                    number = self._numbers[key] = self._identify(kind, stats, on_gpu=name != "CPU")
                columns.extend((number, event.offset_ps, event.duration_ps))
            counts.append(len(line.events))
        number_n, offset_n, duration_n = np.frombuffer(columns, np.int64).reshape(-1, 3).T
        identities = list(dict.fromkeys(identity for *_, identity in self._seen if identity))
        index = {identity: at for at, identity in enumerate(identities)}
        identity_n = np.array([index.get(identity, -1) for *_, identity in self._seen], np.int64)[number_n]  # type: ignore[arg-type]
        if not (kept := (identity_n >= 0) & (duration_n > 0)).any():
            return None
        line_n = np.repeat(np.arange(len(lines)), counts)
        start_n = offset_n + 1000 * np.array([line.timestamp_ns for line in lines])[line_n]
        events = identity_n[kept], line_n[kept], start_n[kept], (start_n + duration_n)[kept]
        steps = self._count_steps(number_n[kept], duration_n[kept])
        return Device(name, identities, [line.name for line in lines], *events, steps)

    def _stats(self, packed: Any) -> Iterator[tuple[str, str]]:
        for stat in map(message("Stat").FromString, packed):
            yield self._stat_names.get(stat.kind, ""), _text(stat.text) or self._stat_names.get(stat.reference, "")

    def _find_positions(self, packed: Any) -> list[int]:
        return [at for at, (name, _) in enumerate(self._stats(packed)) if name in ("hlo_op", "hlo_module")]

    def _identify(self, kind: int, packed: Any, *, on_gpu: bool) -> int:
        """Identify a new event and return its number. On the host, only the events of XLA's operations count."""
        stats = dict(self._stats(packed))
        module, op = stats.get("hlo_module", ""), stats.get("hlo_op", "")
        instruction = self._program.get(module, {}).get(op) or Instruction(source=stats.get("name", ""))
        identity = identify(self._event_names.get(kind, ""), op, instruction) if op or on_gpu else None
        self._seen.append((module, op, identity))
        return len(self._seen) - 1

    def _count_steps(self, number_n: Any, duration_n: Any) -> int:
        """Count the runs of the main program's rarest operation: one that is in no loop runs once a step."""
        seconds: Counter[str] = Counter()
        runs: Counter[tuple[str, str]] = Counter()
        totals = zip(np.bincount(number_n).tolist(), np.bincount(number_n, duration_n).tolist(), strict=True)
        for (module, op, _), (count, total) in zip(self._seen, totals, strict=False):
            if module and count:
                seconds[module] += total
                runs[module, op] += count
        return min((runs[key] for key in runs if key[0] == seconds.most_common(1)[0][0]), default=1)
