"""Compares the arms' loss curves, to tell whether the candidate still computes the right answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean, median, stdev, variance

from scipy.special import ndtri, stdtrit

# Loss by step number, for one launch.
Curve = Mapping[int, float]

# Early steps, before rounding differences have had time to grow.
EARLY = slice(12, 24)
EARLY_LIMIT = 0.01
LATE_LIMIT = 0.10
# One launch of each arm may have had another seed, which moves the loss by up to this much.
SEED_LIMIT = 0.05
# A jump at the very end hardly moves the last quarter's mean, so the last steps are looked at alone.
LAST_STEPS, JUMP_LIMIT = 3, 0.25
# A loss that doubles for some steps has diverged, though it may recover before the last quarter.
EXPLOSION_LIMIT = 1.0
# By so many a gap must stand out from the steps' own scatter, where no other launch can confirm it.
STANDARD_ERRORS = 5
# The chance that unseeded launches alone make one gap look certain.
_FALSE_ALARM = 0.0005


@dataclass(frozen=True)
class LossFinding:
    """A divergence of the candidate's loss."""

    sentence: str
    # False if another launch could show it to be chance.
    certain: bool


def first_non_finite(curve: Curve) -> int | None:
    return next((step for step, loss in curve.items() if not math.isfinite(loss)), None)


