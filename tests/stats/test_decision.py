import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replay import Recording, Replay
from simulation import Synthetic, rates

from paceline.stats.decision import Rule, decide, pairs_needed
from paceline.stats.loss import compare_losses
from paceline.stats.loss_tails import compare_tails
from paceline.stats.pair import PairEstimate, estimate_pair

COSTS = st.lists(st.floats(0.5, 2), min_size=3, max_size=40)


@pytest.mark.full
@pytest.mark.parametrize("size", [0.001, 0.02, 0.15])
def test_error_rates_hold(size):
    noise = Synthetic(size, offset=size / 2, correlation=0.8, drift=size / 2, stalls=0.05)
    assert rates(noise, gates=200, slowdown=0, room=8)["regression"] <= 0.01
    for pattern in ("even", "one step"):
        assert rates(noise, gates=200, slowdown=0.02, pattern=pattern, room=8)["pass"] <= 0.05


@pytest.mark.parametrize("gates", [1, pytest.param(20, marks=pytest.mark.full)])
@pytest.mark.parametrize("pattern", [None, "even", "periodic", "late", "one step"])
def test_the_real_loop_answers_on_recorded_noise_within_ten_minutes(pattern, gates):
    recording, rng = Recording("quiet"), np.random.default_rng(0)
    slowdown = {"slowdown": 0.03, "pattern": pattern} if pattern else {}
    results = [Replay(recording, rng, **slowdown).gate() for _ in range(gates)]
    right = sum(result.verdict == ("regression" if pattern else "pass") for result in results)
    assert right >= (0.95 if pattern else 0.9) * gates
    assert not any(cost.grew for result in results for cost in result.costs)


def test_many_measures_share_the_false_alarms():
    rng = np.random.default_rng(0)
    rule = Rule(0.02, room=1, launch_noise=0.03, measures=30)
    gates = ([decide([PairEstimate(value, 0)], rule).verdict for value in rng.normal(0, 0.03, 30)] for _ in range(400))
    assert sum("regression" in verdicts for verdicts in gates) <= 8


@given(COSTS, st.floats(0.5, 2))
def test_noise_that_both_arms_meet_cancels(costs, factor):
    estimate = estimate_pair(costs, [cost * factor for cost in costs])
    assert estimate.slowdown == pytest.approx(math.log(factor), abs=1e-9)
    assert estimate.stalls == ()


@given(
    hit=st.sets(st.integers(0, 29), min_size=1),
    shared=st.lists(st.floats(1, 8), min_size=30, max_size=30),
    slowdown=st.floats(0.03, 0.99),
    room=st.integers(1, 12),
)
def test_a_slowdown_is_found_at_its_size_whichever_steps_it_is_in(hit, shared, slowdown, room):
    """`shared` are the pauses that both arms have."""
    rng, extra = np.random.default_rng(0), np.zeros(30)
    extra[list(hit)] = sum(shared) * slowdown / (1 - slowdown) / len(hit)
    launches = np.array([shared, shared + extra]) * rng.lognormal(0, 0.001, (room, 2, 30))
    pairs = [estimate_pair(*pair.tolist()) for pair in launches]
    looks = [decide(pairs[:count], Rule(0.02, room, launch_noise=0.002)) for count in range(1, room + 1)]
    assert "pass" not in [look.verdict for look in looks]
    assert looks[-1].ratio == pytest.approx(1 - slowdown, rel=0.005)
    # In one launch, a lone spike may be the machine's.
    assert looks[-1].verdict == "regression" or room == 1


def test_pauses_at_random_steps_count_once_they_stand_out_from_the_machines():
    found = rates(Synthetic(0.005), gates=60, slowdown=0.05, pattern="random step", room=12)
    assert found["pass"] == 0 and found["regression"] >= 0.95


def test_one_launch_that_is_far_slower_is_not_trimmed_into_a_pass():
    pairs = [estimate_pair([1] * 30, [factor] * 30) for factor in (1, 1, 3, 1, 1)]
    assert decide(pairs, Rule(0.02, room=5)).verdict == "inconclusive"


def test_a_large_effect_needs_one_pair():
    for factor, verdict in ((1 / 1.48, "pass"), (1.5, "regression")):
        pair = estimate_pair([1] * 30, [factor] * 30)
        assert decide([pair], Rule(0.02, room=60, ceiling=0.05)).verdict == verdict


@pytest.mark.parametrize(
    ("typical", "stall", "verdict"),
    [(0.65, 1.5, "pass"), (1, 2, "regression"), (0.98, 3, "regression"), (0.2, 30, "regression")],
)
def test_stalls_count_unless_the_other_steps_more_than_pay_for_them(typical, stall, verdict):
    pairs = [estimate_pair([1] * 30, [typical] * 29 + [stall])] * 12
    assert decide(pairs, Rule(0.02, room=20)).verdict == verdict


def test_a_gain_that_may_be_chance_does_not_pay_for_stalls():
    pairs = [estimate_pair([1] * 30, [typical] * 29 + [2]) for typical in (0.8, 1.1)] * 6
    # The totals are from 16% faster to 13% slower, so neither answer is known.
    assert decide(pairs, Rule(0.02, room=20)).verdict == "inconclusive"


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


@pytest.mark.parametrize("lengths", [(100,), (100, 100), (100, 99, 99), (60, 80, 100)])
@pytest.mark.parametrize("kind", ["spikes", "heavy tails"])
def test_noisy_unseeded_losses_are_no_regression_and_their_tails_rarely_hold_back_a_pass(kind, lengths):
    rng = np.random.default_rng(0)

    def noisy(steps):
        factors = np.exp(0.1 * rng.standard_t(3, steps))
        if kind == "spikes":
            factors = rng.normal(1, 0.01, steps) * np.where(rng.random(steps) < 0.02, 2.5, 1)
        return dict(enumerate(((3 + 6 / (1 + np.arange(steps) / 40)) * factors).tolist()))

    gates = [[[noisy(steps) for steps in lengths] for _ in range(2)] for _ in range(200)]
    tails = [finding for arms in gates if (finding := compare_tails(*arms, same_work=True))]
    whole = [finding for arms in gates if (finding := compare_losses(*arms, same_work=True, last_look=True))]
    assert sum(finding.certain for finding in tails + whole) <= 2
    assert len(tails) <= 10


def test_unseeded_launches_do_not_look_like_divergence():
    rng = np.random.default_rng(0)
    arms = ([[curve(scale) for scale in rng.normal(1, 0.03, 3)] for _ in range(2)] for _ in range(300))
    findings = [compare_losses(*pair, same_work=True, last_look=True) for pair in arms]
    assert sum(bool(finding and finding.certain) for finding in findings) <= 1
