"""What the ranks get of a job's GPUs and CPUs, on nodes that have two GPUs each."""

import json
import sys
from pathlib import Path

import pytest
from support import said_in

pytestmark = pytest.mark.full

NAMES = ("JAX_LOCAL_DEVICE_IDS", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_CPUS_ON_NODE")
SAY = {"SAY": " ".join(f"${name}" for name in NAMES)}


def said(result):
    assert result["ok"], result
    return [said_in(log) for log in sorted(Path(result["run"]).glob("launches/*/rank-*.log"))]


def test_an_exclusive_jobs_gpus_reach_its_ranks_unasked_and_each_rank_knows_its_place(slurm, write_spec, tmp_path):
    slurm.show_gpus()
    _, result = slurm.paceline_json("run", write_spec(SAY, cluster={"nodes": 2, "processes": 2}), cwd=tmp_path)
    assert said(result) == ["0 0 4 0 8", "1 1 4 1 8", "0 2 4 0 8", "1 3 4 1 8"]


@pytest.mark.parametrize(
    ("options", "gpus", "devices"),
    [
        ("--exclusive", 1, "0"),
        ("--exclusive --gpus-per-task=1 --ntasks-per-node=2 --cpus-per-task=2", None, "0,1"),
        ("--exclusive --gres=gpu:2 --ntasks-per-gpu=1 --mem-per-gpu=100", None, "0,1"),
    ],
    ids=["fewer than it holds", "per task", "per GPU"],
)
def test_inside_an_allocation_no_option_of_the_job_shrinks_a_rank(slurm, write_spec, tmp_path, options, gpus, devices):
    slurm.show_gpus()
    spec = write_spec(SAY, cluster={"nodes": 2, "gpus": gpus})
    run = ["env", "-C", tmp_path, "SRUN_CPUS_PER_TASK=2", sys.executable, "-m", "paceline", "run", spec, "--json"]
    result = json.loads(slurm.sh("salloc", "--quiet", "--nodes=2", *options.split(), *run))
    assert said(result) == [f"{devices} 0 2 0 8", f"{devices} 1 2 0 8"]


def test_a_workload_that_is_made_for_gpus_asks_for_them_and_checks_them(slurm, write_spec, tmp_path):
    spec = write_spec(cluster={"nodes": 1}, workload={"command": ["true"], "gpus": 2})
    code, checkup = slurm.paceline_json("doctor", spec, cwd=tmp_path)
    assert code == 3 and "it has no GPU, and cluster.gpus is 2" in checkup["checks"][0]["detail"]
    refused = slurm.paceline("run", spec, "--set", "workload.gpus=8", cwd=tmp_path)
    assert refused.returncode == 2 and "--gres=gpu:8" in refused.stderr and "set cluster.gpus" in refused.stderr
