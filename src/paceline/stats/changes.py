"""Steps and drift in a series of log throughputs. docs/history.md explains the method."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

MIN_RUNS = 6
# The chance that a flat series shows a step, and likewise a dip or a drift.
_ALARM = 0.008
_LONGEST_DIP = 30
_SHORTEST_DRIFT = 5
# Smaller changes are not worth a night's search, and exact figures would otherwise have no noise at all.
_LEAST_NOISE = 5e-4
_RUNS_TO_SEE = 3


class LevelShift(NamedTuple):
    # The first run that shows it, and the last that adds to it: the same for a step.
    first: int
    last: int
    size: float


class Fit(NamedTuple):
    shifts: list[LevelShift]
    fitted: Any
    noise: float
    smallest: float


class _Model(NamedTuple):
    fitted: Any
    # In which parts the series falls, each flat or a ramp. By their first runs.
    steps: tuple[int, ...] = ()
    ramps: tuple[tuple[int, int], ...] = ()


def fit_levels(levels: Any) -> Fit:
    """For runs that each measure the level with noise of their own."""
    y = _without_spikes(np.array(levels, float), rough := _rough_noise(np.diff(levels)) / math.sqrt(2))
    model = _explain(y, 0, rough, depth=0)
    fitted = model.fitted
    shifts = [LevelShift(at, at, float(fitted[at] - fitted[at - 1])) for at in model.steps]
    shifts += [LevelShift(first, last, float(fitted[last] - fitted[first - 1])) for first, last in model.ramps]
    freedom = max(1, len(y) - 1 - 2 * len(shifts))
    noise = max(_LEAST_NOISE, math.sqrt(np.sum((y - fitted) ** 2) / freedom))
    settled = len(y) - max((shift.last for shift in shifts), default=0)
    error = noise * math.sqrt(1 / _RUNS_TO_SEE + 1 / settled)
    return Fit(sorted(shifts), fitted, noise, (_limit(len(y), len(y)) + 0.84) * error)


def fit_increments(increments: Any) -> Fit:
    """For runs that each measure the change since the run before, so that their errors add up."""
    y = np.array(increments, float)
    count, middle = len(y), np.median(y)
    usual = np.abs(y - middle) <= 3.5 * _rough_noise(y - middle)
    noise = max(_LEAST_NOISE, float(np.std(y[usual], ddof=1)))
    jumps = np.abs(y - middle) > _limit(count, int(usual.sum())) * noise
    shifts, fitted = [LevelShift(at, at, float(y[at])) for at in np.flatnonzero(jumps).tolist()], y * jumps
    rest = np.where(jumps, middle, y)
    totals = np.cumsum(rest[::-1])[::-1][: count - _SHORTEST_DRIFT + 1]
    scores = np.abs(totals) / np.sqrt(count - np.arange(len(totals))) / noise
    # Sums that overlap are far from independent tries.
    if scores[first := int(scores.argmax())] > _limit(2 * math.log(count), count):
        shifts.append(LevelShift(first, count - 1, float(totals[first])))
        fitted[first:] += totals[first] / (count - first) * ~jumps[first:]
    return Fit(sorted(shifts), np.cumsum(fitted), noise, (_limit(count, count) + 0.84) * noise)


def _limit(tries: float, runs: int) -> float:
    return -float(stdtrit(max(1, runs - 2), _ALARM / (2 * tries)))


def _rough_noise(deviations: Any) -> float:
    return max(_LEAST_NOISE, 1.48 * float(np.median(np.abs(deviations))))


def _without_spikes(y: Any, noise: float) -> Any:
    """One odd run between two that agree is a bad night, and no change."""
    before, after = y[1:-1] - y[:-2], y[1:-1] - y[2:]
    spikes = (before * after > 0) & (np.minimum(np.abs(before), np.abs(after)) > 5 * noise)
    y[1:-1] = np.where(spikes, (y[:-2] + y[2:]) / 2, y[1:-1])
    return y


def _explain(y: Any, offset: int, noise: float, depth: int) -> _Model:
    """The best of flat, a ramp, and parts that are each explained in turn."""
    flat = _Model(np.full(len(y), y.mean()))
    if len(y) < 4 or depth > 60:
        return flat
    models = list(_ramp(y, offset))
    if cuts := _cuts(y):
        starts = (0, *cuts)
        parts = [
            _explain(part, offset + at, noise, depth + 1) for at, part in zip(starts, np.split(y, cuts), strict=True)
        ]
        steps = (*(offset + cut for cut in cuts), *(at for part in parts for at in part.steps))
        ramps = tuple(ramp for part in parts for ramp in part.ramps)
        models.append(_Model(np.concatenate([part.fitted for part in parts]), steps, ramps))

    def cost(model: _Model) -> float:
        penalty = 2 * math.log(len(y)) * (len(model.steps) + 1.25 * len(model.ramps))
        return float(np.sum((y - model.fitted) ** 2)) / noise**2 + penalty

    return min(models, key=cost, default=flat)


def _is_clear(explained: float, y: Any, tries: float) -> bool:
    left = max(float(np.var(y)) * len(y) - explained, _LEAST_NOISE**2 * len(y))
    return explained / (left / (len(y) - 2)) > _limit(tries, len(y)) ** 2


def _cuts(y: Any) -> tuple[int, ...]:
    """Where the level changes for good, or leaves and comes back."""
    count, sums = len(y), np.concatenate([[0], np.cumsum(y - y.mean())])
    at = np.arange(1, count)
    steps = sums[1:-1] ** 2 * count / (at * (count - at))
    if _is_clear(steps.max(), y, count):
        return (int(steps.argmax()) + 1,)
    dips = []
    for length in range(2, min(_LONGEST_DIP, count - 3) + 1):
        explained = (sums[length + 1 : -1] - sums[1 : -length - 1]) ** 2 * count / (length * (count - length))
        dips.append((explained.max(), int(explained.argmax()) + 1, length))
    explained, first, length = max(dips, default=(0, 0, 0))
    return (first, first + length) if dips and _is_clear(explained, y, count * len(dips)) else ()


def _ramp(y: Any, offset: int) -> Iterator[_Model]:
    """Flat up to some run, and then a straight line."""
    count = len(y)
    if count <= _SHORTEST_DRIFT:
        return
    length = (count - np.arange(1, count - _SHORTEST_DRIFT + 1)).astype(float)
    products = np.cumsum(np.cumsum((y - y.mean())[::-1]))[::-1][1 : len(length) + 1]
    squares = length * (length + 1) * (2 * length + 1) / 6 - (length * (length + 1) / 2) ** 2 / count
    best = int((products**2 / squares).argmax())
    if _is_clear(products[best] ** 2 / squares[best], y, 2 * math.log(count)):
        rise = np.maximum(0, np.arange(count) - best)
        fitted = y.mean() + (rise - rise.mean()) * products[best] / squares[best]
        yield _Model(fitted, ramps=((offset + best + 1, offset + count - 1),))
