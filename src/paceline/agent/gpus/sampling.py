"""Samples a node's GPUs, and gives each reading to the launch that had them to itself at the time."""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .amd_sensors import AmdSensors
from .devices import visible
from .nvidia_sensors import NvidiaSensors
from .sensors import SensorReading
from .series import SensorSeries
from .telemetry import BeginSampling, EndSampling, TelemetryRequest

# With fewer settled readings than this share, they would all be of the same part of a turn.
_SETTLED_SHARE = 0.5


class SampledLaunch:
    """One launch's ranks on this node, and its readings by GPU."""

    def __init__(self, request: BeginSampling, now: float) -> None:
        self.vendor, self.began = request["vendor"], now
        self.running = set(request["ranks"])
        self.parked: set[int] = set()
        # All that were taken while it alone ran, and those among them that reach back to nothing else.
        self.taken: defaultdict[int, SensorSeries] = defaultdict(SensorSeries)
        self.settled: defaultdict[int, SensorSeries] = defaultdict(SensorSeries)

    def summary(self, number: int, steady: tuple[float, float] | None) -> dict[str, float] | None:
        """Sum up one GPU's steady steps or, failing that, whatever was read of it."""
        if steady:
            taken, settled = self.taken[number].within(*steady), self.settled[number].within(*steady)
            if settled.totals and settled.samples >= _SETTLED_SHARE * taken.samples:
                return {"index": number, "steady": True, **settled.figures()}
        else:
            taken = self.taken[number].within(-math.inf, math.inf)
        return {"index": number, "steady": False, **taken.figures()} if taken.totals else None


class GpuSampler:
    """Reads the sensors in a thread of its own, from the first request on. Nothing else ever waits for a driver."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock = folder, clock
        self._sensors: NvidiaSensors | AmdSensors | None = None
        self._lock = threading.Lock()
        self._launches: dict[str, SampledLaunch] = {}
        # By the GPUs' numbers.
        self._uuids: dict[int, str] = {}
        # When a rank last started, parked, went on or ended.
        self._changed = -math.inf

    def reply(self, request: TelemetryRequest) -> list[dict[str, float]] | None:
        if request["action"] == "end":
            return self.end(request)
        self.begin(request)
        if not self._sensors:
            self._sensors = NvidiaSensors(self._folder) if request["vendor"] == "cuda" else AmdSensors()
            threading.Thread(target=self._read, args=(self._sensors,), daemon=True).start()
        return None

    def begin(self, request: BeginSampling) -> None:
        with self._lock:
            self._changed = self._clock()
            self._launches[request["launch"]] = SampledLaunch(request, self._changed)

    def end(self, request: EndSampling) -> list[dict[str, float]]:
        with self._lock:
            launch, uuids = self._launches.pop(request["launch"]), dict(self._uuids)
        env = {name: value for name, value in {**os.environ, **request["env"]}.items() if value is not None}
        numbers = visible(launch.vendor, [uuids.get(at, "") for at in range(max(uuids, default=-1) + 1)], env)
        if (places := request["places"]) is not None:
            numbers = [number for place, number in enumerate(numbers) if place in places]
        return [summary for number in numbers if (summary := launch.summary(number, request["steady"]))]

    def pause(self, name: str, rank: int, *, for_good: bool) -> None:
        """Note that a rank has parked or, `for_good`, ended."""
        with self._lock:
            if launch := self._launches.get(name):
                launch.running.discard(rank)
                launch.parked.discard(rank)
                if not for_good:
                    launch.parked.add(rank)
                self._changed = self._clock()

    def resume(self, name: str) -> None:
        with self._lock:
            if launch := self._launches.get(name):
                launch.running |= launch.parked
                launch.parked.clear()
                self._changed = self._clock()

    def add(self, reading: SensorReading) -> None:
        with self._lock:
            self._uuids[reading.number] = reading.uuid
            running = [launch for launch in self._launches.values() if launch.running]
            if len(running) != 1 or running[0].parked:
                return
            launch, now = running[0], self._clock()
            seconds = now - launch.began
            launch.taken[reading.number].add(seconds, seconds, reading.values)
            if now - reading.lag >= self._changed:
                launch.settled[reading.number].add(seconds - reading.lag, seconds, reading.values)

    def close(self) -> None:
        if self._sensors:
            self._sensors.close()

    def _read(self, sensors: NvidiaSensors | AmdSensors) -> None:
        with suppress(OSError):  # Launches go on without telemetry.
            for reading in sensors:
                self.add(reading)
