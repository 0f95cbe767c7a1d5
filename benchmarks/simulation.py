"""Simulated gates: the product's decision rule, on made-up noise whose truth is known."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from paceline.stats.decision import CEILING, LOOKS, Rule, decide
from paceline.stats.pair import estimate_pair

TOLERANCE = 0.02
STEPS = 24

# Draws one pair of identical arms: the step seconds of each.
Noise = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]

# Which of so many steps a slowdown falls on.
PATTERNS = {
    "even": lambda steps, rng: slice(None),
    "periodic": lambda steps, rng: slice(7, None, 10),
    "late": lambda steps, rng: slice(steps - max(4, steps // 10), None),
    "one step": lambda steps, rng: [17],
    "random step": lambda steps, rng: [rng.integers(steps)],
}


def slow_down(seconds: np.ndarray, rng, *, slowdown: float, pattern: str) -> np.ndarray:
    """Lengthen the pattern's steps until the share `slowdown` of the throughput is lost."""
    if pattern == "even":
        return seconds / (1 - slowdown)
    slower, hit = seconds.copy(), PATTERNS[pattern](len(seconds), rng)
    slower[hit] += seconds.sum() * slowdown / (1 - slowdown) / len(seconds[hit])
    return slower


@dataclass(frozen=True)
class Synthetic:
    """Whole launches that alternate. All sizes are standard deviations of log time."""

    step: float
    offset: float = 0
    correlation: float = 0
    # Per launch.
    drift: float = 0
    # The chance that a step of either arm takes three times as long.
    stalls: float = 0

    def __call__(self, rng, pair):
        shocks = rng.normal(0, self.step * math.sqrt(1 - self.correlation**2), (2, 2 * STEPS))
        logs = lfilter([1], [1, -self.correlation], shocks)[:, STEPS:] + rng.normal(0, self.offset, (2, 1))
        logs += self.drift * (2 * pair + np.arange(2 * STEPS).reshape(2, STEPS) / STEPS)
        first, second = np.exp(logs) * np.where(rng.random((2, STEPS)) < self.stalls, 3, 1)
        return (second, first) if pair % 2 else (first, second)


def gate(noise: Noise, rng, *, slowdown, room, pattern="even", launch_noise=None, tolerance=TOLERANCE, ceiling=CEILING):
    """Return the decision of the look that ended the gate."""
    estimates, rule = [], Rule(tolerance, room, launch_noise, ceiling=ceiling)
    for count in range(1, room + 1):
        baseline, candidate = noise(rng, count - 1)
        candidate = slow_down(candidate, rng, slowdown=slowdown, pattern=pattern)
        estimates.append(estimate_pair(baseline.tolist(), candidate.tolist()))
        if count in LOOKS or count == room:
            decision = decide(estimates, rule)
            if decision.verdict != "inconclusive":
                break
    return decision


def rates(noise: Noise, *, gates: int, seed: int = 0, **case) -> dict[str, float]:
    """Return the share of gates that ends in each verdict."""
    rng = np.random.default_rng(seed)
    verdicts = Counter(gate(noise, rng, **case).verdict for _ in range(gates))
    return {verdict: verdicts[verdict] / gates for verdict in ("pass", "regression", "inconclusive")}
