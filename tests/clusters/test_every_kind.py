"""The same gates on this machine, Slurm, SSH hosts and Kubernetes. After each, `site` checks that nothing is left."""

import os
import signal

import libraries as parts
import pytest
from networks import eventually
from support import SMALL

from paceline.stacks.swap.elf import read_elf
from paceline.store.folder import RunFolder

pytestmark = pytest.mark.full

# Never settles, so it runs until it is ended.
ENDLESS = {"env": {"LAUNCH_NOISE": 0.2, "SLEEP": 0.02}, "gate": {"launch_noise": "90%", "tolerance": "0.01%"}}


def start_endless(site, **gate):
    """Start a gate, and return once it has finished a pair and its second node is in a long launch of the baseline."""
    (site.folder / "train.py").write_text(
        "import os, time\n"
        "if '004-baseline-1' in os.environ['PACELINE_RANK']:\n"
        "    os.environ |= {'STEPS': '9000', 'PIDS': os.devnull}\n" + (site.folder / "train.py").read_text()
    )
    process = site.start("gate", site.write_spec(env=ENDLESS["env"], gate=ENDLESS["gate"] | gate), "--out", site.out)

    def is_stepping():
        return any("step: 12," in log.read_text() for log in site.out.glob("launches/004-baseline/rank-1.*.log"))

    eventually(lambda: process.poll() is not None or is_stepping(), 180)
    assert process.poll() is None, process.communicate()
    return process


def finished_launches(site):
    return [launch.name for launch in RunFolder(site.out).load().launches if not launch.failure]


def test_a_jax_job_trains_across_two_nodes(site):
    spec = site.write_spec(jax=True, workload={"options": SMALL | {"steps": 6, "fsdp": 2}})
    code, result = site.run("run", spec, "--out", site.out)
    assert code == 0 and result["last_loss"] < result["first_loss"], result
    (launch,) = RunFolder(site.out).load().launches
    assert [(rank.host, rank.global_devices) for rank in launch.evidence] == [(node, 2) for node in site.nodes]
    assert len(set(site.nodes)) == 2
    assert RunFolder(site.out).programs("baseline")


def test_a_regression_is_found_in_turns_and_a_secret_arrives_but_is_never_kept(site):
    spec = site.write_spec(
        env={"SLEEP": 0.005, "SAY": "key $MY_KEY"},
        workload={"command": ["python3", "train.py"], "hook": True},
        baseline={"secrets": ["MY_KEY"]},
        candidate={"env": {"SLEEP": 0.05}},
        gate={"profile": False},
    )
    code, result = site.run("gate", spec, "--out", site.out, env={"MY_KEY": "opensesame42"})
    assert (code, result["verdict"], result["took_turns"]) == (1, "regression", True), result
    log = (site.out / f"launches/002-candidate/rank-1.{site.nodes[1]}.log").read_text()
    assert "key <MY_KEY>" in log and "completed step: 29" in log
    assert not [file for file in site.out.rglob("*") if file.is_file() and b"opensesame42" in file.read_bytes()]


def test_a_swap_is_proven_on_both_nodes(site):
    slower = parts.artifact(site.folder / "build", step_ms=25)
    spec = site.write_spec(rocm=True, workload={"command": parts.training()}, candidate={"libraries": [slower]})
    code, result = site.run("gate", spec, "--set", "gate.profile=false")
    assert (code, result["ratio"]) == (1, pytest.approx(0.8)), result
    assert f"librccl.so.1: candidate {read_elf(slower).build_id[:4]} on 2/2 nodes; baseline" in str(result["notes"])


def test_a_killed_rank_is_named(site):
    process = start_endless(site, max_pairs=2)
    os.kill(site.find("train.py", "RANK=1")[-1], signal.SIGKILL)
    process.communicate(timeout=180)
    run = RunFolder(site.out).load()
    assert process.returncode == 3 and f"rank 1 on {site.nodes[1]} was killed by SIGKILL" in str(run.result), run.result
    assert finished_launches(site)[:2] == ["001-baseline", "002-candidate"]


def test_a_matrix_runs_in_one_lease_and_its_candidates_share_a_baseline(site):
    matrix = {"cluster.nodes": [1, 2], "candidate.env.SECONDS_PER_STEP": [1, 1.5]}
    code, suite = site.run("gate", site.write_spec(matrix=matrix, gate={"max_pairs": 1}), "--out", site.out)
    assert (code, [each["verdict"] for each in suite["results"]]) == (1, ["pass", "regression"] * 2), suite
    runs = [member.load() for member in RunFolder(site.out).members()]
    assert [len(run.manifest.nodes) for run in runs] == [1, 1, 2, 2]
    [first], [second] = ([each for each in run.launches if each.arm == "baseline"] for run in runs[2:])
    assert first == second and len(first.evidence) == 2


def test_a_lost_node_is_named(site):
    process = start_endless(site, hang_timeout="3s")
    site.cut_off_second_node()
    process.communicate(timeout=300)
    result = RunFolder(site.out).result()
    assert (process.returncode, result.resumable, result.diagnosis.node) == (3, True, site.nodes[1]), result
    assert finished_launches(site)[:2] == ["001-baseline", "002-candidate"]


def test_a_killed_controller_leaves_nothing_and_its_gate_goes_on(site):
    process = start_endless(site)
    os.kill(site.find(f"control {site.out}")[0] if site.kind == "slurm" else process.pid, signal.SIGKILL)
    process.communicate(timeout=180)
    site.assert_nothing_is_left()
    _, result = site.run("gate", "--resume", site.out, "--set", "gate.max_pairs=2")
    assert result["pairs"] == 2 and "Resumed with 1 " in result["notes"][0], result
