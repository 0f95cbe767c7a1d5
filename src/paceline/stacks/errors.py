"""Bad input that belongs to one key of a stack."""

from collections.abc import Iterator
from contextlib import contextmanager

from paceline.records.base import Arm
from paceline.records.errors import InputError


class StackError(InputError):
    """Bad input under one key of a stack. The caller knows the arm, and adds the place in the spec."""

    def __init__(self, message: str, *, key: str) -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def about(key: str, place: str = "") -> Iterator[None]:
    """Turn an InputError raised inside into a StackError for `key`, with `place` before its message."""
    try:
        yield
    except InputError as error:
        raise StackError(f"{place}{error}", key=key) from None


@contextmanager
def in_arm(arm: Arm) -> Iterator[None]:
    """Start the message of a StackError raised inside with ARM.KEY."""
    try:
        yield
    except StackError as error:
        raise StackError(f"{arm}.{error.key}: {error}", key=error.key) from None
