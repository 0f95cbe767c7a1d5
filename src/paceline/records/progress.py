"""How a long job tells of its progress."""

from typing import NamedTuple

from paceline.records.base import Say


def _ignore(line: str) -> None:
    """Drop a line: the Python interface prints nothing."""


class Progress(NamedTuple):
    # For lines that stay.
    say: Say = _ignore
    # For the passing state.
    status: Say = _ignore


QUIET = Progress()
