"""Reads AMD's sensors from /sys: amdgpu's hwmon files, and its binary table gpu_metrics for throttling."""

import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .amd import amd_gpus
from .devices import FoundGpu
from .sensors import AVERAGE_LAG, INSTANT_LAG, PERIOD_SECONDS, SensorReading

# The layouts are those of the kernel's kgd_pp_interface.h. Bytes 2 and 3 of a table are its version.
# From MI300 on there are six counters: of the firmware's cycles, and of those in which PROCHOT, the power limit and the
# heat of the socket, the voltage regulators and the memory held the clock down.
_COUNTERS, _COUNTERS_AT = struct.Struct("<6I"), {"1.6": 32, "1.7": 40, "1.8": 40}
# Version 1.9 lists attributes, each a key and then its values. These are the ids of the same six counters.
_KEY, _ATTRIBUTES_AT, _COUNTER_IDS = struct.Struct("<Q"), 8, range(9, 15)
# Earlier GPUs have indep_throttle_status, with the SMU_THROTTLER bits of amdgpu_smu.h.
_STATUS, _STATUS_AT = struct.Struct("<Q"), {"1.3": 112}
_POWER_BITS, _THERMAL_BITS, _PROCHOT_BITS = 0xFF, 0x3FFF << 32, 0x3 << 46
# Some Radeons set the hot spot's bit at any temperature.
_HOT_SPOT_BIT, _HOT_SPOT_CELSIUS = 1 << 36, 90


class AmdSensors:
    """Yields readings until it is closed."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._closed = threading.Event()
        # Each GPU's, as they were last read.
        self._counters: dict[int, tuple[int, ...]] = {}

    def __iter__(self) -> Iterator[SensorReading]:
        gpus = amd_gpus(self._root)
        while gpus and not self._closed.is_set():
            yield from map(self.read, gpus)
            self._closed.wait(PERIOD_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def read(self, gpu: FoundGpu) -> SensorReading:
        assert gpu.device
        started = time.monotonic()
        hwmon = next(gpu.device.glob("hwmon/hwmon*"), gpu.device)
        # MI300 has only the first, and older GPUs only the second.
        instant = _number(hwmon / "power1_input", 1e6)
        # The junction's, or else the edge's.
        celsius = _number(hwmon / "temp2_input", 1e3) or _number(hwmon / "temp1_input", 1e3)
        values = {
            "clock_mhz": _number(hwmon / "freq1_input", 1e6),
            "memory_clock_mhz": _number(hwmon / "freq2_input", 1e6),
            "watts": instant or _number(hwmon / "power1_average", 1e6),
            "peak_celsius": celsius,
            "busy": _number(gpu.device / "gpu_busy_percent", 100),
            **self._throttling(gpu.number, _bytes(gpu.device / "gpu_metrics"), celsius),
        }
        lag = INSTANT_LAG if instant else AVERAGE_LAG
        return SensorReading(gpu.number, gpu.uuid, lag + time.monotonic() - started, values)

    def _throttling(self, number: int, table: bytes, celsius: float | None) -> dict[str, float]:
        version = ".".join(map(str, table[2:4]))
        if (at := _STATUS_AT.get(version)) and len(table) >= at + _STATUS.size:
            return _from_status(*_STATUS.unpack_from(table, at), celsius=celsius)
        if counters := _counters(version, table):
            before, self._counters[number] = self._counters.get(number, counters), counters
            return _from_counters(before, counters)
        return {}


def _counters(version: str, table: bytes) -> tuple[int, ...] | None:
    if version == "1.9":
        found = dict(_attributes(table))
        return tuple(found[id] for id in _COUNTER_IDS) if found.keys() >= set(_COUNTER_IDS) else None
    at = _COUNTERS_AT.get(version)
    return _COUNTERS.unpack_from(table, at) if at and len(table) >= at + _COUNTERS.size else None


def _attributes(table: bytes) -> Iterator[tuple[int, int]]:
    """Yield each attribute's id and first value. Its key packs its type, its id and its number of values."""
    at = _ATTRIBUTES_AT
    while at + _KEY.size < len(table):
        [key] = _KEY.unpack_from(table, at)
        kind, id, count = key >> 20 & 0xF, key >> 10 & 0x3FF, key & 0x3FF
        # The types are unsigned and signed integers of 1, 2, 4 and 8 bytes.
        at, size = at + _KEY.size, 1 << (kind // 2)
        if key >> 32 or size > 8 or at + size * count > len(table):
            return
        yield id, int.from_bytes(table[at : at + size], "little")
        at += size * count


def _from_status(bits: int, *, celsius: float | None) -> dict[str, float]:
    if bits == (1 << 64) - 1:  # The driver fills what it does not know with ones.
        return {}
    if celsius and celsius < _HOT_SPOT_CELSIUS:
        bits &= ~_HOT_SPOT_BIT
    return {
        "power_cap": bool(bits & _POWER_BITS),
        "thermal_slowdown": bool(bits & _THERMAL_BITS),
        "hardware_slowdown": bool(bits & _PROCHOT_BITS),
    }


def _from_counters(before: tuple[int, ...], after: tuple[int, ...]) -> dict[str, float]:
    """Return the share of the time between two readings for which each cause held the clock down."""
    cycles, prochot, power, *heat = (new - old for old, new in zip(before, after, strict=True))
    if cycles <= 0 or min(prochot, power, *heat) < 0:  # They stand still, or have begun again.
        return {}
    held = {"power_cap": power, "thermal_slowdown": max(heat), "hardware_slowdown": prochot}
    return {cause: min(1, count / cycles) for cause, count in held.items()}


def _number(file: Path, per_unit: float) -> float | None:
    text = _bytes(file).strip()
    return int(text) / per_unit if text.isdigit() else None


def _bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # This GPU lacks the sensor, or is being reset.
        return b""
