"""Finding a culprit with answers that may be noisy, wrong or missing."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from paceline.records.search import Answer

Item = TypeVar("Item")

_TRIES = 3


class Bounds(NamedTuple):
    """The positions of the last good and the first bad point."""

    good: int
    bad: int
    # Whether the two differ when they are compared with each other.
    confirmed: bool


def retry_while_unsure(ask: Callable[[], Answer]) -> Answer:
    """Ask again while the answer is unsure, a few times at most."""
    answers = (ask() for _ in range(_TRIES))
    return next((answer for answer in answers if answer != Answer.UNSURE), Answer.UNSURE)


def first_bad(count: int, compare: Callable[[int, int], Answer]) -> Bounds:
    """Bisect points of which the first is good and the last bad. `compare(a, b)` says whether b is bad beside a."""
    known = {0: Answer.GOOD, count - 1: Answer.BAD}
    doubted = None
    for _ in range(_TRIES):
        good, bad = _narrow(known, compare)
        confirmed = (good, bad) == (0, count - 1) or retry_while_unsure(lambda: compare(good, bad)) == Answer.BAD  # noqa: B023
        if confirmed or doubted == (good, bad):
            break
        # One wrong answer leads the search to its own point, so it is one of these two.
        doubted = good, bad
        known = {at: answer for at, answer in known.items() if at not in doubted or at in (0, count - 1)}
    return Bounds(good, bad, confirmed)


def _narrow(known: dict[int, Answer], compare: Callable[[int, int], Answer]) -> tuple[int, int]:
    """Add answers to `known` until no untried point lies between the last good and the first bad one."""
    while True:
        bad = min(at for at, answer in known.items() if answer == Answer.BAD)
        good = max(at for at, answer in known.items() if answer == Answer.GOOD and at < bad)
        # The middle of the widest gap, since broken points come in runs.
        tried = sorted(at for at in known if good <= at <= bad)
        low, high = max(pairwise(tried), key=lambda ends: ends[1] - ends[0])
        if high - low == 1:
            return good, bad
        known[(low + high) // 2] = retry_while_unsure(lambda: compare(0, (low + high) // 2))  # noqa: B023


def minimise(items: Sequence[Item], causes: Callable[[Sequence[Item]], bool]) -> list[Item]:
    """Find a subset that `causes` accepts, and no longer does without any one item: Zeller's delta debugging."""
    kept, pieces = list(range(len(items))), 2
    refuted: set[tuple[int, ...]] = set()
    while len(kept) > 1:
        parts = [kept[len(kept) * at // pieces : len(kept) * (at + 1) // pieces] for at in range(pieces)]
        for subset in (*parts, *([at for at in kept if at not in part] for part in parts)):
            if tuple(subset) not in refuted and causes([items[at] for at in subset]):
                kept, pieces = subset, 2 if subset in parts else max(2, pieces - 1)
                break
            refuted.add(tuple(subset))
        else:
            if pieces == len(kept):
                break
            pieces = min(2 * pieces, len(kept))
    return [items[at] for at in kept]
