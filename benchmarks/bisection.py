"""Searches for a 5% step among 64 points, with the product's gate on recorded noise.

python benchmarks/bisection.py TURN_NOISE.jsonl
"""

import math
import sys
from pathlib import Path

import numpy as np
from simulation import Recorded

from paceline.records.search import Answer
from paceline.search.oracle import midway_tolerance
from paceline.stats.decision import LOOKS, Rule, decide
from paceline.stats.pair import estimate_pair
from paceline.stats.search import first_bad, retry_while_unsure

POINTS, BUDGET = 64, 600
ANSWERS = {"pass": Answer.GOOD, "regression": Answer.BAD, "inconclusive": Answer.UNSURE}


def search(noise, rng):
    """Whether it found the step, and with how many comparisons."""
    culprit, room, tolerance, ratios = rng.integers(1, POINTS), int(BUDGET / noise.pair_seconds), 0.02, []

    def compare(good, other):
        estimates = []
        for count in range(1, room + 1):
            baseline, candidate = noise(rng, count)
            estimates.append(
                estimate_pair(baseline.tolist(), (candidate / (0.95 if good < culprit <= other else 1)).tolist())
            )
            if (count in LOOKS or count == room) and (
                found := decide(estimates, Rule(tolerance, room))
            ).verdict != "inconclusive":
                break
        ratios.append(found.ratio)
        return ANSWERS[found.verdict]

    if retry_while_unsure(lambda: compare(0, POINTS - 1)) != Answer.BAD:
        return False, len(ratios)
    tolerance = midway_tolerance(ratios[-1])
    return first_bad(POINTS, compare)[:3] == (culprit - 1, culprit, True), len(ratios)


def main(path):
    ideal = math.ceil(math.log2(POINTS - 1))
    for machine in Recorded(path).machines:
        noise, rng = Recorded(path, machine), np.random.default_rng(0)
        found, counts = np.array([search(noise, rng) for _ in range(1000)]).T
        within = np.mean(found * (counts <= 2 * ideal))
        print(
            f"{machine}: found in {found.mean():.1%}, within twice the ideal {ideal} in {within:.1%};",
            f"{counts.mean():.1f} comparisons on average",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
