"""Which nodes are named, and what a result says of them, from launches that are made up."""

import numpy as np
import pytest
from simulated_nodes import SIGNALS, simulate_launch

from paceline.records.evidence import Evidence
from paceline.records.fleet.pace import HostActivity, NodePace
from paceline.records.launch import Failure, Launch
from paceline.records.profile import Finding
from paceline.records.result import GateResult, RunResult
from paceline.verdict.slow_nodes import find_slow_nodes, with_slow_nodes

PASS = GateResult(verdict="pass", headline="Pass: the candidate is the same")
USUAL = {"stopped": 0, "sleeping": 0, "main_thread": 0.02, "other_threads": 0.5, "queued": 0.02}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def pairs(random, count, baseline, candidate, *, first=0, hosts=None):
    return [
        simulate_launch(random, 4, speeds, "waiting", arm=arm, pair=pair, hosts=hosts)
        for pair in range(first, first + count)
        for arm, speeds in (("baseline", baseline), ("candidate", candidate))
    ]


def sampled(random, odd_node, odd, usual=(), nodes=4, **fields):
    """Make a launch whose hosts are as USUAL and `usual` say, but for one."""
    paces = []
    for node in range(nodes):
        values = USUAL | dict(usual) | (odd if node == odd_node else {})
        series = {name: (np.array(values[name]) * random.normal(1, 0.05, 12)).tolist() for name in USUAL}
        paces.append(NodePace(node=node, host=f"n{node}", activity=HostActivity(**values | series)))
    return [Launch(name="001-baseline", arm="baseline", pair=0, paces=paces, **fields)]


@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize(("nodes", "slow"), [(2, [1]), (3, [0]), (4, [1, 2]), (512, [7, 8, 300])])
def test_nodes_at_80_percent_are_named_and_no_others(random, signal, nodes, slow):
    launch = simulate_launch(random, nodes, dict.fromkeys(slow, 0.8), signal)
    assert find_slow_nodes([launch]) == tuple(f"n{node}" for node in slow)
    assert find_slow_nodes([simulate_launch(random, nodes, {}, signal)]) == ()


def test_healthy_nodes_are_not_named_though_it_is_asked_after_every_pair(random):
    for _ in range(5):
        launches = pairs(random, 10, {}, {})
        assert not any(find_slow_nodes(launches[:end]) for end in range(2, 21, 2))


QUOTA = {"quota": 1, "throttled": 0.5, "cores": 0.8}


@pytest.mark.parametrize("node", [0, 2])
@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        ({"stopped": 0.2}, {}, "is stopped for 20% of a step, against 0%"),
        ({"sleeping": 0.2}, {}, "sleeps for 20%"),
        ({"queued": 0.25}, {}, "queue for a CPU"),
        ({"other_threads": 0.65}, {}, "more CPU time"),
        ({"quota": 0.8}, QUOTA, "quota of 0.8 cores, where the others have 1."),
        (QUOTA, {}, "where the others have none"),
        ({"throttled": 0.98, "queued": 0.8}, QUOTA | {"queued": 0.5}, "other processes use the rest"),
    ],
)
def test_each_way_of_being_held_back_is_put_in_words(random, node, odd, usual, words):
    result = with_slow_nodes(RunResult(ok=True), sampled(random, node, odd, usual))
    assert result.slow_nodes == (f"n{node}",)
    assert words in result.notes[0]


@pytest.mark.parametrize(
    ("odd", "usual", "nodes"),
    [
        pytest.param({"queued": 0.9}, {"queued": 0.6}, 4, id="less luck on a crowded machine"),
        pytest.param({"other_threads": 0.7, "queued": 0.3}, {"queued": 0.5}, 4, id="more luck while all spin"),
        pytest.param({"stopped": [0] * 11 + [1]}, {}, 4, id="stopped once"),
        pytest.param({"quota": 8, "throttled": 0.01}, {}, 4, id="a quota that it does not reach"),
        pytest.param({"throttled": 1, "queued": 0.8, "cores": 1}, QUOTA | {"queued": 0.5}, 4, id="first at the quota"),
        pytest.param({"other_threads": 0.02}, {"other_threads": 0.01}, 4, id="twice of nearly nothing"),
        pytest.param({"sleeping": 0.2, "other_threads": 0.45}, {"queued": 0.2}, 2, id="polls for the other"),
    ],
)
def test_what_only_looks_slow_is_not_named(random, odd, usual, nodes):
    odd = odd | {"queued": 0} if nodes == 2 else odd
    assert "n1" not in find_slow_nodes(sampled(random, 1, odd, usual, nodes))


