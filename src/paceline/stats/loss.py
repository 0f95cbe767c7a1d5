"""Compares the arms' loss curves, to tell whether the candidate still computes the right answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance

from scipy.special import stdtrit

# Loss by step number, for one launch.
Curve = Mapping[int, float]

# Early steps, before rounding differences have had time to grow.
EARLY = slice(12, 24)
EARLY_LIMIT = 0.01
LATE_LIMIT = 0.10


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
    """Compare finite curves over the steps that all of them have."""
    steps = sorted(set.intersection(*(set(curve) for curve in (*baseline, *candidate))))
    if len(steps) < 4:
        return next(filter(None, map(_rising_loss, candidate)), None)
    quarter = len(steps) // 4
    late, early = steps[-quarter:], steps[EARLY] if len(steps) >= 16 else steps[len(steps) // 2 :]
    # Synthetic data drives the loss to zero, where any difference is a large share of it.
    floor = 0.1 * abs(baseline[0][steps[0]])
    windows = [(late, LATE_LIMIT)]
    if same_work:
        windows.append((early, EARLY_LIMIT))
    findings = []
    for window, limit in windows:
        baseline_means, candidate_means = _means(baseline, window), _means(candidate, window)
        gap = fmean(candidate_means) - fmean(baseline_means)
        if (abs(gap) if same_work else gap) <= limit * max(abs(fmean(baseline_means)), floor):
            continue
        # Other work may learn more slowly. It is sane as long as it learns.
        if not same_work and fmean(candidate_means) < fmean(_means(candidate, steps[:quarter])):
            continue
        sentence = (
            f"The candidate's loss diverges: it averages {fmean(candidate_means):.4g} over steps "
            f"{window[0]} to {window[-1]}, and the baseline's {fmean(baseline_means):.4g}."
        )
        if len(baseline_means) > 1 and len(candidate_means) > 1:
            if abs(gap) > _chance_gap(baseline_means, candidate_means):
                return LossFinding(sentence, certain=True)
            if window is late:
                findings.append(LossFinding(sentence, certain=False))
        else:
            # One launch cannot show how much launches differ, so its steps stand in at the last look.
            gaps = [candidate[0][step] - baseline[0][step] for step in window]
            if window is late or abs(gap) > 5 * stdev(gaps) / math.sqrt(len(gaps)):
                findings.append(LossFinding(sentence, certain=last_look))
    return findings[0] if findings else None


def _rising_loss(curve: Curve) -> LossFinding | None:
    """Hold a curve against its own start, for a job that was resumed elsewhere in its training."""
    values, quarter = list(curve.values()), len(curve) // 4
    if quarter < 2 or (last := fmean(values[-quarter:])) <= 1.5 * abs(first := fmean(values[:quarter])):
        return None
    return LossFinding(f"The candidate's loss diverges: it rises from {first:.4g} to {last:.4g}.", certain=True)


def _means(curves: Sequence[Curve], steps: Sequence[int]) -> list[float]:
    return [fmean(curve[step] for step in steps) for curve in curves]


def _chance_gap(baseline_means: Sequence[float], candidate_means: Sequence[float]) -> float:
    """The largest gap between the arms' means that unseeded launches would explain."""
    deviation = math.sqrt((variance(baseline_means) + variance(candidate_means)) / 2)
    quantile = -float(stdtrit(len(baseline_means) + len(candidate_means) - 2, 0.0005))
    return deviation * quantile * math.sqrt(1 / len(baseline_means) + 1 / len(candidate_means))
