"""What one launch of the probe is asked for, what it measured, and how low a speed must be to count as slow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.records.fleet.speeds import FigureKey, SlowPart, SpeedName
from paceline.stats.pairings import NodePair, Round

# The share of the expected speed under which a part is slow.
_OF_PEERS: dict[SpeedName, float] = {"matmul": 0.9, "memory": 0.85, "network": 0.7}
_OF_HISTORY: dict[SpeedName, float] = {"matmul": 0.85, "memory": 0.8, "network": 0.65}
# Where the nodes share a machine with each other or with the user, its load differs from run to run.
_OF_HISTORY_IF_SHARED = 0.4


class ProbeRequest(NamedTuple):
    """Each pass takes one sample of every device, if `devices`, and of each pair in `rounds`.

    So a disturbance of a few seconds costs each part one sample, and no part all of them.
    """

    passes: int
    devices: bool
    rounds: Sequence[Round]


class DeviceFigure(NamedTuple):
    node: int
    device: int
    name: SpeedName


@dataclass
class Readings:
    """The samples of one launch."""

    devices: dict[DeviceFigure, list[float]] = field(default_factory=dict)
    links: dict[NodePair, list[float]] = field(default_factory=dict)
    # By node: its kind of device, and a hash of that and its packages.
    kinds: dict[int, str] = field(default_factory=dict)
    setups: dict[int, str] = field(default_factory=dict)

    def add(self, other: "Readings") -> None:
        """Pool another launch's samples with these."""
        for figure, samples in other.devices.items():
            self.devices.setdefault(figure, []).extend(samples)
        for pair, samples in other.links.items():
            self.links.setdefault(pair, []).extend(samples)
        self.kinds |= other.kinds
        self.setups |= other.setups


# Returns None if there is no time for it.
Probe = Callable[[ProbeRequest], Readings | None]


@dataclass(frozen=True)
class Fleet:
    """The hosts by their numbers, and the speeds that their history makes usual."""

    hosts: Sequence[str]
    usual: Mapping[FigureKey, float] = field(default_factory=dict)
    shared: bool = False

    def limit(self, name: SpeedName, against: str) -> float:
        """Return the share of the expected speed under which a part is slow."""
        if against == "peers":
            return _OF_PEERS[name]
        return _OF_HISTORY_IF_SHARED if self.shared else _OF_HISTORY[name]

    def suspicion(self, name: SpeedName, against: str) -> float:
        """Return the share under which a part is measured again. It is higher, so that noise hides no slow part."""
        limit = self.limit(name, against)
        return limit + (1 - limit) / 4


@dataclass
class Suspects:
    """What became of the parts that were slow in the first launch, unless the second cleared them."""

    slow: list[SlowPart] = field(default_factory=list)
    doubtful: list[SlowPart] = field(default_factory=list)
