"""Real JAX across nodes."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from plain_jax import PLAIN_JAX
from support import SMALL

from paceline.store.folder import RunFolder

pytestmark = pytest.mark.full

SETTINGS = [word for name, value in (SMALL | {"steps": 6}).items() for word in ("--set", f"{name}={value}")]


def test_four_nodes_and_plain_launchers_all_reach_the_same_loss(slurm, tmp_path):
    layout = ["--set", "cluster={kind: slurm, nodes: 4}", "--set", "stages=2", "--set", "fsdp=2"]
    code, result = slurm.paceline_json("train", *SETTINGS, *layout, cwd=tmp_path)
    assert code == 0, result
    (launch,) = RunFolder(Path(result["run"])).load().launches
    assert [(rank.host, rank.global_devices) for rank in launch.evidence] == [(f"n{at}", 4) for at in (1, 2, 3, 4)]
    assert {row[0] for row in launch.timeline.measured} == {0, 1}
    train = ["env", "-C", tmp_path, sys.executable, "-m", "paceline", "train"]
    for launcher in (["srun", "--nodes=2"], ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]):
        plain = json.loads(slurm.sh(*launcher, *train, *SETTINGS, "--json"))
        assert plain["last_loss"] == pytest.approx(result["last_loss"], abs=3e-4)
    assert not list(tmp_path.glob(".paceline*"))


def test_a_plain_initialize_joins_two_processes_on_each_of_two_nodes(slurm, write_spec, tmp_path):
    workload = {"command": [sys.executable, "-c", PLAIN_JAX]}
    spec = write_spec(cluster={"nodes": 2, "processes": 2}, workload=workload)
    code, result = slurm.paceline_json("run", spec, cwd=tmp_path)
    assert (code, result["last_loss"]) == (0, 1 + 2 + 3 + 4), result


def test_a_throttled_link_is_a_regression_and_is_blamed_on_communication(slurm, write_spec, tmp_path):
    # At this rate a step's gradients take a second to cross, several times a whole step on a busy machine.
    slow, normal = (shlex.join(slurm.throttle_command("n2", rate)) for rate in ("5mbit", None))
    options = shlex.quote(json.dumps(SMALL | {"steps": 16, "vocab_size": 2048}))
    script = f'if [ "$SLOW" ]; then {slow}; else {normal}; fi; exec {sys.executable} -m paceline.train {options}'
    gate = {"turns": "off", "max_pairs": 1, "launch_noise": "10%", "profile": True}
    workload = {"command": ["sh", "-c", script], "hook": True}
    spec = write_spec({}, {"SLOW": 1}, cluster={"nodes": 2}, gate=gate, workload=workload)
    code, result = slurm.paceline_json("gate", spec, cwd=tmp_path)
    assert code == 1 and result["ratio"] < 0.5, result
    assert "the largest change is in exposed communication" in result["reasons"][-1], result
    assert result["profile"]["operations"][0]["name"] == "all-reduce"
