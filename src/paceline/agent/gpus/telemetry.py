"""Samples the GPUs' clocks, power and temperature."""

from typing import Literal, TypedDict


class TelemetryRequest(TypedDict):
    kind: Literal["telemetry"]
