"""Slow nodes in real launches. They are held far back, so that a busy machine changes nothing."""

import json
import sys
from unittest.mock import Mock

import pytest
from support import ROOT, SHARED, needs_shared, paceline_json

import paceline
from paceline.explain.summary import summarise_device
from paceline.explain.xplane import read_trace
from paceline.launch.nodes import NodeLost
from paceline.launch.profiling import node_traces
from paceline.records.launch import Launch
from paceline.store.folder import RunFolder

PROGRAM = str(ROOT / "tests/held_back.py")
LINE = "completed step: {}, seconds: {}, Tokens/s/device: {}, loss: 1"


def spec(*arguments, nodes=3, processes=1, **workload):
    return {
        "workload": {"command": [sys.executable, PROGRAM, *map(str, arguments)], **workload},
        "baseline": {"python": sys.executable},
        "cluster": {"nodes": nodes, "processes": processes},
        "gate": {"max_pairs": 1, "launch_noise": "1%", "budget": "10m"},
        "history": False,
    }


def run(tmp_path, document):
    (tmp_path / "spec.yaml").write_text(json.dumps(document))
    _, result = paceline_json("run", "spec.yaml", cwd=tmp_path)
    assert result["ok"], result
    return result


def host(result, node):
    return RunFolder(result.run).manifest().nodes[node].host


def evidence(result):
    return next(each.text for each in result.findings if each.kind == "slow-node")


def test_a_command_that_only_logs_is_judged_by_its_step_times(tmp_path):
    steps = f'seq -f "{LINE.format("%g", "$((1 + RANK / 5))", "$((60 / (1 + RANK / 5)))")}" 20'
    result = run(tmp_path, spec(processes=2) | {"workload": {"command": ["sh", "-c", steps]}})
    [slow] = result["slow_nodes"]
    assert slow.endswith("-2")
    assert result["notes"][0] == f"Node {slow} is slow: its steps take 100% longer than theirs."


def test_a_program_that_meets_at_a_socket_is_judged_by_who_waits(run_gate):
    result = run_gate(spec("sockets", 24, "work", 1, 0.3, hook=True), "gate.profile=false")
    assert result.took_turns
    assert result.slow_nodes == (host(result, 1),)
    assert "its program sleeps for" in evidence(result)


@pytest.mark.parametrize("error", [NodeLost("Node n1 was lost.", ["n1"], None), IndexError("an odd trace")])
def test_a_trace_that_goes_wrong_only_leaves_a_reason(monkeypatch, error):
    monkeypatch.setattr(node_traces, "_check_repeatable", lambda launcher: None)
    monkeypatch.setattr(node_traces, "_schedule", lambda launcher, launch: None)
    monkeypatch.setattr(node_traces, "_run_traced", Mock(side_effect=error))
    launch = node_traces._traced(None, Launch(name="001-baseline", arm="baseline", pair=0), print)
    assert str(error) in launch.untraced


def test_compare_names_the_log_of_a_slow_node(tmp_path):
    for arm in ("baseline", "candidate"):
        (tmp_path / arm).mkdir()
        for node, seconds in enumerate((1, 1, 1.25)):
            lines = (LINE.format(step, f"{seconds:.3f}", f"{1000 / seconds:.3f}") for step in range(30))
            (tmp_path / arm / f"gpu{node}.log").write_text("".join(f"{line}\n" for line in lines))
    result = paceline.compare(tmp_path / "baseline", tmp_path / "candidate", launch_noise="0.1%")
    assert result.slow_nodes == ("gpu2",)
    assert result.headline.startswith("Pass, but node gpu2 is slow and may hide a regression")


@needs_shared
def test_a_real_gpus_time_outside_collectives_is_what_its_profile_says():
    trace = read_trace(SHARED / "data/traces/jax-mi300-conv.xplane.pb")
    device = summarise_device(trace, trace.devices[0])
    activity = node_traces.device_activity("GPU:0", device)
    waiting = device.rank.parts["exposed_communication"] / device.rank.step_seconds
    assert activity.computing[0] > 0
    assert activity.computing[0] + activity.idle[0] == pytest.approx(1 - waiting, abs=0.002)


@pytest.mark.full
def test_a_stopped_node_is_named_in_a_watched_program(tmp_path):
    result = run(tmp_path, spec("jax", 1000, "stop", 1, 0.5, nodes=2, hook="auto") | {"gate": {"steps": 80}})
    [slow] = result["slow_nodes"]
    assert slow.endswith("-1")
    assert "its process is stopped for" in result["notes"][0]


@pytest.mark.full
def test_a_trace_shows_who_waits_in_collectives(run_gate, monkeypatch):
    """This is how GPUs are compared. Here the devices are CPUs."""
    monkeypatch.setattr(node_traces, "_needs_trace", lambda launcher, launch: True)
    result = run_gate(spec("jax", 18, "work", 1, 0.2, nodes=2, hook=True))
    assert result.slow_nodes == (host(result, 1),)
    assert "its CPU computes for" in evidence(result)
    assert len(RunFolder(result.run).load().launches) == 2
    assert result.verdict == "regression" or not list(result.run.rglob("*.xplane.pb"))
