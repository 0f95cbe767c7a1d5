"""Percentages and durations as people type them."""

import math
import re
from collections.abc import Mapping

from paceline.records.errors import suggest

_DAY = 86400
# Seconds in each unit.
_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_UNITS |= {"d": _DAY, "day": _DAY}
_LONG_UNITS = {
    "w": 7 * _DAY,
    "week": 7 * _DAY,
    "mo": 30 * _DAY,
    "month": 30 * _DAY,
    "y": 365 * _DAY,
    "year": 365 * _DAY,
}
# In an age a bare m could be minutes or months, and pruning cannot be undone.
_AGE_UNITS = {
    unit: seconds for unit, seconds in (_UNITS | _LONG_UNITS).items() if seconds >= 60 and unit not in ("m", "hr")
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")


def parse_fraction(value: object) -> float:
    """Read a percentage or a fraction: `2%` and `0.02` are both 0.02."""
    text = str(value).strip()
    # A decimal comma is unambiguous here: no percentage reaches a thousand.
    number = text.removesuffix("%").replace(",", ".")
    try:
        fraction = float(number) / (100 if text.endswith("%") else 1)
    except ValueError:
        digits = re.match(_NUMBER, number)
        raise ValueError(f"'{text}' is not a percentage. Did you mean '{digits[0] if digits else 2}%'?") from None
    if fraction >= 0.5 and not text.endswith("%"):
        raise ValueError(f"{text} without a unit would mean {fraction:.0%}. Did you mean '{text}%'?")
    if not 0 < fraction < 1:
        raise ValueError(f"{text} is out of range. Give a percentage above 0% and below 100%, such as 2%.")
    return fraction


def parse_growth(value: object) -> float:
    """Read by how much something may grow. Unlike other fractions it may be `0%`, or `100%` and more."""
    text = str(value).strip()
    if whole := re.fullmatch(r"(0+(?:[.,]0*)?) *%?|([1-9]\d{2,5}(?:\.\d*)?) *%", text):
        return float(whole[2] or 0) / 100
    try:
        return parse_fraction(value)
    except ValueError as error:
        if "out of range" in str(error):
            raise ValueError(f"{text} is out of range. Give a percentage from 0% up, such as 25%.") from None
        raise


def parse_duration(value: object) -> float:
    """Read `90s`, `1h30m`, `2 hours` or `1:30:00`, in seconds. A bare number is seconds."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif clock := re.fullmatch(r"(\d+):(\d\d)", text):
        first, second = clock.groups()
        raise ValueError(f"'{text}' is ambiguous. Write '{first}h{second}m' or '{first}m{second}s'.")
    elif len(text) < 100 and text and not _PART.sub("", text):
        seconds = _add_up(text, _UNITS)
    else:
        raise ValueError(f"'{text}' is not a duration. Write it like 90s, 30m or 1h30m.")
    if not 0 < seconds < math.inf:
        raise ValueError(f"'{text}' leaves no time. Give a duration such as 90s, 30m or 1h30m.")
    return seconds


def parse_age(value: str) -> float | None:
    """Read an age such as `30d` or `2 weeks`, in seconds. Returns None for anything else, which may be a date."""
    text = value.strip().lower()
    if not (age := re.fullmatch(r"(\d{1,3}(?:\.\d+)?) ?([a-z]*?)s?", text)):
        return None
    if age[2] not in _AGE_UNITS:
        raise ValueError(f"'{value}' is not an age. Give it in min, h, d, w, mo or y, such as 30d.")
    return _add_up(age[1] + age[2], _AGE_UNITS)


def _add_up(text: str, units: Mapping[str, int]) -> float:
    """Add up the parts of a text such as `1h30m`, in seconds."""
    seconds = 0.0
    for number, unit in _PART.findall(text):
        # Only a word has a plural: ms is not minutes.
        name = unit.removesuffix("s") if len(unit) > 2 else unit
        if name not in units:
            hint = suggest(unit, ["s", "m", "h", "d", "min", "seconds", "minutes", "hours"])
            raise ValueError(f"'{unit}' in '{text}' is not a unit of time. {hint}")
        seconds += float(number) * units[name]
    return seconds


def format_duration(seconds: float) -> str:
    """Write seconds as `parse_duration` reads them, rounded up to what a person would type."""
    if seconds < 120:
        return f"{math.ceil(seconds)}s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return (f"{hours}h" if hours else "") + (f"{minutes}m" if minutes else "")
