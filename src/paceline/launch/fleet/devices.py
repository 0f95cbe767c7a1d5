"""Finds the slow devices: suspects in a first launch, which a second must confirm."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from statistics import median, quantiles
from typing import Literal

from paceline.launch.fleet.readings import DeviceFigure, Fleet, Readings, Suspects
from paceline.records.fleet.speeds import DEVICE_SPEEDS, DeviceSpeeds, FigureKey, SlowPart, Speed, SpeedName
from paceline.stats.peers import is_clearly_lower, peer_medians

_Against = Literal["peers", "history"]
_MOST_CONTROLS = 16


class DeviceComparison:
    """Each device's speeds in one launch, beside those of the devices of its kind and its own usual ones."""

    def __init__(self, fleet: Fleet, readings: Readings) -> None:
        self._fleet, self._readings = fleet, readings
        alike: dict[tuple[str, SpeedName], dict[DeviceFigure, float]] = defaultdict(dict)
        for figure, samples in readings.devices.items():
            alike[readings.kinds[figure.node], figure.name][figure] = median(samples)
        self.speeds: dict[DeviceFigure, Speed] = {}
        self._alike = alike
        for values in alike.values():
            peers = peer_medians(values)
            for figure, value in values.items():
                usual = fleet.usual.get(self._key(figure))
                self.speeds[figure] = Speed(value=value, peers=peers.get(figure), usual=usual)

    def _key(self, figure: DeviceFigure) -> FigureKey:
        return FigureKey(self._fleet.hosts[figure.node], self._readings.setups[figure.node], figure.name, figure.device)

    def figures(self) -> dict[FigureKey, float]:
        return {self._key(figure): speed.value for figure, speed in self.speeds.items()}

    def records(self) -> Iterator[DeviceSpeeds]:
        for node, device in sorted({figure[:2] for figure in self.speeds}):
            matmul, memory = (self.speeds[DeviceFigure(node, device, name)] for name in DEVICE_SPEEDS)
            host, kind = self._fleet.hosts[node], self._readings.kinds[node]
            yield DeviceSpeeds(host=host, device=device, kind=kind, matmul=matmul, memory=memory)

    def suspects(self) -> list[tuple[DeviceFigure, _Against]]:
        return [
            (figure, against)
            for figure, speed in self.speeds.items()
            for against in ("peers", "history")
            if speed.value < self._fleet.suspicion(figure.name, against) * _expected(speed, against)
        ]

    def is_low(self, figure: DeviceFigure, against: _Against) -> bool:
        speed = self.speeds[figure]
        return speed.value < self._fleet.limit(figure.name, against) * _expected(speed, against)

    def is_clear(self, figure: DeviceFigure, against: _Against, suspects: Collection[DeviceFigure]) -> bool:
        """Tell whether a low figure stands out from the noise of its samples.

        It is ranked among peers that an earlier launch did not suspect. Choosing them by this one would favour luck.
        """
        samples = self._readings.devices[figure]
        if against == "history":
            limit = self._fleet.limit(figure.name, against) * _expected(self.speeds[figure], against)
            return quantiles(samples, n=4)[-1] < limit
        alike = self._alike[self._readings.kinds[figure.node], figure.name]
        controls = islice((peer for peer in alike if peer != figure and peer not in suspects), _MOST_CONTROLS)
        others = [sample for peer in controls for sample in self._readings.devices[peer]]
        return bool(others) and is_clearly_lower(samples, others, suspects=max(1, len(suspects)))

    def parts(self, figures: Mapping[DeviceFigure, _Against]) -> list[SlowPart]:
        """Join the devices of a node that are slow in the same way, under the figures of the slowest."""
        sizes = Counter((figure.node, figure.name) for figure in self.speeds)
        joined: dict[tuple[int, SpeedName, _Against], dict[int, Speed]] = defaultdict(dict)
        for figure, against in figures.items():
            joined[figure.node, figure.name, against][figure.device] = self.speeds[figure]
        parts = []
        for (node, name, against), speeds in joined.items():
            slowest = min(speeds.values(), key=lambda speed: speed.value)
            parts.append(
                SlowPart(
                    part="node" if len(speeds) == sizes[node, name] else "device",
                    hosts=(self._fleet.hosts[node],),
                    devices=tuple(sorted(speeds)),
                    measure=name,
                    value=slowest.value,
                    expected=_expected(slowest, against),
                    against=against,
                )
            )
        return parts


def _expected(speed: Speed, against: _Against) -> float:
    return (speed.peers if against == "peers" else speed.usual) or 0


def judge_devices(first: DeviceComparison, second: DeviceComparison | None) -> Suspects:
    """Decide on the first launch's suspects. Without a second launch, none is confirmed."""
    latest = second or first
    behind_peers = {figure for figure, against in first.suspects() if against == "peers"}
    slow: dict[DeviceFigure, _Against] = {}
    doubtful: dict[DeviceFigure, _Against] = {}
    for figure, against in first.suspects():
        # It is missing if the second launch did not see that device.
        if figure not in latest.speeds or not latest.is_low(figure, against):
            continue
        if second and second.is_clear(figure, against, behind_peers):
            slow.setdefault(figure, against)
        elif first.is_low(figure, against):
            doubtful.setdefault(figure, against)
    for figure, against in second.suspects() if second else ():
        # What only the second launch showed has been seen once.
        if latest.is_low(figure, against) and latest.is_clear(figure, against, behind_peers):
            doubtful.setdefault(figure, against)
    only_doubtful = {figure: against for figure, against in doubtful.items() if figure not in slow}
    return Suspects(latest.parts(slow), latest.parts(only_doubtful))
