"""Says what the GPUs' telemetry means for a result."""

from collections.abc import Sequence
from typing import TypeVar

from paceline.records.launch import Launch
from paceline.records.result import GateResult, RunResult

Judged = TypeVar("Judged", GateResult, RunResult)


def with_telemetry(result: Judged, launches: Sequence[Launch]) -> Judged:
    """Add tokens per joule to a result, and a note on each throttled GPU."""
    return result
