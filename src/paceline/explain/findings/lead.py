"""A finding in the making, and the words that findings share."""

from collections import Counter
from typing import NamedTuple, TypeVar

from paceline.explain.code import library_name
from paceline.explain.hlo.program import CallStack, Frame
from paceline.records.phrases import cost_figure, size
from paceline.records.profile import Finding

Key = TypeVar("Key")
# What a line has that sets a type.
DTYPE_WORDS = r"float(16|32|64|8)|\bb?f(16|32)\b|dtype|astype|precision|x64"
# Frames of these say how an operation is made, and not which one it is.
_PLUMBING = ("jax/", "jaxlib/", "flax/", "equinox/", "jaxtyping/", "contextlib.py", "functools.py", "<")


class Lead(NamedTuple):
    kind: str
    # It begins in lower case, to follow its place.
    text: str
    place: Frame | None = None
    # The seconds of a step that it is about in each arm, if they were measured, and a short name for them.
    baseline: float = 0
    candidate: float = 0
    name: str = ""

    @property
    def seconds(self) -> float:
        return self.candidate - self.baseline

    def finding(self) -> Finding:
        seconds = self.seconds if self.seconds > 0 else None
        if not self.place:
            return Finding(kind=self.kind, text=f"{self.text[0].upper()}{self.text[1:]}.", seconds=seconds)
        return Finding(kind=self.kind, text=self.text, file=self.place.file, line=self.place.line, seconds=seconds)


class Slowdown(NamedTuple):
    """What is to be explained, in seconds a step."""

    step: float
    # 0 unless the candidate is clearly slower.
    added: float

    def matters(self, seconds: float) -> bool:
        """Tell whether so much more time is worth a finding."""
        return seconds >= max(0.05 * self.added, (0.005 if self.added else 0.03) * self.step)

    def portion(self, seconds: float) -> str:
        """Word some of the added time, to follow `takes`."""
        if not self.added or seconds > 1.25 * self.added:
            return f"{duration(seconds)} more a step"
        if seconds > 0.97 * self.added:
            return f"about all of the {duration(self.added)} that were added"
        return f"{duration(seconds)} of the {duration(self.added)} that were added"


def add_to(amounts: Counter[Key], key: Key, amount: float) -> None:
    """Add to a counter, which holds any number though its type says whole ones."""
    amounts[key] += amount  # type: ignore[assignment]


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{size(seconds)} s"
    return f"{size(1e3 * seconds)} ms" if seconds >= 1e-3 or seconds <= 0 else f"{size(1e6 * seconds)} us"


def volume(count: float) -> str:
    return cost_figure("memory", count) if count >= 1000 else f"{count:.0f} bytes"


def before(text: str, amount: float) -> str:
    return f"({text} before)" if amount else "(none before)"


def function_of(place: Frame) -> str:
    """Name the function that a place is in, to follow `in`."""
    if place.function in ("", "<module>"):
        return place.file.rpartition("/")[2]
    return f"`{place.function}`"


def short_place(place: Frame) -> str:
    return f"{place.file}:{place.line}"


def library_frame(stack: CallStack) -> Frame | None:
    """Find the innermost frame that says which operation this is, under its package's name for the file."""
    named = (frame._replace(file=library_name(frame.file)) for frame in stack)
    return next((frame for frame in named if not frame.file.startswith(_PLUMBING)), None)
