"""Searches for a 5% step among 64 points, with the product's decision rule on recorded noise."""

import argparse
import math

import numpy as np
from replay import FOLDER, Recording
from simulation import TOLERANCE, gate

from paceline.records.search import Answer
from paceline.search.goals import SlowdownGoal
from paceline.stats.decision import CEILING_IN_TURNS
from paceline.stats.search import first_bad, retry_while_unsure

POINTS, BUDGET = 64, 600
ANSWERS = {"pass": Answer.GOOD, "regression": Answer.BAD, "inconclusive": Answer.UNSURE}


def search(noise, rng):
    """Whether it found the step, and with how many comparisons."""
    culprit, room, tolerance, ratios = rng.integers(1, POINTS), int(BUDGET / noise.pair_seconds), TOLERANCE, []

    def compare(good, other):
        slowdown = 0.05 if good < culprit <= other else 0
        found = gate(noise, rng, slowdown=slowdown, room=room, tolerance=tolerance, ceiling=CEILING_IN_TURNS)
        ratios.append(found.ratio)
        return ANSWERS[found.verdict]

    if retry_while_unsure(lambda: compare(0, POINTS - 1)) != Answer.BAD:
        return False, len(ratios)
    tolerance = SlowdownGoal(ratios[-1], tolerance).gate_changes["tolerance"]
    return first_bad(POINTS, compare)[:3] == (culprit - 1, culprit, True), len(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=1000)
    searches = parser.parse_args().searches
    ideal = math.ceil(math.log2(POINTS - 1))
    for path in sorted(FOLDER.glob("*.jsonl")):
        noise, rng = Recording(path.stem), np.random.default_rng(0)
        found, counts = np.array([search(noise, rng) for _ in range(searches)]).T
        within = np.mean(found * (counts <= 2 * ideal))
        print(
            f"{path.stem}: found in {found.mean():.1%}, within twice the ideal {ideal} in {within:.1%};",
            f"{counts.mean():.1f} comparisons on average",
        )


if __name__ == "__main__":
    main()
