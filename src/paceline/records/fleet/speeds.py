"""How fast a fleet's devices and links are, and which of them are slow."""

from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from paceline.records.base import Record
from paceline.records.diagnosis import Diagnosis

NODES_FORMAT = 1
# In FLOP/s, and the other two in bytes a second.
SpeedName = Literal["matmul", "memory", "network"]
DEVICE_SPEEDS: tuple[SpeedName, ...] = ("matmul", "memory")
# `measured` means that nothing is slow, but that some part has nothing to be compared with.
NodesOutcome = Literal["healthy", "measured", "slow", "inconclusive", "failed"]


class FigureKey(NamedTuple):
    """What must be the same for two runs' figures to be compared, besides the stack."""

    host: str
    # A hash of its hardware and installed packages.
    setup: str
    name: SpeedName
    # None for the network.
    device: int | None


class Speed(Record, frozen=True):
    """The median of some samples, and what it is held against: its peers' median, and its own history."""

    value: float
    peers: float | None = None
    usual: float | None = None


class DeviceSpeeds(Record, frozen=True):
    host: str
    device: int
    kind: str
    matmul: Speed
    memory: Speed


class LinkSpeed(Record, frozen=True):
    hosts: tuple[str, str]
    # Counted from 1. None for a pair that was only measured to confirm a suspect.
    round: int | None
    speed: Speed


class SlowPart(Record, frozen=True):
    """Some devices of a node, all of them (`node`), its `network`, or the one `link` between two hosts."""

    part: Literal["device", "node", "network", "link"]
    hosts: tuple[str, ...]
    devices: tuple[int, ...] = ()
    measure: SpeedName
    value: float
    expected: float
    against: Literal["peers", "history"]
    text: str = ""


class NodesResult(Record, frozen=True):
    format: int = NODES_FORMAT
    outcome: NodesOutcome
    headline: str
    slow_nodes: tuple[str, ...] = ()
    # Neither end of such a link is slow with other nodes.
    slow_links: tuple[tuple[str, ...], ...] = ()
    # Those that crashed, hung or failed their checks.
    failed_nodes: tuple[str, ...] = ()
    # What a second launch confirmed, and what it could neither confirm nor clear. The slowest come first.
    slow: tuple[SlowPart, ...] = ()
    doubtful: tuple[SlowPart, ...] = ()
    hosts: tuple[str, ...] = ()
    devices: tuple[DeviceSpeeds, ...] = ()
    links: tuple[LinkSpeed, ...] = ()
    rounds: int = 0
    confirming_rounds: int = 0
    # How many pairs of hosts are not in `links`.
    unmeasured_pairs: int = 0
    diagnosis: Diagnosis | None = None
    notes: tuple[str, ...] = ()
    run: Path | None = None
    report: Path | None = None


class NodesEntry(Record, frozen=True):
    """What the history keeps of one measurement."""

    format: int = NODES_FORMAT
    time: datetime
    figures: tuple[tuple[FigureKey, float], ...]


def speed_text(name: SpeedName, value: float) -> str:
    """Write a speed with its unit, such as `612 TFLOP/s` or `48.1 GB/s`."""
    steps = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"))
    factor, prefix = next((each for each in steps if value >= 0.9995 * each[0]), (1e3, "k"))
    return f"{value / factor:.3g} {prefix}{'FLOP' if name == 'matmul' else 'B'}/s"
