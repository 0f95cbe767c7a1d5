"""A step's time and its peak memory, each split into portions for a pair of stacked bars."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

from paceline.records.base import ARMS, Arm
from paceline.records.profile import Explanation, Portion
from paceline.reports import wording
from paceline.reports.tables import Table, portions_table

_COLOURS = ("#d55e00", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#6f4e9c", "#8c6d31")
# For what is only "other", so that the colours lead to the findings.
_GREYS = ("#a9b2bb", "#d8dde2", "#7d8791")


class StackedBar(NamedTuple):
    arm: Arm
    total: str
    # Of each portion, in percent of the longer bar.
    widths: Sequence[float]


class Split(NamedTuple):
    title: str
    bars: Sequence[StackedBar]
    # It has a row for each portion, which is the legend of the portion's colour.
    table: Table
    colours: Sequence[str]


def splits(explanation: Explanation | None) -> list[Split]:
    """Split the step time and the peak memory, as far as they were measured."""
    if not explanation:
        return []
    both = (
        _split("One step", explanation.step, wording.rough_seconds),
        _split("Memory at the peak", explanation.peak, wording.memory),
    )
    return [split for split in both if split]


def _split(title: str, portions: Sequence[Portion], write: Callable[[float], str]) -> Split | None:
    # The bars are drawn from the last portion to the first, so that they agree on the left and part on the right.
    portions = sorted(portions, key=lambda portion: portion.baseline - portion.candidate)
    sizes = {arm: [max(getattr(portion, arm), 0) for portion in portions] for arm in ARMS}
    if not (longest := max(map(sum, sizes.values()))):
        return None
    bars = [StackedBar(arm, write(sum(own)), [100 * size / longest for size in own]) for arm, own in sizes.items()]
    vivid, grey = cycle(_COLOURS), cycle(_GREYS)
    colours = [next(grey if portion.name.startswith("other") else vivid) for portion in portions]
    return Split(title, bars, portions_table("", portions, write), colours)
