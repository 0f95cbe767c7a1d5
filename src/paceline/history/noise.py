"""The launch noise that earlier gates of a workload showed."""

import math

import numpy as np
from scipy.special import chdtri

from paceline.history.database import History, Selection
from paceline.records.result import LaunchNoise

_MAX_RUNS, _MIN_FREEDOM = 30, 8


def noise_from_history(history: History, workload: str, work: str, platform: str) -> dict[bool, LaunchNoise]:
    """Bound the noise of one pair, nine times in ten, from earlier gates. The key is whether the arms take turns."""
    entries = [each for each in history.entries(Selection(workload)) if (each.workload, each.work) == (workload, work)]
    found = {}
    for turns in (False, True):
        gates = [each for each in entries if each.platform == platform and each.took_turns == turns]
        alike = [each for each in gates if each.pair_ratios][-_MAX_RUNS:]
        samples = [np.log(each.pair_ratios) for each in alike if len(each.pair_ratios) > 1]
        # A gate of one pair is held against the one before. Real changes only make the bound wider.
        singles = [each for each in alike if len(each.pair_ratios) == 1 and each.verdict != "regression"]
        for stack in {each.stack for each in singles}:
            samples.append(np.log([each.pair_ratios[0] for each in singles if each.stack == stack]))
        if (freedom := sum(len(sample) - 1 for sample in samples)) >= _MIN_FREEDOM:
            squares = sum(len(sample) * np.var(sample) for sample in samples)
            found[turns] = LaunchNoise(value=max(5e-4, math.sqrt(squares / chdtri(freedom, 0.9))), source="history")
    return found
