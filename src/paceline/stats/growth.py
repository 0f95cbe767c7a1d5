"""Tells whether a cost has grown, from one figure of each launch."""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from scipy.special import ndtri, stdtrit

from paceline.stats.decision import ENOUGH_PAIRS
from paceline.stats.pair import sample_variance

# Five costs are looked at again and again, so a claim of growth gets little room for chance.
_CLAIM_TAIL, _MISS_TAIL = 0.0002, 0.05


class Scatter(NamedTuple):
    """How a kind of cost behaves from launch to launch."""

    # The standard deviation of one pair's difference, assumed while there are few: a share plus a constant.
    share: float
    constant: float
    # Growth below this, or below this share, is not worth a headline.
    smallest: float
    smallest_share: float


class Growth(NamedTuple):
    grew: bool
    # None without a limit, and while more launches are needed to tell.
    over_limit: bool | None


def find_growth(
    baseline: Sequence[float],
    candidate: Sequence[float],
    scatter: Scatter,
    *,
    limit: float | None,
    last_look: bool,
    points: int = 1,
) -> Growth:
    """Compare the costs of launches that ran in pairs. So many `points` share the false alarms."""
    tails = _CLAIM_TAIL / points, _MISS_TAIL
    differences = [after - before for before, after in zip(baseline, candidate, strict=True)]
    count, base = len(differences), median(baseline)
    assumed = scatter.share * base + scatter.constant
    deviation = math.sqrt(sample_variance(differences))
    if count < ENOUGH_PAIRS:
        error, widths = max(assumed, deviation), [ndtri(tail) for tail in tails]
    else:
        error, widths = max(assumed / 3, deviation), [stdtrit(count - 1, tail) for tail in tails]
    below, above = (-float(width) * error / math.sqrt(count) for width in widths)
    mean, growth = fmean(differences), median(candidate) - base
    clear = mean - below > 0 or (count >= 3 and min(differences) > 3 * assumed)
    grew = clear and growth >= max(scatter.smallest, scatter.smallest_share * base)
    if limit is None:
        return Growth(grew, None)
    allowed = max(limit * base, scatter.constant)
    if clear and growth > allowed:
        return Growth(True, True)
    within = mean + above <= allowed or (last_look and growth <= allowed)
    return Growth(grew, False if within else None)
