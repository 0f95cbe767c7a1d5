"""One reading of a GPU's sensors."""

from typing import NamedTuple

# Not a round number, which steps of a round length would always meet in the same phase.
PERIOD_SECONDS = 0.33
# How far back a reading may reach: one that a driver calls instant, and one that it averages over a second.
INSTANT_LAG, AVERAGE_LAG = 0.25, 1.25


class SensorReading(NamedTuple):
    number: int
    uuid: str
    # It shows nothing that happened more than so many seconds ago.
    lag: float
    # Under the names of the record `GpuTelemetry`. None where the driver does not say.
    values: dict[str, float | None]