def compare_losses(
    baseline: Sequence[Curve], candidate: Sequence[Curve], *, same_work: bool, last_look: bool, points: int = 1
) -> LossFinding | None:
    """Compare finite curves over the steps that all of them have. So many `points` share the false alarms."""
    steps = sorted(set.intersection(*(set(curve) for curve in (*baseline, *candidate))))
    if len(steps) < 4:
        return next(filter(None, map(rising_loss, candidate)), None) or _pair_by_pair(baseline, candidate, same_work)
    quarter = len(steps) // 4
    late, early = steps[-quarter:], steps[EARLY] if len(steps) >= 16 else steps[len(steps) // 2 :]
    # Synthetic data drives the loss to zero, where any difference is a large share of it.
    floor = 0.1 * abs(baseline[0][steps[0]])
    windows = [(late, LATE_LIMIT)]
    if _jumps(baseline[0], candidate, steps):
        windows.append((steps[-LAST_STEPS:], JUMP_LIMIT))
    if same_work:
        windows.append((early, EARLY_LIMIT))
        if len(exploded := _exploded(baseline[0], candidate, steps, floor)) >= LAST_STEPS:
            windows.append((exploded, EXPLOSION_LIMIT))
    findings = []
    for window, limit in windows:
        baseline_means, candidate_means = _means(baseline, window), _means(candidate, window)
        gap = fmean(candidate_means) - fmean(baseline_means)
        if (abs(gap) if same_work else gap) <= limit * max(abs(fmean(baseline_means)), floor):
            continue
        # Other work may learn more slowly. It is sane as long as it learns.
        if not same_work and window is late and fmean(candidate_means) < fmean(_means(candidate, steps[:quarter])):
            continue
        sentence = (
            f"The candidate's loss diverges: it averages {fmean(candidate_means):.4g} over steps "
            f"{window[0]} to {window[-1]}, and the baseline's {fmean(baseline_means):.4g}."
        )
        if len(baseline_means) > 1 and len(candidate_means) > 1:
            # A few launches can agree by luck, so the scatter of the baseline's steps sets a floor.
            noise = step_noise([baseline[0][step] - baseline[1][step] for step in steps])
            least = -float(ndtri(_FALSE_ALARM / points)) * noise / math.sqrt(len(window) * len(baseline))
            if abs(gap) > max(least, _chance_gap(baseline_means, candidate_means, points)):
                return LossFinding(sentence, certain=True)
            if window is not early:
                findings.append(LossFinding(sentence, certain=False))
        else:
            # One launch cannot show how much launches differ, so its steps stand in at the last look.
            gaps = [candidate[0][step] - baseline[0][step] for step in window]
            one_seed = candidate[0][steps[0]] == baseline[0][steps[0]]
            if window is not early:
                no_chance = one_seed or _stands_out(baseline[0], candidate[0], steps, window)
                findings.append(LossFinding(sentence, certain=last_look and no_chance))
            elif abs(gap) > STANDARD_ERRORS * stdev(gaps) / math.sqrt(len(gaps)):
                beyond_seeds = one_seed or abs(gap) > SEED_LIMIT * max(abs(baseline_means[0]), floor)
                findings.append(LossFinding(sentence, certain=last_look and beyond_seeds))
    return max(findings, key=lambda finding: finding.certain, default=None)


def _pair_by_pair(baseline: Sequence[Curve], candidate: Sequence[Curve], same_work: bool) -> LossFinding | None:
    """Compare pairs that share no steps with each other, as those that were resumed at different ones do not."""
    if len(baseline) == 1:
        return None
    pairs = zip(baseline, candidate, strict=True)
    each = [compare_losses([before], [after], same_work=same_work, last_look=True) for before, after in pairs]
    if not (found := [finding for finding in each if finding]):
        return None
    return LossFinding(found[0].sentence, certain=sum(finding.certain for finding in found) > 1)


def step_noise(values: Sequence[float]) -> float:
    """The standard deviation of one value, spikes included. It is taken from neighbours, so a drift does not count."""
    return math.hypot(*(after - before for before, after in pairwise(values))) / math.sqrt(2 * (len(values) - 1))


def _stands_out(baseline: Curve, candidate: Curve, steps: Sequence[int], window: Sequence[int]) -> bool:
    """Tell whether one pair's gap in a window is more than the scatter that other batches give its later steps."""
    inside = set(window)
    # Scattered steps that were picked for their height would stand out from any noise.
    if max(len(list(run)) for within, run in groupby(steps, inside.__contains__) if within) < LAST_STEPS:
        return False
    noise = step_noise([candidate[step] - baseline[step] for step in steps[len(steps) // 2 :]])
    gap = fmean(candidate[step] - baseline[step] for step in window)
    return abs(gap) > STANDARD_ERRORS * noise / math.sqrt(len(window))


def _exploded(baseline: Curve, candidate: Sequence[Curve], steps: Sequence[int], floor: float) -> list[int]:
    """List the steps at which every launch of the candidate is far above the baseline."""
    return [
        step
        for step in steps
        if all(curve[step] > (1 + EXPLOSION_LIMIT) * max(abs(baseline[step]), floor) for curve in candidate)
    ]


def _jumps(baseline: Curve, candidate: Sequence[Curve], steps: Sequence[int]) -> bool:
    """Tell whether the gap in the last steps is far higher than it was before, as other batches would not make it."""
    gaps = [fmean(curve[step] for curve in candidate) - baseline[step] for step in steps[len(steps) // 2 :]]
    usual = median(gaps)
    return min(gaps[-LAST_STEPS:]) - usual > 6 * 1.48 * median(abs(gap - usual) for gap in gaps)


@dataclass(frozen=True)
class Parting:
    """The first step at which the arms' mean losses differ by more than some share."""

    step: int
    baseline: float
    candidate: float
    # Whether it is more than launches of one arm differ by.
    certain: bool


def repeat_exactly(curves: Sequence[Curve]) -> bool:
    """Tell whether there are several launches, and all have the same loss at each step that they share."""
    first, *others = curves
    return bool(others) and all(first.get(step, loss) == loss for curve in others for step, loss in curve.items())


def find_parting(baseline: Sequence[Curve], candidate: Sequence[Curve], *, tolerance: float = 0) -> Parting | None:
    """Find where the losses first differ by more than `tolerance`, and prefer a step at which that is no chance."""
    pairs = list(zip(baseline, candidate, strict=True))
    steps = sorted({step for before, after in pairs for step in before.keys() & after.keys()})
    if not steps:
        return None
    # A last digit that is rounded the other way is within any tolerance.
    digit = _last_digit(list(baseline[0].values())) if tolerance else 0
    floor = 0.1 * abs(next(iter(baseline[0].values()), 0))
    first = None
    for step in steps:
        both = [(before[step], after[step]) for before, after in pairs if step in before and step in after]
        before, after = zip(*both, strict=True)
        gap = abs(fmean(after) - fmean(before))
        if gap > tolerance * max(abs(fmean(before)), floor) + 1.001 * digit:
            certain = len(both) > 1 and gap > _chance_gap(before, after, tests=len(steps))
            parting = Parting(step, fmean(before), fmean(after), certain)
            if certain:
                return parting
            first = first or parting
    return first


def _last_digit(losses: Sequence[float]) -> float:
    """Return the unit of the last digit that was printed, if that was the third to the sixth."""
    return next((10.0**-digits for digits in range(3, 7) if all(round(loss, digits) == loss for loss in losses)), 0)


def rising_loss(curve: Curve) -> LossFinding | None:
    """Hold a curve against its own start, for a job that was resumed elsewhere in its training."""
    values, quarter = list(curve.values()), len(curve) // 4
    if quarter < 2 or (last := fmean(values[-quarter:])) <= 1.5 * abs(first := fmean(values[:quarter])):
        return None
    return LossFinding(f"The candidate's loss diverges: it rises from {first:.4g} to {last:.4g}.", certain=True)


def _means(curves: Sequence[Curve], steps: Sequence[int]) -> list[float]:
    return [fmean(curve[step] for step in steps) for curve in curves]


def _chance_gap(baseline_means: Sequence[float], candidate_means: Sequence[float], tests: int = 1) -> float:
    """The largest gap between the arms' means that unseeded launches would explain."""
    deviation = math.sqrt((variance(baseline_means) + variance(candidate_means)) / 2)
    quantile = -float(stdtrit(len(baseline_means) + len(candidate_means) - 2, _FALSE_ALARM / tests))
    return deviation * quantile * math.sqrt(1 / len(baseline_means) + 1 / len(candidate_means))
