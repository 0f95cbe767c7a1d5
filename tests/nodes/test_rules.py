"""What `paceline nodes` names, on simulated fleets."""

import html
import math
from collections import Counter
from dataclasses import replace

import pytest
from simulated_fleets import SimulatedFleet

from paceline.history.database import History, Selection
from paceline.history.nodes import NodeHistory
from paceline.launch.fleet.measure import SHORT_PASSES, measure_fleet
from paceline.launch.fleet.probe import plan_tasks
from paceline.launch.fleet.readings import Fleet, ProbeRequest
from paceline.records.fleet.speeds import NodesResult
from paceline.records.stack import PreparedStack, Setting
from paceline.reports.nodes.page import render_nodes_page
from paceline.stats.pairings import CONFIRMING_ROUNDS, doubling_rounds

STACK = PreparedStack(python="/env/bin/python")


def named(result):
    return {(part.part, *part.hosts) for part in result.slow}


def assert_disjoint(rounds):
    for pairs in rounds:
        assert max(Counter(node for pair in pairs for node in pair).values()) == 1


def test_rounds_grow_with_the_logarithm_and_give_every_node_two_partners():
    assert (doubling_rounds(1), doubling_rounds(2)) == ([], [[(0, 1)]])
    for nodes in (*range(3, 70), 511, 512, 513, 4096):
        rounds = doubling_rounds(nodes)
        pairs = [pair for each in rounds for pair in each]
        partners = Counter(node for pair in pairs for node in pair)
        assert len(rounds) <= math.ceil(math.log2(nodes)) + 1
        assert len(set(pairs)) == len(pairs) and set(partners) == set(range(nodes)) and min(partners.values()) >= 2
        assert_disjoint(rounds)


def test_nodes_work_at_once_unless_they_share_a_machine():
    request = ProbeRequest(1, devices=True, rounds=doubling_rounds(4))
    apart = plan_tasks(request, "abcd", 2, on_gpus=True)
    assert apart[0] == ["devices", 2, 4] and apart[7] == ["devices", 5, 3]
    together = plan_tasks(request, "aaaa", 1, on_gpus=False)
    assert [4 - turn.count(None) for turn in zip(*together, strict=True)] == [1] * 4 + [2] * 4


@pytest.mark.parametrize("nodes", [2, 3, 4, 5, 16, 33])
def test_a_healthy_fleet_is_silent_even_if_noisy(nodes):
    for seed in range(10):
        assert SimulatedFleet(nodes, 2, seed).measure()[0].outcome == ("healthy" if nodes > 2 else "measured")
        assert SimulatedFleet(nodes, 2, seed, noise=0.2).measure()[0].slow == ()


@pytest.mark.parametrize("nodes", [3, 4, 5, 6, 7, 8, 9, 17])
def test_a_slow_network_is_named_wherever_its_node_is(nodes):
    for node in range(nodes):
        result, _ = (fleet := SimulatedFleet(nodes, seed=node, slow_networks={node: 0.5})).measure()
        assert named(result) == {("network", fleet.hosts[node])} and not result.doubtful
        assert result.slow_nodes == (fleet.hosts[node],) and result.slow_links == ()


@pytest.mark.parametrize("nodes", [3, 4, 5, 9])
def test_one_slow_link_is_not_held_against_its_ends(nodes):
    for pair in (pair for pairs in doubling_rounds(nodes) for pair in pairs):
        result, _ = (fleet := SimulatedFleet(nodes, slow_links={pair: 0.5})).measure(passes=SHORT_PASSES)
        assert result.slow_links == (tuple(fleet.hosts[end] for end in pair),) and result.slow_nodes == ()


def test_a_pair_that_was_never_measured_is_counted():
    result, _ = SimulatedFleet(4, slow_links={(0, 3): 0.1}).measure()
    assert (result.outcome, len(result.links), result.unmeasured_pairs) == ("healthy", 4, 2)
    assert "Measured 4 of 6 pairs" in render_nodes_page(result)


