"""Finding GPUs, busy ones and unlike nodes, on a local cluster whose nvidia-smi is a stand-in."""

import json
import os
from pathlib import Path

import fake_gpus
import pytest
from fake_gpus import A100, H100, H200
from support import said_in
from typer.testing import CliRunner

from paceline.agent.gpus import read_gpus
from paceline.agent.gpus.amd import amd_gpus
from paceline.agent.gpus.devices import visible
from paceline.cli import app

pytestmark = pytest.mark.skipif(Path("/sys/class/kfd").exists(), reason="real AMD GPUs would be found as well")

MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"
SLICES = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-0932f937)
  MIG 3g.20gb     Device  0: (UUID: MIG-dcf43e8e)
  MIG 1g.5gb      Device  1: (UUID: MIG-3fff3a97)"""


def using(mebibytes, gpu=H100):
    return gpu | {"memory.used": mebibytes}


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Takes each node's GPUs."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME", "SLURM_STEP_ID", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    return lambda *nodes, **behaviour: fake_gpus.install(tmp_path / "bin", *nodes, **behaviour)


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


def test_a_gate_records_its_nodes_gpus_tunes_for_them_and_shares_them_out(gpus, run_gate, spec_for, tmp_path):
    gpus([H200] * 4)
    result = run_gate(spec_for({"SAY": "devices: $JAX_LOCAL_DEVICE_IDS."}, cluster={"processes": 2}))
    assert result.verdict == "pass"
    stored = json.loads((result.run / "run.json").read_text())
    h200 = {"vendor": "cuda", "name": "NVIDIA H200", "arch": "sm_90", "memory_bytes": 143771 << 20}
    assert stored["nodes"][0]["gpus"] == [h200] * 4
    assert sum("compute_cap" in call for call in (tmp_path / "bin/calls").read_text().splitlines()) == 1
    assert profiles(stored["stacks"]["candidate"]) == {"profile hopper"}
    logs = sorted(result.run.glob("launches/001-baseline/rank-*.log"))
    assert [said_in(log) for log in logs] == ["devices: 0,1.", "devices: 2,3."]


@pytest.mark.parametrize(
    ("table", "profile", "batch"),
    [(H100, "hopper", 3), (A100, "ampere", 2), ("Some Card, Rev. 2, 7.5, 0, 8192", "cuda", 1)],
    ids=["by name", "by architecture", "by vendor"],
)
def test_a_dry_run_plans_for_this_machines_gpus(gpus, command, table, profile, batch):
    gpus([table])
    per_gpu = {"default": {"batch": 9}, "cuda": {"batch": 1}, "sm_80": {"batch": 2}, "H100": {"batch": 3}}
    arm = command("run", "--dry-run", workload={"command": ["train"], "per_gpu": per_gpu})[1]["arms"]["baseline"]
    assert (arm["command"], profiles(arm["stack"])) == (["train", f"--batch={batch}"], {f"profile {profile}"})


@pytest.mark.parametrize(
    ("rows", "behaviour", "error"),
    [
        ([MISMATCH], {"code": 18}, f"failed with code 18: {MISMATCH}"),
        ([H100], {"code": 15}, "failed with code 15: it gave no reason"),
        ([H100, "Unable to determine the device handle for GPU1: Unknown Error"], {}, "reports a faulty GPU: Unable"),
        ([H100, "NVIDIA H100, [N/A], [N/A], [N/A]"], {}, "reports a faulty GPU: NVIDIA H100"),
        (["oops, \xff\xfe"], {}, "printed no table of GPUs: oops"),
        ([H100], {"seconds": 60}, "did not answer within 1 s"),
    ],
    ids=["mismatch", "fails after printing", "a lost GPU", "no architecture", "garbled", "hangs"],
)
def test_an_nvidia_smi_that_does_not_work_is_an_error(gpus, monkeypatch, rows, behaviour, error):
    gpus(rows, **behaviour)
    if "seconds" in behaviour:
        monkeypatch.setattr("paceline.agent.gpus.nvidia.ANSWER_SECONDS", 1)
    reading = read_gpus()
    assert not reading.gpus and reading.error.startswith(f"nvidia-smi {error}")


@pytest.mark.parametrize(
    ("rows", "sections", "status", "words"),
    [
        ([MISMATCH], {}, "failed", MISMATCH),
        ([MISMATCH], {"baseline": {"JAX_PLATFORMS": "cpu"}}, "warning", MISMATCH),
        ([], {"cluster": {"gpus": 1}}, "failed", "it has no GPU, and cluster.gpus is 1"),
        ([], {"workload": {"command": ["train"], "gpus": 8}}, "failed", "it has no GPU, and command is made for GPUs"),
        ([H100], {"workload": {"command": ["train"], "gpus": 8}}, "ok", "1 x NVIDIA H100"),
    ],
    ids=["broken", "broken and not needed", "asked for", "made for GPUs", "tried out on fewer"],
)
def test_a_node_needs_its_gpus_unless_the_cpu_is_meant(gpus, command, rows, sections, status, words):
    gpus(rows, code=18 if MISMATCH in rows else 0)
    [check] = command("doctor", **sections)[1]["checks"]
    assert check["status"] == status and words in check["detail"]


@pytest.mark.parametrize(("env", "status"), [({}, "failed"), ({"JAX_PLATFORMS": "cpu"}, "ok")])
def test_a_variable_that_hides_all_gpus_is_named_unless_the_cpu_is_meant(gpus, command, monkeypatch, env, status):
    gpus([H100] * 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    [check] = command("doctor", baseline=env)[1]["checks"]
    assert (check["status"], "CUDA_VISIBLE_DEVICES=2 hides all" in check["detail"]) == (status, not env)


@pytest.mark.parametrize(
    ("words", "launches"),
    [
        (["/opt/mpi/bin/mpirun", "-n", "2", "train"], True),
        (["sh", "-c", "cd src && A=b mpirun -n 2 train"], True),
        (["sh", "-c", "set -e\nexec srun train"], True),
        (["sh", "-c", "train --out=logs/srun --name mpirun-2"], False),
    ],
)
def test_the_gpus_are_left_to_a_launcher_that_the_command_starts(gpus, command, words, launches):
    gpus([H100] * 2)
    [rank] = command("run", "--dry-run", workload={"command": words})[1]["arms"]["baseline"]["ranks"]
    assert ("JAX_LOCAL_DEVICE_IDS" not in rank["env"]) == launches


def test_doctor_fails_on_a_broken_driver_without_a_spec_too(gpus, monkeypatch):
    gpus([MISMATCH], code=18)
    monkeypatch.setattr("paceline.launch.doctor._jax", lambda node: ("ok", "It is slow to try."))
    done = CliRunner().invoke(app, ["doctor", "--json"])
    failed = [each["detail"] for each in json.loads(done.stdout)["checks"] if each["status"] == "failed"]
    assert done.exit_code and MISMATCH in failed[0]


@pytest.mark.full
def test_a_slow_nvidia_smi_is_waited_for(gpus, command, monkeypatch):
    gpus([H100], seconds=4)
    monkeypatch.setattr("paceline.launch.preflight.checks.SILENCE_SECONDS", 1)
    assert "1 x NVIDIA H100" in command("doctor")[1]["checks"][0]["detail"]


def test_lines_between_the_rows_and_memory_that_is_not_a_number_are_passed_over(gpus):
    gpus(["WARNING: infoROM is corrupted, at gpu \xff", H100, "", H100 | {"memory.used": "[N/A]"}])
    assert [gpu.used_bytes for gpu in read_gpus().gpus] == [400 << 20, None]


@pytest.mark.parametrize(
    ("value", "numbers"),
    [("3, 1", [3, 1]), ("", []), ("NoDevFiles", []), ("0,2,-1,1", [0, 2]), ("1,9,2", [1]), ("GPU-2932,0", [2, 0])],
)
def test_only_the_visible_gpus_count(gpus, value, numbers):
    gpus([H100] * 4)
    reading = read_gpus({"CUDA_VISIBLE_DEVICES": value})
    assert [gpu.number for gpu in reading.gpus] == numbers
    assert reading.hidden_by == f"CUDA_VISIBLE_DEVICES={value}"


@pytest.mark.parametrize(
    ("env", "places"),
    [
        ({"ROCR": "2,3"}, [2, 3]),
        ({"ROCR": "2,3", "HIP": "1"}, [3]),
        ({"CUDA": "1"}, [1]),
        ({"CUDA": "1", "HIP": "2"}, [2]),
        ({"ROCR": "2,3", "CUDA": "2,3"}, []),
        ({"ROCR": "GPU-C"}, [2]),
    ],
)
def test_hip_chooses_among_the_gpus_that_rocr_leaves(env, places):
    variables = {f"{name}_VISIBLE_DEVICES": value for name, value in env.items()}
    assert visible("rocm", ["GPU-a", "GPU-b", "GPU-c", "GPU-d"], variables) == places


@pytest.mark.parametrize(
    ("gpu", "value", "behaviour", "slices"),
    [
        (A100, "MIG-3fff3a97", {"listing": SLICES}, [("MIG 1g.5gb", 5 << 30)]),
        (A100, "MIG-GPU-0932f937/1/0", {}, [("MIG", None)]),
        (using("[Insufficient Permissions]", A100), "0", {"listing": SLICES}, [("MIG 3g.20gb", 20 << 30)]),
    ],
    ids=["named", "not listed", "in a container"],
)
def test_a_mig_slice_has_its_own_size(gpus, gpu, value, behaviour, slices):
    gpus([gpu], **behaviour)
    found = read_gpus({"CUDA_VISIBLE_DEVICES": value}).gpus
    assert [(each.name.removeprefix(f"{A100['name']} "), each.memory_bytes) for each in found] == slices


@pytest.mark.parametrize(
    ("shell", "arm", "processes", "devices"),
    [
        (None, None, 1, ["0,1,2,3"]),
        ("2,3", None, 2, ["0", "1"]),
        (None, "1,2", 2, ["0", "1"]),
        ("3", None, 2, ["0"] * 2),
        ("0", "1,2,3", 1, ["0,1,2"]),
    ],
    ids=["alone", "the shell's", "the arm's", "too few", "the arm's over the shell's"],
)
def test_ranks_share_the_visible_gpus(gpus, command, monkeypatch, shell, arm, processes, devices):
    gpus([H100] * 4)
    if shell:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", shell)
    env = {"SAY": "$JAX_LOCAL_DEVICE_IDS"} | ({"CUDA_VISIBLE_DEVICES": arm} if arm else {})
    logs = Path(command("run", baseline=env, cluster={"processes": processes})[1]["run"]).glob("launches/*/*.log")
    assert [said_in(log) for log in sorted(logs)] == devices


@pytest.mark.parametrize(
    ("properties", "board", "name", "arch"),
    [
        ({"gfx_target_version": 90500, "device_id": 0x75A3}, "AMD Radeon Graphics", "AMD Instinct MI355X", "gfx950"),
        ({"gfx_target_version": 90402, "device_id": 0x74A5}, "", "AMD Instinct MI325X", "gfx942"),
        (
            {"gfx_target_version": 90402, "device_id": 0x74A1, "num_xcc": 1},
            "",
            "AMD Instinct MI300X partition",
            "gfx942",
        ),
        ({"gfx_target_version": 90010, "device_id": 0x740F}, "AMD Instinct MI210", "AMD Instinct MI210", "gfx90a"),
    ],
)
def test_amd_gpus_are_known_by_their_ids_and_count_if_their_devices_are_there(tmp_path, properties, board, name, arch):
    files = {"dev/kfd": "", "dev/dri/renderD129": "", "sys/class/drm/renderD129/device/product_name": board}
    # A CPU, this pod's GPU, and another's.
    for node, own in enumerate([{"gfx_target_version": 0}, properties, properties]):
        lines = "".join(f"{key} {value}\n" for key, value in (own | {"drm_render_minor": 128 + node}).items())
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/properties"] = lines
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/mem_banks/0/properties"] = "size_in_bytes 1024\n"
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert [(gpu.name, gpu.arch, gpu.memory_bytes) for gpu in amd_gpus(tmp_path)] == [(name, arch, 1024)]


@pytest.mark.parametrize(
    ("rows", "value", "held"),
    [
        ([using(30720), using(2048)], None, "30.0 GiB of GPU 0, 2.0 GiB of GPU 1"),
        ([using(1500), using(1000, A100)], None, None),
        ([using(30720), using(30720)], "GPU-1932f937", "30.0 GiB of GPU 1"),
    ],
    ids=["both", "under 2% or 1 GiB", "this job's"],
)
def test_a_visible_gpu_that_another_process_holds_is_named(gpus, command, monkeypatch, rows, value, held):
    gpus(rows)
    if value:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    code, checkup = command("doctor")
    [check] = checkup["checks"]
    findings = [each for each in check["detail"].split("; ") if "another process" in each]
    assert (code, findings) == (0, [f"another process holds {held}"] if held else [])
    assert not held or check["status"] == "warning"


@pytest.mark.full
def test_a_busy_gpu_does_not_stop_a_local_gate(gpus, run_gate, spec_for):
    gpus([H100], [using(30720)])
    assert run_gate(spec_for(cluster={"nodes": 2})).verdict == "pass"


@pytest.mark.parametrize(
    ("tables", "odd", "has"),
    [
        (([H100] * 2, [H100] * 2, [H100] * 2), None, None),
        (([A100] * 2, [H100] * 2, [H100] * 2), 0, "2 x NVIDIA A100-SXM4-40GB"),
        (([H100], [H100] * 2), 0, "1 x NVIDIA H100 80GB HBM3"),
        (([H100] * 2, []), 1, "no GPU"),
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
    gpus([], [H100], [])
    checks = command("doctor", cluster={"nodes": 3})[1]["checks"]
    assert [check["status"] == "failed" for check in checks] == [True, False, True]


def test_a_gate_on_unlike_nodes_launches_nothing_and_goes_on_once_they_are_alike(gpus, run_gate, spec_for):
    gpus([H100] * 2, [H100])
    result = run_gate(spec_for(cluster={"nodes": 2}))
    assert (result.verdict, result.resumable, result.ratio) == ("invalid", True, None)
    assert "-1 is not ready: it has 1 x NVIDIA H100" in result.reasons[0]
    assert not list(result.run.glob("launches/*"))
    gpus([H100] * 2, [H100] * 2)
    assert CliRunner().invoke(app, ["gate", "--resume", str(result.run)], catch_exceptions=False).exit_code == 0


@pytest.mark.full
def test_doctor_says_when_jax_cannot_use_the_gpus(gpus, monkeypatch):
    gpus([H100] * 8)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    checks = {each["name"]: each for each in json.loads(CliRunner().invoke(app, ["doctor", "--json"]).stdout)["checks"]}
    assert checks["node"]["detail"].endswith("8 x NVIDIA H100 80GB HBM3")
    assert checks["jax"]["status"] == "warning" and "install JAX's cuda plugin" in checks["jax"]["detail"]
