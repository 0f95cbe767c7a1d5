"""What a rank is told of the others and of its GPUs, and a plain `jax.distributed.initialize()`."""

import json
import sys

import pytest
from plain_jax import PLAIN_JAX
from support import paceline_json

from paceline.clusters.slurm.gres import held_gres
from paceline.clusters.slurm.request import request_options
from paceline.clusters.tasks import LauncherTask, rank_variables
from paceline.clusters.timetable import Timetable
from paceline.spec.cluster import SlurmSpec


@pytest.mark.parametrize(
    "shell",
    [
        {"http_proxy": "http://127.0.0.1:1", "no_proxy": ""},
        pytest.param(
            {f"SLURM_{name}": "0" for name in ("JOB_ID", "STEP_NODELIST", "PROCID", "LOCALID")} | {"SLURM_NTASKS": "1"},
            marks=pytest.mark.full,
        ),
    ],
    ids=["with a proxy", "in a shell of srun's"],
)
def test_a_plain_initialize_joins_all_ranks(tmp_path, shell):
    workload = {"command": [sys.executable, "-c", PLAIN_JAX]}
    spec = {"workload": workload, "cluster": {"nodes": 2}, "gate": {"start_timeout": "90s"}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    code, result = paceline_json("run", "spec.json", cwd=tmp_path, env=shell)
    assert (code, result["last_loss"]) == (0, 3), result


@pytest.mark.full
def test_a_candidate_whose_ranks_do_not_join_gets_no_pass(run_gate, spec_for):
    program = "import os, jax\nif not os.environ.get('APART'): jax.distributed.initialize()\njax.devices()\n"
    program += "for step in range(30): print(f'completed step: {step}, seconds: 1')"
    workload = {"command": [sys.executable, "-c", program], "hook": False}
    result = run_gate(spec_for(candidate={"APART": "1"}, workload=workload, cluster={"nodes": 2}))
    assert result.verdict == "invalid" and "joined differently" in result.reasons[0], result.reasons


@pytest.mark.parametrize(
    ("env", "devices"),
    [
        ({}, "2,3"),
        ({"SLURM_GPUS_PER_TASK": "4"}, "0,1,2,3"),
        ({"SLURM_TRES_BIND": "gres/gpu:per_task:4"}, "0,1,2,3"),
        ({"SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, "2,3"),
    ],
)
def test_the_users_own_tasks_share_the_gpus_unless_srun_has_shared_them_out(monkeypatch, env, devices):
    monkeypatch.setattr("os.environ", env | {"JAX_COORDINATOR_ADDRESS": "n1:1"})
    with rank_variables(LauncherTask(1, 2, 1, 2, "7.0"), 4) as variables:
        assert variables["JAX_LOCAL_DEVICE_IDS"] == devices


@pytest.mark.parametrize(
    ("gres", "held"),
    [
        ("gpu:8(IDX:0-7)", {"gpu": 8}),
        ("gpu:a100:2(IDX:0,3),gpu:1g.10gb:1(IDX:4)", {"gpu": 3}),
        ("gpu:mi355x(CNT:8),scratch(CNT:100),nic:2(IDX:0-1)", {"gpu": 8, "nic": 2}),
        ("shard:4(IDX:0)", {}),
        ("", {}),
    ],
)
def test_a_jobs_devices_are_read_in_each_of_slurms_forms(gres, held):
    assert held_gres(gres) == held


@pytest.mark.parametrize(
    ("option", "asked"),
    [("--gres=nic:2", "--gres=gpu:8,nic:2"), ("--gres=gpu:h100:8",) * 2, ("--gpus-per-node=8",) * 2],
)
def test_gpus_are_asked_for_once_whatever_the_users_options(option, asked):
    options = request_options(SlurmSpec(gpus=8, options=[option]), Timetable(600, 60))
    assert [each for each in options if each.startswith("--g")] == [asked]
