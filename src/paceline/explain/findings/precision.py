"""Tells whether products and arrays have moved to a wider type."""

from collections import Counter

from paceline.explain.findings.tally import WorkChange
from paceline.explain.hlo.program import bits_of


def _rank(precision: str) -> tuple[int, bool, bool]:
    return bits_of(precision), precision != "tf32", "highest" in precision


def shifted_precision(old: Counter[str], new: Counter[str]) -> tuple[str, str] | None:
    """Return a narrower type that has lost FLOPs, and the wider one that has gained them."""
    lost, gained, least = old - new, new - old, 0.01 * old.total()
    pairs = [(narrow, wide) for narrow in lost for wide in gained if _rank(narrow) < _rank(wide)]
    best = max(pairs, key=lambda pair: min(lost[pair[0]], gained[pair[1]]), default=None)
    return best if best and min(lost[best[0]], gained[best[1]]) > least else None


def writes_wider(change: WorkChange, share: float = 0.5) -> bool:
    """Tell whether this share of the results that had a narrow type now have a wider one."""
    old, new = change.baseline.written, change.candidate.written
    lost, gained = old - new, new - old
    return any(
        narrow < wide and lost[narrow] >= share * old[narrow] and gained[wide] >= lost[narrow]
        for narrow in lost
        for wide in gained
    )
