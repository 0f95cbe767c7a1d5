"""What the drivers said of the GPUs while a launch ran."""

from dataclasses import dataclass

from paceline.records.base import Record


@dataclass(frozen=True, slots=True)
class GpuTelemetry:
    """One GPU during one launch. Figures are means over its samples, and None where the driver gives none."""

    host: str
    # Its number in the vendor's tool.
    index: int
    samples: int = 0
    # Whether the samples are of this launch's steady steps alone. Otherwise they may show other arms, or start-up.
    steady: bool = False
    clock_mhz: float | None = None
    # The clock's standard deviation.
    clock_spread_mhz: float | None = None
    memory_clock_mhz: float | None = None
    watts: float | None = None
    peak_celsius: float | None = None
    # The shares of the time in which it worked, and in which each cause held its clock down.
    busy: float | None = None
    power_cap: float | None = None
    thermal_slowdown: float | None = None
    hardware_slowdown: float | None = None


class ArmTelemetry(Record, frozen=True):
    """The GPUs that worked for one arm, over its launches. The clock and the power are one GPU's, on average."""

    gpus: int
    # Whether the figures are of this arm's steady steps alone.
    steady: bool
    clock_mhz: float | None = None
    watts: float | None = None
    peak_celsius: float | None = None
