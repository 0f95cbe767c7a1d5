"""What a launch costs besides its steps: start-up, compilation and memory."""

from typing import Literal

from paceline.records.base import Record

CostName = Literal["startup", "compile", "recompiles", "memory", "host_memory"]
UNITS: dict[CostName, str] = {
    "startup": "s",
    "compile": "s",
    "recompiles": "count",
    "memory": "bytes",
    "host_memory": "bytes",
}


class CostChange(Record, frozen=True):
    """One cost of both arms: the median over their launches, each on its worst rank."""

    name: CostName
    unit: str
    baseline: float
    candidate: float
    # Whether the candidate's is clearly higher.
    grew: bool = False
    # Its entry in gate.max_growth, and whether it is over that. None where there is no limit, or it is not yet clear.
    limit: float | None = None
    over_limit: bool | None = None
