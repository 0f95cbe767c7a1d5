"""Reads NVIDIA's sensors from one nvidia-smi that keeps running: each new one would set up the driver again."""

import math
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .. import reaper
from ..tree import MARKER
from .sensors import AVERAGE_LAG, INSTANT_LAG, PERIOD_SECONDS, SensorReading

_FIELDS = "index,uuid,mig.mode.current,clocks.sm,clocks.mem,temperature.gpu,utilization.gpu,power.draw"
# nvidia-smi refuses a whole query for one field that it does not know, so older drivers get the second.
_QUERIES = (f"{_FIELDS},clocks_event_reasons.active,power.draw.instant", f"{_FIELDS},clocks_throttle_reasons.active")
# The bits of nvml.h's clock event reasons.
_POWER_CAP, _HW_SLOWDOWN, _SW_THERMAL, _HW_THERMAL, _POWER_BRAKE = 0x4, 0x8, 0x20, 0x40, 0x80
_MAX_LINE = 1000
_NO_SESSION = -1


class NvidiaSensors:
    """Yields readings until it is closed, or nvidia-smi ends. `folder` is the agent's."""

    def __init__(self, folder: Path) -> None:
        self._marker = folder / "nvidia-smi"
        self._tool: subprocess.Popen[bytes] | None = None
        self._closed = False

    def __iter__(self) -> Iterator[SensorReading]:
        # Should the agent be killed, its reaper finds nvidia-smi by the marker.
        reaper.register(self._marker, _NO_SESSION, [])
        for query in _QUERIES:
            started = time.monotonic()
            # When each GPU was last read.
            read: dict[int, float] = {}
            for line in self._lines(query):
                if reading := parse_row(query, line):
                    now = time.monotonic()
                    # A row that comes late may have been read at any time since it was due.
                    late = max(0, now - read.get(reading.number, started) - PERIOD_SECONDS)
                    read[reading.number] = now
                    yield reading._replace(lag=reading.lag + late)
            if read or self._closed:
                return

    def close(self) -> None:
        """End nvidia-smi. It is not waited for: a process that is stuck in the driver does not die."""
        self._closed = True
        if self._tool:
            self._tool.kill()

    def _lines(self, query: str) -> Iterator[str]:
        argv = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits"]
        argv.append(f"--loop-ms={round(1000 * PERIOD_SECONDS)}")
        # A terminal, as rows might wait in a pipe's buffer until they seemed to be of another arm's turn.
        reading_end, writing_end = os.openpty()
        with os.fdopen(reading_end, errors="replace") as output:
            try:
                nothing, env = subprocess.DEVNULL, os.environ | {MARKER: str(self._marker)}
                self._tool = subprocess.Popen(argv, env=env, stdin=nothing, stdout=writing_end, stderr=nothing)
            finally:
                os.close(writing_end)
            with suppress(OSError):  # That is how a terminal's output ends.
                while not self._closed and (line := output.readline(_MAX_LINE)):
                    yield line
        self._tool.kill()
        self._tool.wait()


def parse_row(query: str, line: str) -> SensorReading | None:
    """Read one row of the answer to a query. Returns None for any other line."""
    names, cells = query.split(","), [cell.strip() for cell in line.split(",")]
    if len(cells) != len(names) or not cells[0].isdecimal():
        return None
    row = dict(zip(names, cells, strict=True))
    # The sensors are the whole board's, whose other slices may be other people's.
    if row["mig.mode.current"] == "Enabled":
        return SensorReading(int(row["index"]), row["uuid"], INSTANT_LAG, {})
    instant, percent = _number(row.get("power.draw.instant", "")), _number(row["utilization.gpu"])
    values = {
        "clock_mhz": _number(row["clocks.sm"]),
        "memory_clock_mhz": _number(row["clocks.mem"]),
        "watts": instant or _number(row["power.draw"]),
        "peak_celsius": _number(row["temperature.gpu"]),
        "busy": None if percent is None else percent / 100,
        **_throttling(row.get("clocks_event_reasons.active") or row.get("clocks_throttle_reasons.active", "")),
    }
    return SensorReading(int(row["index"]), row["uuid"], INSTANT_LAG if instant else AVERAGE_LAG, values)


def _throttling(mask: str) -> dict[str, float]:
    try:
        bits = int(mask, 16)
    except ValueError:
        return {}
    # The general bit of a hardware slowdown is also set with each of its particular causes.
    unexplained = bits & _HW_SLOWDOWN and not bits & _HW_THERMAL
    return {
        "power_cap": bool(bits & _POWER_CAP),
        "thermal_slowdown": bool(bits & (_SW_THERMAL | _HW_THERMAL)),
        "hardware_slowdown": bool(bits & _POWER_BRAKE or unexplained),
    }


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:  # [N/A], [Not Supported], [Unknown Error] and the like
        return None
    return value if 0 <= value < math.inf else None
