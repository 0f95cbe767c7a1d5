"""A GPU's readings over a launch of any length, in bounded memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

_MOST_STRETCHES = 256
_PEAK, _CLOCK = "peak_celsius", "clock_mhz"


@dataclass(slots=True)
class Stretch:
    """The totals of consecutive readings, and the time that they show."""

    since: float = math.inf
    until: float = -math.inf
    samples: int = 0
    # By figure: how many readings had it, and their sum or, for the temperature, their highest.
    totals: dict[str, tuple[int, float]] = field(default_factory=dict)
    clock_squares: float = 0

    def extend(self, other: "Stretch") -> None:
        self.since, self.until = min(self.since, other.since), max(self.until, other.until)
        self.samples += other.samples
        self.clock_squares += other.clock_squares
        for name, (count, total) in other.totals.items():
            own_count, own = self.totals.get(name, (0, 0))
            self.totals[name] = own_count + count, max(own, total) if name == _PEAK else own + total

    def figures(self) -> dict[str, float]:
        """Return the measured fields of the record `GpuTelemetry`."""
        figures = {name: total if name == _PEAK else total / count for name, (count, total) in self.totals.items()}
        if _CLOCK in figures:
            variance = self.clock_squares / self.totals[_CLOCK][0] - figures[_CLOCK] ** 2
            figures["clock_spread_mhz"] = math.sqrt(max(0, variance))
        return {"samples": self.samples} | {name: round(value, 3) for name, value in figures.items()}


class SensorSeries:
    """Keeps readings by their time, since which of them are steady is known only once the launch has ended.

    Whenever it is full, neighbours are joined, so a window loses at most a hundredth of the readings at each end.
    """

    def __init__(self) -> None:
        self._stretches: list[Stretch] = []
        self._samples_each = 1

    def add(self, since: float, until: float, values: Mapping[str, float | None]) -> None:
        if not self._stretches or self._stretches[-1].samples >= self._samples_each:
            if len(self._stretches) == _MOST_STRETCHES:
                self._join_neighbours()
            self._stretches.append(Stretch())
        totals = {name: (1, value) for name, value in values.items() if value is not None}
        self._stretches[-1].extend(Stretch(since, until, 1, totals, (values.get(_CLOCK) or 0) ** 2))

    def within(self, since: float, until: float) -> Stretch:
        """Total the readings that show nothing outside this window."""
        total = Stretch()
        for stretch in self._stretches:
            if since <= stretch.since and stretch.until <= until:
                total.extend(stretch)
        return total

    def _join_neighbours(self) -> None:
        for first, second in zip(self._stretches[::2], self._stretches[1::2], strict=True):
            first.extend(second)
        self._stretches = self._stretches[::2]
        self._samples_each *= 2
