"""`paceline nodes` and `cluster.check_speed`, with the real probe."""

import json
import sys

import pytest
from ssh_hosts import running_hosts
from support import ROOT, paceline, paceline_json

from paceline.store.folder import RunFolder

PROGRAM = {"command": [sys.executable, str(ROOT / "tests/gate/program.py")]}
# A clock that runs ten times too fast makes a node measure itself as slow, whatever the machine's load.
SLOW = "import time; clock = time.perf_counter; time.perf_counter = lambda: 10 * clock()"
NO_JAX = "import sys; sys.modules['jax'] = None"


def write_spec(folder, *, nodes=1, fault=None, on=(1,), cluster=None, **sections):
    """`fault` is a line of Python that the nodes `on` run first."""
    spec = {"cluster": {"nodes": nodes} | (cluster or {})} | sections
    if fault:
        (site := folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(f"import os\nif int(os.environ.get('NODE_RANK', -1)) in {on}: {fault}")
        spec["baseline"] = {"env": {"PYTHONPATH": str(site)}}
    (file := folder / "spec.json").write_text(json.dumps(spec))
    return file


def test_a_spec_with_only_a_cluster_is_measured_and_remembered(tmp_path, history_folder):
    code, result = paceline_json("nodes", write_spec(tmp_path), "--out", out := tmp_path / "out")
    assert (code, result["outcome"], result["slow_nodes"]) == (0, "measured", [])
    [device] = result["devices"]
    assert device["matmul"]["value"] > 0 and device["memory"]["value"] > 0
    assert json.loads((out / "nodes.json").read_text()) == result and result["format"] == 1
    assert result["headline"] in (out / "report.html").read_text()
    assert [file.parts[-3] for file in history_folder.rglob("*.json")] == ["nodes"]
    page = (out / "report.html").read_text()
    (out / "report.html").unlink()
    assert paceline_json("report", out) == (0, result) and (out / "report.html").read_text() == page
    (out / "nodes.json").write_text(json.dumps(result | {"format": 2}))
    assert "a later Paceline" in paceline("report", out).stderr


def test_a_dry_run_takes_the_largest_point_of_a_matrix_and_starts_nothing(tmp_path):
    spec = write_spec(tmp_path, workload="llama-nano", matrix={"cluster.nodes": [1, 5]})
    code, plan = paceline_json("nodes", spec, "--dry-run", cwd=tmp_path)
    assert code == 0 and plan["rounds"] == [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 4]], [[3, 4]]]
    assert list(tmp_path.iterdir()) == [spec]


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "on", "words"),
    [
        ("os.abort()", (1,), "SIGABRT"),
        ("import time; time.sleep(600)", (1,), "it hung"),
        (NO_JAX, (1,), "ModuleNotFoundError"),
        (NO_JAX, (0, 1), "ModuleNotFoundError"),
    ],
    ids=["crash", "hang", "error", "error everywhere"],
)
def test_a_node_that_fails_is_named_unless_all_do(tmp_path, history_folder, fault, on, words):
    gate = {"start_timeout": "15s"} if "sleep" in fault else {}
    spec = write_spec(tmp_path, nodes=2, fault=fault, on=on, gate=gate)
    code, result = paceline_json("nodes", spec, cwd=tmp_path)
    assert (code, result["outcome"]) == (3, "failed") and words in result["notes"][0]
    assert [host[-2:] for host in result["failed_nodes"]] == (["-1"] if on == (1,) else [])
    assert not history_folder.exists()


@pytest.mark.full
def test_preflight_stops_a_gate_on_a_slow_node(tmp_path):
    spec = write_spec(tmp_path, nodes=2, fault=SLOW, cluster={"check_speed": True}, workload=PROGRAM)
    code, result = paceline_json("gate", spec, "--out", out := tmp_path / "out")
    assert (code, result["verdict"]) == (3, "invalid") and "of its peers'" in result["reasons"][0]
    [host] = json.loads((out / "speed-checks/001/nodes.json").read_text())["slow_nodes"]
    assert host.endswith("-1") and host in result["headline"]
    assert RunFolder(out).launch_count() == 0


@pytest.mark.full
def test_preflight_measures_once_for_a_suite_and_leaves_its_launches_alone(tmp_path):
    workloads = [PROGRAM | {"name": name} for name in ("one", "two")]
    spec = write_spec(tmp_path, cluster={"check_speed": True}, workloads=workloads, gate={"max_pairs": 1})
    done = paceline("gate", spec, "--out", out := tmp_path / "out")
    assert done.stderr.count("Checking the nodes' speed") == 1
    assert "The check of the nodes' speed says" in " ".join(RunFolder(out).result().results[0].notes)
    for member in RunFolder(out).members():
        assert [len(launch.steps) for launch in member.load().launches] == [30, 30]


@pytest.mark.full
def test_a_throttled_link_between_real_hosts_is_named(tmp_path, history_folder):
    with running_hosts(3) as hosts, hosts.throttled("n1", "100mbit", to="n3"):
        hosts.share_python()
        spec = {"cluster": hosts.section(), "baseline": {"python": sys.executable}, "history": False}
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        code, result = hosts.paceline_json("nodes", "spec.json", cwd=tmp_path)
    assert code == 3 and (result["slow"][0]["part"], result["slow"][0]["hosts"]) == ("link", ["n1", "n3"])
    assert result["slow"][0]["value"] < 1.5 * 100e6 / 8
    assert not history_folder.exists()
