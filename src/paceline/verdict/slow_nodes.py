"""Names the nodes that set the pace of a run."""

from collections.abc import Sequence
from typing import TypeVar

from paceline.records.launch import Launch
from paceline.records.result import GateResult, RunResult

Judged = TypeVar("Judged", GateResult, RunResult)


def find_slow_nodes(launches: Sequence[Launch]) -> tuple[str, ...]:
    """List the hosts that are clearly slower than their peers in these launches."""
    return ()


def with_slow_nodes(result: Judged, launches: Sequence[Launch]) -> Judged:
    """Add the slow nodes of a run's launches to its result."""
    return result
