"""Compares the time of the work that both arms share, which shows the machine's noise or a slower runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.explain.findings.lead import Lead, Slowdown, before, duration, short_place
from paceline.explain.findings.tally import Spot, WorkChange, join, where


def drift_of(unchanged: Sequence[WorkChange]) -> Any:
    """Return for each turn how much slower the machine was for the candidate, by the work that both arms share."""
    timed = [each for each in unchanged if np.all(each.baseline.seconds) and np.all(each.candidate.seconds)]
    if len(timed) < 3:
        return np.ones(1)
    ratios = np.array([change.candidate.seconds / change.baseline.seconds for change in timed])
    weights = np.sqrt([change.baseline.mean_seconds for change in timed])
    order = np.argsort(ratios, axis=0)
    middle = np.argmax(np.cumsum(weights[order], axis=0) >= weights.sum() / 2, axis=0)
    turns = np.arange(ratios.shape[1])
    return np.clip(ratios[order[middle, turns], turns], 0.5, 2)


def same_work_lead(unchanged: Sequence[WorkChange], slowdown: Slowdown) -> Lead | None:
    """Say that the work which both arms share is slower, if it clearly is, with the line that has most of that."""
    total = join(unchanged, Spot(None))
    growth = np.atleast_1d(total.candidate.seconds - total.baseline.seconds)
    if not slowdown.added or total.seconds < 0.3 * slowdown.added:
        return None
    # It must stand out from how the turns differ or, with too few of them, from any likely noise.
    noise = 3 * growth.std(ddof=1) / len(growth) ** 0.5 if len(growth) > 2 else 0.25 * total.baseline.mean_seconds
    if total.seconds < min(noise, total.baseline.mean_seconds):
        return None
    top = max(unchanged, key=lambda change: change.seconds)
    rest = total.baseline.mean_seconds - top.baseline.mean_seconds
    # It has most of the growth, and grew at least twice as fast as the rest.
    stands_out = (
        top.seconds > total.seconds / 2
        and top.seconds * rest >= 2 * (total.seconds - top.seconds) * top.baseline.mean_seconds
    )
    change = top if stands_out else total
    old, new = change.baseline.mean_seconds, change.candidate.mean_seconds
    times = f"{duration(new)} a step {before(duration(old), old)}"
    if not stands_out:
        return Lead("operation", f"the same operations take {times}", None, old, new, "the same operations")
    [(label, _)] = (top.candidate.label_seconds - top.baseline.label_seconds).most_common(1)
    kind, place = "collective" if top.spot.collective else "operation", top.spot.place
    name = f"{short_place(place) if place else top.spot.scope} {label}".strip()
    subject = f"the same {label}" if top.baseline.examples else f"`{label}`"
    return Lead(kind, f"{subject}{where(top, label)} takes {times}", place, old, new, name)