WORKS = {"main_thread": 0.95, "other_threads": 0}
POLLS = {"main_thread": 0.5, "sleeping": 0.45, "other_threads": 0}


@pytest.mark.parametrize("nodes", [3, 4, 5])
@pytest.mark.parametrize(("odd", "usual"), [(WORKS, POLLS), (POLLS, WORKS)], ids=["others poll", "others spin"])
def test_ranks_that_wait_at_a_barrier_are_not_named_with_the_one_they_wait_for(random, odd, usual, nodes):
    assert find_slow_nodes(sampled(random, 1, odd, usual, nodes)) == ("n1",)


def test_of_ranks_that_poll_the_luckiest_is_not_named(random):
    lucky, unlucky = POLLS | {"queued": 0.02}, POLLS | {"sleeping": 0.2, "queued": 0.27}
    assert find_slow_nodes(sampled(random, 1, lucky, unlucky)) == ()


@pytest.mark.parametrize("pause", [{"stopped": 0.25}, {"sleeping": 0.6}])
def test_a_rank_that_spins_for_its_only_peer_is_not_named(random, pause):
    assert find_slow_nodes(sampled(random, 0, pause | {"main_thread": 0.7}, WORKS, nodes=2)) == ("n0",)


def test_rank_0s_logging_is_noted_and_not_blamed(random):
    result = with_slow_nodes(PASS, sampled(random, 0, {"main_thread": 0.3}))
    assert (result.slow_nodes, result.headline) == ((), PASS.headline)
    assert "rank 0 also logs" in result.notes[0]
    assert find_slow_nodes(sampled(random, 2, {"main_thread": 0.3})) == ("n2",)


def test_a_pipelines_stage_may_have_more_to_do_but_not_be_held_back(random):
    assert with_slow_nodes(PASS, sampled(random, 2, {"other_threads": 0.9}, pipelined=True)) == PASS
    assert find_slow_nodes(sampled(random, 2, {"stopped": 0.2}, pipelined=True)) == ("n2",)


def test_a_pass_says_that_a_slow_node_may_hide_a_regression(random):
    result = with_slow_nodes(PASS, pairs(random, 2, {2: 0.8}, {2: 0.8}))
    assert result.headline == "Pass, but node n2 is slow and may hide a regression: the candidate is the same"
    assert (result.slow_nodes, [each.kind for each in result.findings]) == (("n2",), ["slow-node"])


def test_a_regression_keeps_its_headline_and_its_first_finding(random):
    found = GateResult(verdict="regression", headline="Regression", findings=[Finding(kind="host", text="sleep")])
    result = with_slow_nodes(found, pairs(random, 1, {2: 0.8}, {2: 0.8}))
    assert (result.headline, [each.kind for each in result.findings]) == ("Regression", ["host", "slow-node"])


@pytest.mark.parametrize(("arm", "speeds"), [("candidate", ({}, {2: 0.7})), ("baseline", ({2: 0.7}, {}))])
def test_a_node_that_lags_in_one_arm_is_that_arms_doing(random, arm, speeds):
    result = with_slow_nodes(PASS, pairs(random, 3, *speeds))
    assert result.slow_nodes == ()
    assert result.notes[0].startswith(f"In the {arm} alone, node n2 lags")


def test_a_node_that_becomes_slow_is_named_two_pairs_later(random):
    assert find_slow_nodes(pairs(random, 10, {}, {}) + pairs(random, 2, {3: 0.8}, {3: 0.8}, first=10)) == ("n3",)


def test_a_replaced_node_is_only_noted(random):
    hosts = ["n0", "n1", "spare", "n3"]
    before = pairs(random, 2, {2: 0.8}, {2: 0.8})
    evidence = [Evidence(rank=rank, host=host, witness="start") for rank, host in enumerate(hosts)]
    crashed = Launch(name="005", arm="baseline", pair=2, evidence=evidence, failure=Failure(kind="crash", detail=""))
    for after in (pairs(random, 1, {}, {}, first=2, hosts=hosts), [crashed]):
        result = with_slow_nodes(PASS, before + after)
        assert result.slow_nodes == find_slow_nodes(before + after) == ()
        assert result.notes[0].startswith("Pairs 1 to 2 had the slow node n2, which has since been replaced")


def test_launches_without_paces_leave_the_result_alone():
    assert with_slow_nodes(PASS, [Launch(name="001", arm="baseline", pair=0)]) == PASS
    assert find_slow_nodes([]) == ()
