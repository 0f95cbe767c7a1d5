"""Parses a log's lines into steps, in whichever format fits them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, islice

from paceline.frameworks.base import LogFormat
from paceline.logs.scan import plain
from paceline.records.steps import Size, Step

# The format is chosen from this many matching lines; the rest stream through its parser.
_SAMPLE_LINES = 200
_FIELDS = tuple(field.name for field in fields(Step))


@dataclass(frozen=True)
class Parsed:
    """What one log's lines hold: training steps, or a collective test's rows. Without either, it has no format."""

    format: str | None = None
    # One per step number, sorted.
    steps: tuple[Step, ...] = ()
    # In the log's order, so a size appears once per cycle.
    sizes: tuple[Size, ...] = ()
    # Whether the first step came again after later ones.
    restarted: bool = False


def parse_lines(lines: Iterable[str], formats: Sequence[LogFormat]) -> Parsed:
    """Read the lines in the format that explains most of them. Of equals, the first format wins."""
    finders = {each: re.compile(each.pattern).search for each in formats}
    matching = (line for line in map(plain, lines) if any(find(line) for find in finders.values()))
    while sample := list(islice(matching, _SAMPLE_LINES)):
        parsed_counts = Counter({each: len(list(each.parse(filter(finders[each], sample)))) for each in formats})
        best, count = parsed_counts.most_common(1)[0]
        if count:
            return collect(best.name, best.parse(filter(finders[best], chain(sample, matching))))
    return Parsed()


def _merge(first: Step, later: Step) -> Step:
    """Merge two reports of one step. The first wins, except that no rank's NaN loss is hidden."""
    if later.loss is not None and not math.isfinite(later.loss):
        first = replace(first, loss=later.loss)
    missing = {
        name: value for name in _FIELDS if getattr(first, name) is None and (value := getattr(later, name)) is not None
    }
    return replace(first, **missing) if missing else first


def collect(name: str, parts: Iterable[Step | Size]) -> Parsed:
    """Gather the steps and rows of the format `name`, and merge the reports of each step."""
    steps: dict[int, Step] = {}
    sizes = []
    restarted = False
    for part in parts:
        if isinstance(part, Size):
            sizes.append(part)
        elif part.step in steps:
            # Ranks that share a file may be a step or two apart.
            restarted |= len(steps) > 3 and part.step == next(iter(steps))
            steps[part.step] = _merge(steps[part.step], part)
        else:
            steps[part.step] = part
    return Parsed(name, tuple(steps[number] for number in sorted(steps)), tuple(sizes), restarted)
