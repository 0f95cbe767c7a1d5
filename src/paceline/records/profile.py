"""Where the time went, and the findings that say why. All times are seconds a step."""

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


class Finding(Record, frozen=True):
    """Something that explains a result, with its place in the user's own code if that is known."""

    kind: str
    text: str
    file: str | None = None
    line: int | None = None
    # How much of a step's added time it explains, if that was measured.
    seconds: float | None = None


class Excerpt(Record, frozen=True):
    """The candidate's source around the `line` of a finding."""

    file: str
    line: int
    # The number of the first of `lines`.
    first: int
    lines: tuple[str, ...]
    # The numbers of those that the baseline does not have.
    changed: tuple[int, ...] = ()


class Portion(Record, frozen=True):
    """A part of a whole, in each arm."""

    name: str
    baseline: float
    candidate: float


class Explanation(Record, frozen=True):
    """What stands behind the findings."""

    # Says how much of the slowdown they explain. Empty if there is none to explain.
    sentence: str = ""
    added_seconds: float | None = None
    # From 0 to 1.
    explained: float | None = None
    # The seconds of a step, and the bytes that are in use at the step's peak. The portions add up to the whole.
    step: tuple[Portion, ...] = ()
    peak: tuple[Portion, ...] = ()
    excerpts: tuple[Excerpt, ...] = ()
    # How long explaining took, after the verdict.
    wall_seconds: float | None = None


class Operation(Record, frozen=True):
    name: str
    part: Part
    seconds: float
    # The line of the user's own code on which most of that time was spent.
    file: str | None = None
    line: int | None = None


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
    # The Python that the device waited for, if the host was sampled. Its part is `idle`.
    waits: tuple[Operation, ...] = ()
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
    findings: tuple[Finding, ...] = ()
    explanation: Explanation | None = None
    notes: tuple[str, ...] = ()
    run: Path | None = None


class ProgramDifference(Record, frozen=True):
    """Two arms compared by their compiled programs, without a trace."""

    sentence: str
    findings: tuple[Finding, ...] = ()
    explanation: Explanation | None = None
    notes: tuple[str, ...] = ()
