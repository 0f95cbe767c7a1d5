"""What the history keeps of a run, and what it finds over many."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from paceline.records.base import Record

ENTRY_FORMAT = 1


class Entry(Record, frozen=True):
    """One run in the history. Runs with the same workload, stack, platform and unit are one series."""

    format: int = ENTRY_FORMAT
    id: str
    time: datetime
    source: Literal["paceline", "madengine", "rccl-gate"] = "paceline"
    workload: str
    stack: str
    platform: str
    unit: str
    # A hash of the baseline's workload and processes, since unlike programs may have one name.
    work: str = ""
    nodes: tuple[str, ...] = ()
    # A gate's, or `ok` or `failed` for one arm alone.
    verdict: str
    headline: str = ""
    # The candidate's, or that of the only arm.
    value: float | None = None
    baseline_value: float | None = None
    ratio: float | None = None
    pair_ratios: tuple[float, ...] = ()
    took_turns: bool = False
    # What really ran, by names such as `image` or `version jax`.
    ran: dict[str, str] = {}
    baseline_ran: dict[str, str] = {}
    run: Path | None = None


class TrendChange(Record, frozen=True):
    """A step or a drift in a series."""

    kind: Literal["step", "drift"]
    # The first run that shows it, and for a drift the last.
    time: datetime
    entry: str
    until: datetime | None = None
    # Throughput after it over throughput before.
    ratio: float
    # What differed from the run before, as sentences.
    changed: tuple[str, ...] = ()


class TrendPoint(Record, frozen=True):
    """One run of a series, as measured and as fitted."""

    entry: str
    time: datetime
    # Both relative to the first run.
    level: float
    fitted: float


class Trend(Record, frozen=True):
    """One series over time, with the changes that were found in it."""

    workload: str
    stack: str
    platform: str
    unit: str
    # What is followed: the ratio to a same-node baseline, such ratios multiplied up, or the raw figure.
    basis: Literal["ratio", "chained", "raw", "baseline"]
    runs: int
    changes: tuple[TrendChange, ...] = ()
    noise: float | None = None
    # What would be found four times in five, once it had lasted three runs.
    smallest_drop: float | None = None
    points: tuple[TrendPoint, ...] = ()
