"""The whole spec."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, model_validator

from paceline.records.base import Arm
from paceline.records.costs import CostName
from paceline.spec.cluster import AnyClusterSpec, Line, LocalSpec
from paceline.spec.notify import Notifications
from paceline.spec.stack import Stack
from paceline.spec.values import Duration, Fraction, Growth
from paceline.spec.workload import Workload

# Three to warm up, and enough to time.
FEWEST_STEPS = 8


def _on_or_off(value: object) -> object:
    # YAML reads a bare on or off as a boolean.
    return ("on" if value else "off") if isinstance(value, bool) else value


class Gate(BaseModel, frozen=True, extra="forbid"):
    """How the arms are compared."""

    tolerance: Fraction = 0.02
    budget: Duration = 1800.0
    turns: Annotated[Literal["auto", "on", "off"], BeforeValidator(_on_or_off)] = "auto"
    # The standard deviation of one pair's ratio, if it is known from earlier gates on these nodes.
    launch_noise: Fraction | None = None
    # The longest wait for a launch's first step, and for each later one. By default they follow the pace so far.
    start_timeout: Duration | None = None
    hang_timeout: Duration | None = None
    # A launch is ended after so many steps. Without it, only a watched workload is ended early.
    steps: int | None = Field(default=None, ge=FEWEST_STEPS)
    max_pairs: int = Field(default=64, ge=1, le=64)
    # By how much each cost may grow, and by how much the loss may differ at any step.
    max_growth: dict[CostName, Growth] = {}
    loss_tolerance: Fraction | None = None
    # After a pass, go on until a gain of the tolerance is shown or ruled out.
    settle_gain: bool = False
    # Whether a regression's result has its `profile`.
    profile: bool = False
    # Whether one more launch of each arm may be made for the findings. A resolved spec always has `profile`, so this
    # keeps whether the user gave that as false.
    explain: bool = True

    @model_validator(mode="before")
    @classmethod
    def _explain_as_profile_says(cls, given: object) -> object:
        if isinstance(given, dict) and "profile" in given:
            return {"explain": given["profile"]} | given
        return given


class MatrixPoint(BaseModel, frozen=True, extra="forbid"):
    """A spec's place in the matrix that it came from."""

    # By the axes' keys.
    values: dict[str, JsonValue]
    # How many points share the rate of false alarms.
    total: int = Field(ge=1)


class Spec(BaseModel, frozen=True, extra="forbid"):
    workload: Workload
    baseline: Stack = Stack()
    candidate: Stack = Stack()
    cluster: AnyClusterSpec = LocalSpec()
    gate: Gate = Gate()
    notify: Notifications = ()
    # False keeps the run out of the history, and a name is its stack's name there.
    history: bool | Line = True
    # Where relative paths start, and the workload's working directory.
    folder: Path
    point: MatrixPoint | None = Field(default=None, exclude_if=lambda point: point is None)

    @property
    def private_folders(self) -> bool:
        """Whether each launch works in a copy of `folder`, and not in the folder itself."""
        with_refs = self.baseline.ref is not None or self.candidate.ref is not None
        return with_refs or self.workload.watched or self.workload.framework == "pytest"

    def stack(self, arm: Arm) -> Stack:
        return self.baseline if arm == "baseline" else self.candidate

    def workload_of(self, arm: Arm) -> Workload:
        """Return the workload with this arm's command and options on top."""
        workload, stack = self.workload, self.stack(arm)
        own = {"options": workload.options | stack.options, "command": stack.command or workload.command}
        return workload.model_copy(update=own)
