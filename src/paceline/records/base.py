"""What all records share."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, PlainSerializer

Arm = Literal["baseline", "candidate"]
ARMS: tuple[Arm, Arm] = ("baseline", "candidate")

# Takes one sentence about what is happening now.
Say = Callable[[str], None]

# JSON has no NaN or infinity, and null means "not logged", so they are written as "nan" and "inf".
Loss = Annotated[
    float | None,
    PlainSerializer(lambda loss: loss if loss is None or math.isfinite(loss) else str(loss), when_used="json"),
]


class Record(BaseModel, frozen=True):
    """A frozen value that may be stored. Add fields with defaults, and never rename or remove one."""
