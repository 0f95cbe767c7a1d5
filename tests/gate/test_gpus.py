"""Finding GPUs, busy ones and unlike nodes, on a local cluster whose nvidia-smi is a stand-in."""

import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from paceline.cli import app

pytestmark = pytest.mark.skipif(Path("/sys/class/kfd").exists(), reason="real AMD GPUs would be found as well")

# An agent's command line is `python -I -S -B FOLDER NODE ...`. Whoever else asks is answered as node 0 is.
NVIDIA_SMI = r"""#!/bin/sh
node=$(tr '\0' '\n' < /proc/$PPID/cmdline | grep -x -A2 -e -B | sed -n 3p)
case "$*" in
    "--query-gpu=name,compute_cap --format=csv,noheader,nounits") table=names ;;
    "--query-gpu=memory.used,memory.total --format=csv,noheader,nounits") table=memory ;;
    *) exit 2 ;;
esac
[ -e "$0.$node.$table" ] || node=0
cat "$0.$node.$table"
exit "${NVIDIA_SMI_CODE:-0}"
"""
H100, A100 = "NVIDIA H100 80GB HBM3, 9.0\n", "NVIDIA A100-SXM4-80GB, 8.0\n"
IDLE, BUSY = "400, 81559\n", "30720, 81559\n"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Takes what nvidia-smi prints on each node."""
    (program := tmp_path / "bin" / "nvidia-smi").parent.mkdir()
    program.write_text(NVIDIA_SMI)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)

    def install(*names, memory=()):
        for node, table in enumerate(names):
            Path(f"{program}.{node}.names").write_text(table)
            Path(f"{program}.{node}.memory").write_text(memory[node] if memory else IDLE * table.count("\n"))

    return install


@pytest.fixture
def command(spec_for, tmp_path, monkeypatch):
    """On a spec with these sections. Gives its code and JSON."""
    monkeypatch.chdir(tmp_path)

    def invoke(*args, **sections):
        Path("spec.yaml").write_text(json.dumps(spec_for(**sections)))
        done = CliRunner().invoke(app, [*args, "spec.yaml", "--json"], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout)

    return invoke


def profiles(stack):
    return {setting["source"] for setting in stack["settings"] if setting["source"].startswith("profile")}


def test_a_gate_records_its_nodes_gpus_tunes_for_them_and_shares_them_out(gpus, run_gate, spec_for):
    gpus(H100 * 4)
    result = run_gate(spec_for({"SAY": "devices: $JAX_LOCAL_DEVICE_IDS."}, cluster={"processes": 2}))
    assert result.verdict == "pass"
    stored = json.loads((result.run / "run.json").read_text())
    assert stored["nodes"][0]["gpus"] == [{"vendor": "cuda", "name": "NVIDIA H100 80GB HBM3", "arch": "sm_90"}] * 4
    assert profiles(stored["stacks"]["candidate"]) == {"profile hopper"}
    logs = sorted(result.run.glob("launches/001-baseline/rank-*.log"))
    assert [log.read_text().splitlines()[0] for log in logs] == ["devices: 0,1.", "devices: 2,3."]


@pytest.mark.parametrize(
    ("table", "profile", "batch"),
    [(H100, "hopper", 3), (A100, "ampere", 2), ("Some Card, Rev. 2, 7.5\n", "cuda", 1)],
    ids=["by name", "by architecture", "by vendor"],
)
def test_a_dry_run_plans_for_this_machines_gpus(gpus, command, table, profile, batch):
    gpus(table)
    per_gpu = {"default": {"batch": 9}, "cuda": {"batch": 1}, "sm_80": {"batch": 2}, "H100": {"batch": 3}}
    arm = command("run", "--dry-run", workload={"command": ["train"], "per_gpu": per_gpu})[1]["arms"]["baseline"]
    assert (arm["command"], profiles(arm["stack"])) == (["train", f"--batch={batch}"], {f"profile {profile}"})


@pytest.mark.parametrize(
    ("table", "code"),
    [("NVIDIA-SMI has failed, as it has no driver.\n", 9), (H100, 15), ("No devices were found\n", 0), ("", 0)],
    ids=["no driver", "fails after printing", "no table", "silent"],
)
def test_an_nvidia_smi_that_fails_or_prints_no_table_means_no_gpu(gpus, command, monkeypatch, table, code):
    gpus(table)
    monkeypatch.setenv("NVIDIA_SMI_CODE", str(code))
    code, checkup = command("doctor")
    assert code == 0 and "no GPU" in checkup["checks"][0]["detail"]
    assert profiles(command("run", "--dry-run")[1]["arms"]["baseline"]["stack"]) == {"profile cpu"}


def test_lines_between_the_rows_and_memory_that_is_not_a_number_are_passed_over(gpus, command):
    gpus(f"WARNING: infoROM is corrupted at gpu 0000:1B:00.0\n{H100}\n{H100}", memory=["[N/A], [N/A]\n" * 2])
    code, checkup = command("doctor")
    detail = checkup["checks"][0]["detail"]
    assert code == 0 and "2 x NVIDIA H100 80GB HBM3, " in detail and "another process" not in detail


@pytest.mark.parametrize(
    ("memory", "visible", "held"),
    [
        (IDLE + BUSY, None, "30.0 GiB of GPU 1"),
        (BUSY + "2048, 81559\n", None, "30.0 GiB of GPU 0, 2.0 GiB of GPU 1"),
        ("1500, 81559\n1000, 16384\n", None, None),
        (IDLE + BUSY, "0", None),
        (BUSY + BUSY, "1", "30.0 GiB of GPU 1"),
        (IDLE + BUSY, "GPU-8932f937", "30.0 GiB of GPU 1"),
    ],
    ids=["one", "both", "under 2% or 1 GiB", "another job's", "this job's", "named by UUID"],
)
def test_a_visible_gpu_that_another_process_holds_is_named(gpus, command, monkeypatch, memory, visible, held):
    gpus(H100 * 2, memory=[memory])
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    code, checkup = command("doctor")
    [check] = checkup["checks"]
    findings = [each for each in check["detail"].split("; ") if "another process" in each]
    assert (code, findings) == (0, [f"another process holds {held}"] if held else [])
    assert not held or check["status"] == "warning"


@pytest.mark.full
def test_a_busy_gpu_does_not_stop_a_local_gate(gpus, run_gate, spec_for):
    gpus(H100, H100, memory=[IDLE, BUSY])
    assert run_gate(spec_for(cluster={"nodes": 2})).verdict == "pass"


@pytest.mark.parametrize(
    ("tables", "odd", "has"),
    [
        ((H100 * 2, H100 * 2, H100 * 2), None, None),
        ((A100 * 2, H100 * 2, H100 * 2), 0, "2 x NVIDIA A100-SXM4-80GB"),
        ((H100, H100 * 2), 0, "1 x NVIDIA H100 80GB HBM3"),
        ((H100 * 2, ""), 1, "no GPU"),
    ],
    ids=["alike", "another model", "a GPU is missing", "all are missing"],
)
def test_the_node_whose_gpus_are_unlike_the_rest_is_named(gpus, command, tables, odd, has):
    gpus(*tables)
    code, checkup = command("doctor", cluster={"nodes": len(tables)})
    failed = {node: each["detail"] for node, each in enumerate(checkup["checks"]) if each["status"] == "failed"}
    usual = checkup["checks"][int(odd == 0)]["name"]
    expected = {odd: f"it has {has}, and {usual} has 2 x NVIDIA H100 80GB HBM3"} if has else {}
    assert (code, failed) == (3 if has else 0, expected)


def test_nodes_without_gpus_are_the_odd_ones_however_many_they_are(gpus, command):
    gpus("", H100, "")
    checks = command("doctor", cluster={"nodes": 3})[1]["checks"]
    assert [check["status"] == "failed" for check in checks] == [True, False, True]


def test_a_gate_on_unlike_nodes_launches_nothing_and_goes_on_once_they_are_alike(gpus, run_gate, spec_for):
    gpus(H100 * 2, H100)
    result = run_gate(spec_for(cluster={"nodes": 2}))
    assert (result.verdict, result.resumable, result.ratio) == ("invalid", True, None)
    assert "-1 is not ready: it has 1 x NVIDIA H100" in result.reasons[0]
    assert not list(result.run.glob("launches/*"))
    gpus(H100 * 2, H100 * 2)
    assert CliRunner().invoke(app, ["gate", "--resume", str(result.run)], catch_exceptions=False).exit_code == 0


@pytest.mark.full
def test_doctor_says_when_jax_cannot_use_the_gpus(gpus, monkeypatch):
    gpus(H100 * 8)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    checks = {each["name"]: each for each in json.loads(CliRunner().invoke(app, ["doctor", "--json"]).stdout)["checks"]}
    assert checks["node"]["detail"].endswith("8 x NVIDIA H100 80GB HBM3")
    assert checks["jax"]["status"] == "warning" and "install JAX's cuda plugin" in checks["jax"]["detail"]
