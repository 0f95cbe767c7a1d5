"""Compares the losses that `compare_losses` cannot weigh: each pair's last steps, and those that some pairs lack."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from paceline.stats.loss import JUMP_LIMIT, LAST_STEPS, LATE_LIMIT, STANDARD_ERRORS, Curve, LossFinding, step_noise

# A window's gap is held against the median gap of so many steps before it, which takes out what seeds differ by.
_REFERENCE_STEPS = 10


class _Window(NamedTuple):
    steps: Sequence[int]
    reference: Sequence[int]
    limit: float
    # Whether a loss that falls away from the baseline's counts too.
    both_ways: bool = False


class _Gaps(NamedTuple):
    """One pair's candidate loss less its baseline loss, as a share of the latter."""

    by_step: dict[int, float]
    noise: float


def compare_tails(baseline: Sequence[Curve], candidate: Sequence[Curve], *, same_work: bool) -> LossFinding | None:
    """Find a gap that opens at the end of a pair. It is certain if several pairs get so far, and all have it."""
    pairs = [gaps for curves in zip(baseline, candidate, strict=True) if (gaps := _gaps_of(*curves))]
    if not pairs:
        return None
    shared = set.intersection(*(set(pair.by_step) for pair in pairs))
    by_last_step = {max(pair.by_step): list(pair.by_step) for pair in pairs}
    windows = [window for steps in by_last_step.values() for window in _windows(steps, shared, same_work)]
    findings = (_check(window, pairs) for window in windows)
    return max(filter(None, findings), key=lambda finding: finding.certain, default=None)


def _gaps_of(baseline: Curve, candidate: Curve) -> _Gaps | None:
    """Return a pair's gaps, or None if it has too few for a reference or its loss is zero."""
    steps = sorted(baseline.keys() & candidate.keys())
    if len(steps) < _REFERENCE_STEPS + LAST_STEPS or not (floor := 0.1 * abs(baseline[steps[0]])):
        return None
    gaps = {step: (candidate[step] - baseline[step]) / max(abs(baseline[step]), floor) for step in steps}
    return _Gaps(gaps, step_noise(list(gaps.values())))


def _windows(steps: Sequence[int], shared: set[int], same_work: bool) -> Iterator[_Window]:
    for length in range(LAST_STEPS, 0, -1):
        yield _Window(steps[-length:], steps[-length - _REFERENCE_STEPS : -length], JUMP_LIMIT)
    # The losses of other work drift apart by themselves.
    if not (same_work and shared):
        return
    reference = sorted(shared)[-_REFERENCE_STEPS:]
    if beyond := [step for step in steps if step > reference[-1]]:
        yield _Window(beyond, reference, LATE_LIMIT, both_ways=True)
        yield _Window(beyond[3 * len(beyond) // 4 :], reference, LATE_LIMIT, both_ways=True)


def _check(window: _Window, pairs: Sequence[_Gaps]) -> LossFinding | None:
    """Weigh a window over the pairs that have all of its steps."""
    needed = {*window.steps, *window.reference}
    reaching = [pair for pair in pairs if pair.by_step.keys() >= needed]
    shifts = [
        fmean(pair.by_step[step] for step in window.steps) - median(pair.by_step[step] for step in window.reference)
        for pair in reaching
    ]
    sign = -1 if window.both_ways and fmean(shifts) < 0 else 1
    variance = fmean(pair.noise**2 for pair in reaching) * (1 / len(window.steps) + 1 / len(window.reference))
    if sign * fmean(shifts) <= max(window.limit, STANDARD_ERRORS * math.sqrt(variance / len(reaching))):
        return None
    first, last = window.steps[0], window.steps[-1]
    where = f"at step {first}" if first == last else f"over steps {first} to {last}"
    direction = "rises" if sign > 0 else "falls"
    return LossFinding(
        f"The candidate's loss diverges: {where} it {direction} by {sign * fmean(shifts):.0%} of the baseline's.",
        certain=len(reaching) > 1 and all(sign * shift > window.limit for shift in shifts),
    )
