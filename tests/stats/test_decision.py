import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import Recorded, Synthetic, rates
from support import SHARED, needs_shared

from paceline.stats.decision import Rule, decide, pairs_needed
from paceline.stats.loss import compare_losses
from paceline.stats.pair import PairEstimate, estimate_pair

COSTS = st.lists(st.floats(0.5, 2), min_size=3, max_size=40)


@pytest.mark.parametrize("size", [0.001, 0.02, 0.15])
def test_error_rates_hold(size):
    noise = Synthetic(size, offset=size / 2, correlation=0.8, drift=size / 2, stalls=0.05)
    assert rates(noise, gates=200, slowdown=0, room=8)["regression"] <= 0.01
    assert rates(noise, gates=200, slowdown=0.02, room=8)["pass"] <= 0.05


@needs_shared
def test_recorded_noise_gets_answers_within_ten_minutes():
    noise = Recorded(SHARED / "data/turn-noise.jsonl")
    room = int(595 / noise.pair_seconds)
    assert rates(noise, gates=150, slowdown=0, room=room)["pass"] >= 0.9
    assert rates(noise, gates=150, slowdown=0.03, room=room)["regression"] >= 0.95


def test_many_measures_share_the_false_alarms():
    rng = np.random.default_rng(0)
    rule = Rule(0.02, room=1, launch_noise=0.03, measures=30)
    gates = ([decide([PairEstimate(value, 0)], rule).verdict for value in rng.normal(0, 0.03, 30)] for _ in range(400))
    assert sum("regression" in verdicts for verdicts in gates) <= 8


@given(COSTS, st.floats(0.5, 2))
def test_noise_that_both_arms_meet_cancels(costs, factor):
    estimate = estimate_pair(costs, [cost * factor for cost in costs])
    assert estimate.slowdown == pytest.approx(math.log(factor), abs=1e-9)
    assert estimate.candidate_stalls == estimate.baseline_stalls == ()


def test_consecutive_slow_steps_are_one_stall():
    estimate = estimate_pair([1] * 12, [1, 1, 3, 3, 1, 1, 1, 1, 2, 1, 1, 1])
    assert (estimate.slowdown, estimate.candidate_stalls, estimate.stalled) == (0, (2, 8), 5)


@pytest.mark.parametrize(
    ("typical", "stall", "verdict"),
    [(0.65, 1.5, "pass"), (1, 2, "regression"), (0.98, 3, "regression"), (0.2, 30, "regression")],
)
def test_stalls_count_unless_the_other_steps_more_than_pay_for_them(typical, stall, verdict):
    pairs = [estimate_pair([1] * 30, [typical] * 29 + [stall])] * 12
    assert decide(pairs, Rule(0.02, room=20)).verdict == verdict


def test_a_gain_that_may_be_chance_does_not_pay_for_stalls():
    pairs = [estimate_pair([1] * 30, [typical] * 29 + [2]) for typical in (0.8, 1.1)] * 6
    assert decide(pairs, Rule(0.02, room=20)).verdict == "regression"


@given(st.floats(0.05, 1), st.integers(1, 6), st.floats(1.021, 5))
def test_fast_steps_never_excuse_stalls_that_make_the_whole_slower(typical, stalls, total):
    stall = (30 * total - (30 - stalls) * typical) / stalls
    pairs = [estimate_pair([1] * 30, [typical] * (30 - stalls) + [stall] * stalls)] * 12
    assert decide(pairs, Rule(0.02, room=20)).verdict == "regression"


def test_two_pairs_give_no_interval_while_there_is_room_for_more():
    pairs = [PairEstimate(0.5, 0)] * 2
    assert decide(pairs, Rule(0.02, room=10)).interval is None
    assert decide(pairs, Rule(0.02, room=2)).verdict == "regression"


def test_exactly_the_tolerance_does_not_pass():
    assert decide([estimate_pair([0.98] * 8, [1] * 8)] * 3, Rule(0.02, room=10)).verdict == "regression"


def test_the_forecast_is_enough_and_not_far_more():
    pairs = [PairEstimate(0.03, 0), PairEstimate(-0.03, 0)]
    needed = pairs_needed(pairs * 3, Rule(0.02, room=6))
    assert decide(pairs * math.ceil(needed / 2), Rule(0.02, room=needed)).verdict == "pass"
    assert decide(pairs * (needed // 4), Rule(0.02, room=needed // 2)).verdict == "inconclusive"


def curve(scale=1.0, slope=-0.1):
    return {step: (8 + slope * step) * scale for step in range(30)}


@pytest.mark.parametrize(
    ("candidate", "same_work", "diverges"),
    [
        (curve(1.005), True, False),
        (curve(1.02), True, True),
        (curve(0.98), True, True),
        (curve(1.3), False, False),
        (curve(slope=0.1), False, True),
    ],
)
def test_loss_must_match_for_the_same_work_and_be_sane_for_other_work(candidate, same_work, diverges):
    finding = compare_losses([curve()] * 2, [candidate] * 2, same_work=same_work, last_look=False)
    assert bool(finding and finding.certain) == diverges


def test_unseeded_launches_do_not_look_like_divergence():
    rng = np.random.default_rng(0)
    arms = ([[curve(scale) for scale in rng.normal(1, 0.03, 3)] for _ in range(2)] for _ in range(300))
    findings = [compare_losses(*pair, same_work=True, last_look=True) for pair in arms]
    assert sum(bool(finding and finding.certain) for finding in findings) <= 1
