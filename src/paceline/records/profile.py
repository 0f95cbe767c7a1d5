"""Where the time went. All times are seconds a step."""

from pathlib import Path
from typing import Literal

from paceline.records.base import Record

Part = Literal["matmul", "attention", "other", "exposed_communication", "idle"]
PART_NAMES: dict[Part, str] = {
    "matmul": "matrix products",
    "attention": "attention",
    "other": "other compute",
    "exposed_communication": "exposed communication",
    "idle": "idle time",
}


class Operation(Record, frozen=True):
    name: str
    part: Part
    seconds: float


class RankProfile(Record, frozen=True):
    """One device. Its `parts` add up to `step_seconds`; hidden communication runs behind them."""

    rank: str
    step_seconds: float
    parts: dict[Part, float]
    hidden_communication: float


class Profile(Record, frozen=True):
    """Where one arm's time went. The top level is the slowest rank's: the one that the others wait for."""

    steps: int
    step_seconds: float
    parts: dict[Part, float]
    hidden_communication: float
    slowest_rank: str
    ranks: tuple[RankProfile, ...]
    # Longest first.
    operations: tuple[Operation, ...]
    traces: tuple[Path, ...] = ()
    run: Path | None = None


class Shift(Record, frozen=True):
    """The time of one part or operation in each arm."""

    name: str
    part: Part
    baseline: float
    candidate: float

    @property
    def seconds(self) -> float:
        return self.candidate - self.baseline


class ProfileDifference(Record, frozen=True):
    """Two profiles compared. `parts` and `operations` start with what explains most of the difference."""

    sentence: str
    parts: tuple[Shift, ...]
    operations: tuple[Shift, ...]
    baseline: Profile
    candidate: Profile
    run: Path | None = None
