"""What the drivers said of the GPUs while a launch ran."""

from paceline.records.base import Record


class GpuTelemetry(Record, frozen=True):
    """One GPU during one launch."""

    host: str
    index: int
