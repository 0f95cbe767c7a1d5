"""Numbers from log lines."""

import re

# It must end the word: a field such as 1.2.3 is damaged, and reads as missing.
NUMBER = r"[-+]?(?:(?:\d{1,30}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))(?!\w|\.\d)"


def labelled_number(label: str) -> re.Pattern[str]:
    """A pattern for the number that follows `label`, which is a regular expression."""
    return re.compile(rf"(?:{label})\s*({NUMBER})")


def read_number(field: re.Pattern[str], line: str, *, per: float = 1.0) -> float | None:
    """The field's number in this line, divided by `per`, or None if the line lacks it."""
    found = field.search(line)
    return float(found[1]) / per if found else None


def period_of(rate: float | None) -> float | None:
    """Turn a rate per second into the seconds that each takes. None unless the rate is positive."""
    return 1 / rate if rate and rate > 0 else None
