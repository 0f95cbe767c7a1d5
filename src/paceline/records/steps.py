"""What a workload reports as it runs."""

from dataclasses import dataclass, field

from paceline.records.base import Loss, Record


@dataclass(frozen=True, slots=True)
class Step:
    """One training step. None means that the log does not say."""

    step: int
    seconds: float | None = None
    tokens_per_s_per_device: float | None = None
    tflops_per_device: float | None = None
    loss: Loss = None
    # The step's work over all devices, in the log's own unit: tokens or sequences.
    batch: float | None = None
    # On held-out data.
    eval_loss: Loss = None
    # When it was logged, in seconds after the first step: by the line's timestamp, or by Paceline's clock.
    # Two reports of a step are equal whenever they were logged.
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Size:
    """One out-of-place row of a collective test. A size appears once per cycle of the test."""

    bytes: int
    bus_gb_per_s: float
    seconds: float
    wrong: int = 0


@dataclass(frozen=True, slots=True)
class Dropped:
    """A step that is not scored."""

    step: int
    reason: str


class Summary(Record, frozen=True):
    """Medians over the steady steps, and the sustained figures: work over elapsed time, pauses included."""

    step_seconds: float | None = None
    tokens_per_s_per_device: float | None = None
    tflops_per_device: float | None = None
    steady_steps: int = 0
    sustained_step_seconds: float | None = None
    sustained_tokens_per_s_per_device: float | None = None


class Rounding(Record, frozen=True):
    """The most by which printing can have shifted a log's figures, as a share of each. None if it lacks one."""

    seconds: float | None = None
    tokens_per_s_per_device: float | None = None