def test_every_kind_of_fault_is_named_among_512_nodes_in_racks():
    slow_devices = {(300, device, "matmul"): 0.8 for device in range(2)} | {(77, 1, "memory"): 0.7}
    faults = {"slow_devices": slow_devices, "slow_networks": {5: 0.5, 7: 0.6}, "slow_links": {(130, 131): 0.5}}
    result, _ = (fleet := SimulatedFleet(512, 2, across_racks=0.5, **faults)).measure()
    assert named(result) == {
        *(("node", "gpu-300"), ("device", "gpu-077"), ("link", "gpu-130", "gpu-131")),
        *(("network", "gpu-005"), ("network", "gpu-007")),
    }
    assert result.slow_nodes == ("gpu-005", "gpu-007", "gpu-077", "gpu-300") and not result.doubtful
    assert result.rounds == 9 and result.confirming_rounds <= CONFIRMING_ROUNDS
    assert_disjoint(fleet.requests[1].rounds)
    assert any("round 5, between nodes 16 places apart" in note for note in result.notes)
    assert any(part.text.startswith("Device 1 of gpu-077 has a memory bandwidth of") for part in result.slow)
    assert NodesResult.model_validate_json(result.model_dump_json()) == result
    assert len(render_nodes_page(result)) < 1_000_000


def test_nothing_is_named_on_one_launchs_word():
    fleet = SimulatedFleet(64, slow_devices={(1, 0, "matmul"): 0.5}, slow_networks={6: 0.5})
    assert replace(fleet, faulty_launches=1).measure()[0].outcome == "healthy"
    result, _ = replace(fleet, budget=1).measure()
    assert (result.outcome, result.slow_nodes) == ("inconclusive", ())
    assert {(part.part, *part.hosts) for part in result.doubtful} == {("node", "gpu-001"), ("network", "gpu-006")}
    assert replace(fleet, budget=0).measure()[0].outcome == "inconclusive"


def test_only_devices_of_one_kind_are_peers():
    fleet = SimulatedFleet(4, slow_devices={(node, 0, "matmul"): 0.4 for node in (2, 3)})

    def mixed(request):
        return replace(fleet(request), kinds={0: "H100", 1: "H100", 2: "A100", 3: "A100"})

    assert measure_fleet(Fleet(fleet.hosts), mixed, print, passes=7)[0].outcome == "healthy"


def with_history(fleet, history):
    result, figures = fleet.measure(history.usual(fleet.hosts))
    history.add(figures)
    return result


@pytest.mark.parametrize("nodes", [1, 2, 6])
def test_history_names_a_fleet_that_is_slow_as_a_whole_however_long_it_stays_so(nodes):
    history = NodeHistory(STACK)
    outcomes = [with_history(SimulatedFleet(nodes, seed=seed), history).outcome for seed in range(4)]
    assert outcomes == ["healthy" if nodes > 2 else "measured"] * 3 + ["healthy"]
    for seed in range(12):
        result = with_history(fleet := SimulatedFleet(nodes, seed=seed, everything=0.5), history)
        assert result.slow_nodes == tuple(fleet.hosts) and {part.against for part in result.slow} == {"history"}
        assert len([part for part in result.slow if part.measure == "network"]) == {1: 0, 2: 1, 6: 6}[nodes]
    assert with_history(SimulatedFleet(nodes), history).outcome == "healthy"


def test_a_slow_decline_does_not_become_the_norm():
    history = NodeHistory(STACK)
    results = [with_history(SimulatedFleet(1, seed=run, everything=0.98**run), history) for run in range(16)]
    assert results[-1].slow_nodes == ("gpu-000",)


def test_history_compares_only_like_with_like_and_outlives_a_damaged_file():
    history, fleet = NodeHistory(STACK), SimulatedFleet(2)
    for seed in range(3):
        with_history(replace(fleet, seed=seed), history)
    (history.folder / "cut.json").write_text("{")
    assert history.usual(fleet.hosts) and history.unread == [history.folder / "cut.json"]
    setting = Setting(kind="env", name="NCCL_IB_DISABLE", value="1", source="spec")
    assert not NodeHistory(PreparedStack(python=STACK.python, settings=(setting,))).usual(fleet.hosts)
    assert not NodeHistory(STACK, "capped").usual(fleet.hosts)
    assert History().rows(Selection()) == []


@pytest.mark.parametrize("nodes", [4, 12, 40])
def test_a_hosts_name_stays_text_on_the_page(nodes):
    fleet = SimulatedFleet(nodes, slow_networks={1: 0.3})
    fleet.hosts[1] = name = '"><img src=x>'
    page = render_nodes_page(fleet.measure()[0])
    assert "<img" not in page and f"<h1>Slow: the network of {name}</h1>" in html.unescape(page)
