"""Compares the arms' loss curves, to tell whether the candidate still computes the right answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, median, stdev, variance

from scipy.special import stdtrit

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


@dataclass(frozen=True)
class LossFinding:
    """A divergence of the candidate's loss."""

    sentence: str
    # False if another launch could show it to be chance.
    certain: bool


def first_non_finite(curve: Curve) -> int | None:
    return next((step for step, loss in curve.items() if not math.isfinite(loss)), None)


def compare_losses(
    baseline: Sequence[Curve], candidate: Sequence[Curve], *, same_work: bool, last_look: bool
) -> LossFinding | None:
    """Compare the finite curves of pairs: of all, and then of the longest, as far as those go on."""
    lengths = [len(before.keys() & after.keys()) for before, after in zip(baseline, candidate, strict=True)]
    findings = []
    for least in sorted({min(lengths), *sorted(lengths)[-2:]}):
        before, after = (
            [curve for curve, length in zip(arm, lengths, strict=True) if length >= least]
            for arm in (baseline, candidate)
        )
        all_pairs = len(before) == len(lengths)
        # The early steps, and a verdict from one pair, are left to the comparison that has every pair.
        findings.append(
            _compare_shared(before, after, same_work=same_work, with_early=all_pairs, last_look=last_look and all_pairs)
        )
    return max(filter(None, findings), key=lambda finding: finding.certain, default=None)


def _compare_shared(
    baseline: Sequence[Curve], candidate: Sequence[Curve], *, same_work: bool, with_early: bool, last_look: bool
) -> LossFinding | None:
    """Compare curves over the steps that all of them have."""
    steps = sorted(set.intersection(*(set(curve) for curve in (*baseline, *candidate))))
    if len(steps) < 4:
        return next(filter(None, map(rising_loss, candidate)), None)
    quarter = len(steps) // 4
    late, early = steps[-quarter:], steps[EARLY] if len(steps) >= 16 else steps[len(steps) // 2 :]
    # Synthetic data drives the loss to zero, where any difference is a large share of it.
    floor = 0.1 * abs(baseline[0][steps[0]])
    windows = [(late, LATE_LIMIT)]
    for length in range(_jumped_steps(baseline[0], candidate, steps), 0, -1):
        windows.append((steps[-length:], JUMP_LIMIT if length > 1 else EXPLOSION_LIMIT))
    if same_work and with_early:
        windows.append((early, EARLY_LIMIT))
    if same_work and len(exploded := _exploded(baseline[0], candidate, steps, floor)) >= LAST_STEPS:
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
        sentence = _divergence_sentence(window, fmean(baseline_means), fmean(candidate_means))
        if len(baseline_means) > 1 and len(candidate_means) > 1:
            if abs(gap) > _chance_gap(baseline_means, candidate_means):
                return LossFinding(sentence, certain=True)
            if window is not early:
                findings.append(LossFinding(sentence, certain=False))
        else:
            # One launch cannot show how much launches differ, so its steps stand in at the last look.
            gaps = [candidate[0][step] - baseline[0][step] for step in window]
            if window is not early:
                # One step may be one hard batch.
                findings.append(LossFinding(sentence, certain=last_look and (window is late or len(window) > 1)))
            elif abs(gap) > 5 * stdev(gaps) / math.sqrt(len(gaps)):
                same_seed = candidate[0][steps[0]] == baseline[0][steps[0]]
                beyond_seeds = same_seed or abs(gap) > SEED_LIMIT * max(abs(baseline_means[0]), floor)
                findings.append(LossFinding(sentence, certain=last_look and beyond_seeds))
    return max(findings, key=lambda finding: finding.certain, default=None)


def _divergence_sentence(window: Sequence[int], baseline: float, candidate: float) -> str:
    loss = f"averages {candidate:.4g} over steps {window[0]} to {window[-1]}"
    if len(window) == 1:
        loss = f"is {candidate:.4g} at step {window[0]}"
    return f"The candidate's loss diverges: it {loss}, and the baseline's {baseline:.4g}."


def _exploded(baseline: Curve, candidate: Sequence[Curve], steps: Sequence[int], floor: float) -> list[int]:
    """List the steps at which every launch of the candidate is far above the baseline."""
    return [
        step
        for step in steps
        if all(curve[step] > (1 + EXPLOSION_LIMIT) * max(abs(baseline[step]), floor) for curve in candidate)
    ]


def _jumped_steps(baseline: Curve, candidate: Sequence[Curve], steps: Sequence[int]) -> int:
    """Count the last steps whose gap is far higher than it was before, as other batches would not make it."""
    gaps = [fmean(curve[step] for curve in candidate) - baseline[step] for step in steps[len(steps) // 2 :]]
    usual = median(gaps)
    highest = usual + 6 * 1.48 * median(abs(gap - usual) for gap in gaps)
    return len(list(takewhile(lambda gap: gap > highest, reversed(gaps[-LAST_STEPS:]))))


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
    quantile = -float(stdtrit(len(baseline_means) + len(candidate_means) - 2, 0.0005 / tests))
    return deviation * quantile * math.sqrt(1 / len(baseline_means) + 1 / len(candidate_means))
