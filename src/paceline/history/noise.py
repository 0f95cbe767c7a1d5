"""The launch noise that earlier gates of a workload showed."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri

from paceline.history.database import History, Selection
from paceline.records.history import Entry
from paceline.records.result import LaunchNoise
from paceline.stats.decision import Rule

_MAX_RUNS, _MIN_FREEDOM = 30, 8


def noise_from_history(history: History, workload: str, work: str, platform: str) -> dict[bool, LaunchNoise]:
    """Bound the noise of one pair, nine times in ten, from earlier gates. The key is whether the arms take turns."""
    entries = [each for each in history.entries(Selection(workload)) if (each.workload, each.work) == (workload, work)]
    found = {}
    for turns in (False, True):
        gates = [each for each in entries if each.platform == platform and each.took_turns == turns]
        bound = _bound([each for each in gates if each.sustained_value])
        # Ratios of typical steps scatter less than sustained ones, so they can only show that the default is too low.
        if not bound and (at_least := _bound(gates)) and at_least > Rule.fallback.value:
            bound = at_least
        if bound:
            found[turns] = LaunchNoise(value=bound, source="history")
    return found


def _bound(gates: Sequence[Entry]) -> float | None:
    """Bound the noise of the latest of these gates, or return None if they are too few."""
    latest = [each for each in gates if each.pair_ratios][-_MAX_RUNS:]
    samples = [np.log(each.pair_ratios) for each in latest if len(each.pair_ratios) > 1]
    # A gate of one pair is held against others of its stack and method. Real changes only make the bound wider.
    singles: dict[tuple[str, bool], list[float]] = {}
    for each in latest:
        if len(each.pair_ratios) == 1 and each.verdict != "regression":
            singles.setdefault((each.stack, bool(each.sustained_value)), []).append(each.pair_ratios[0])
    samples += [np.log(ratios) for ratios in singles.values()]
    if (freedom := sum(len(sample) - 1 for sample in samples)) < _MIN_FREEDOM:
        return None
    squares = sum(len(sample) * np.var(sample) for sample in samples)
    return max(5e-4, math.sqrt(squares / chdtri(freedom, 0.9)))
