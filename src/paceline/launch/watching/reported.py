"""The figures that a program reports about its whole run, as the runner of madengine's scripts does."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

Figures = dict[Literal["higher", "lower"], dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]]

_FIGURES = TypeAdapter(Figures)
_LEAD = b"\npaceline reported: "
_TAIL_BYTES = 1 << 20


def reported_figures(log: Path) -> Figures:
    """Read the figures from the end of a rank's log, by whether higher or lower is better."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            _, found, rest = (b"\n" + file.read()).rpartition(_LEAD)
        return _FIGURES.validate_json(rest.partition(b"\n")[0]) if found else {}
    except (OSError, ValueError):
        return {}
