"""The launch noise that earlier gates of a workload showed."""

import math

import numpy as np
from scipy.special import chdtri

from paceline.history.database import History, Selection
from paceline.records.result import LaunchNoise

_NOISE_RUNS, _LEAST_FREEDOM = 30, 8


def known_noise(history: History, workload: str, work: str, platform: str) -> dict[bool, LaunchNoise]:
    """By whether the arms take turns: a bound that the noise of one pair stays under nine times in ten."""
    entries = [each for each in history.entries(Selection(workload)) if (each.workload, each.work) == (workload, work)]
    found = {}
    for turns in (False, True):
        alike = [e for e in entries if e.platform == platform and e.took_turns == turns and e.pair_ratios][
            -_NOISE_RUNS:
        ]
        samples = [np.log(each.pair_ratios) for each in alike if len(each.pair_ratios) > 1]
        # A gate of one pair is held against the one before. Real changes only make the bound wider.
        singles = [each for each in alike if len(each.pair_ratios) == 1 and each.verdict != "regression"]
        for stack in {each.stack for each in singles}:
            samples.append(np.log([each.pair_ratios[0] for each in singles if each.stack == stack]))
        if (freedom := sum(len(sample) - 1 for sample in samples)) >= _LEAST_FREEDOM:
            squares = sum(len(sample) * np.var(sample) for sample in samples)
            found[turns] = LaunchNoise(value=max(5e-4, math.sqrt(squares / chdtri(freedom, 0.9))), source="history")
    return found
