import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import paceline, paceline_json
from typer.testing import CliRunner

import paceline as package
from paceline.cli import app


@pytest.fixture
def write(tmp_path):
    def to_file(spec):
        (tmp_path / "spec.yaml").write_text(json.dumps(spec))
        return tmp_path / "spec.yaml"

    return to_file


def alive(pids):
    states = (Path(f"/proc/{pid}/cmdline") for pid in pids.read_text().split())
    return [state for state in states if state.exists() and state.read_bytes()]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_regression_exits_1_and_its_run_is_kept_safe(write, spec_for, tmp_path):
    spec, out = write(spec_for(candidate={"SECONDS_PER_STEP": 1.25})), tmp_path / "a run"
    code, result = paceline_json("gate", spec, "--out", out)
    assert (code, result["verdict"], result["diagnosis"]) == (1, "regression", None)
    assert result["ratio"] == result["measures"][0]["ratio"] == pytest.approx(0.8)
    assert "<title>Regression: the candidate is 20% slower (19 to 20%)" in Path(result["report"]).read_text()
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    again = paceline("gate", spec, "--out", out)
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)
    assert before == {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    moved = out.rename(tmp_path / "moved")
    assert paceline_json("report", moved)[1] == result | {"run": str(moved), "report": str(moved / "report.html")}


def test_the_command_is_the_python_function(monkeypatch):
    calls = []

    def gate(spec, **options):
        calls.append((spec, options["out"], options["set"]))
        return package.GateResult(verdict="inconclusive")

    monkeypatch.setattr(package, "gate", gate)
    done = CliRunner().invoke(app, ["gate", "spec.yaml", "--out", "run", "--set", "gate.budget=1m"])
    assert (done.exit_code, calls) == (4, [(Path("spec.yaml"), Path("run"), ["gate.budget=1m"])])


def test_run_reports_the_steady_state_and_keeps_secrets_out(write, spec_for, tmp_path):
    spec = spec_for({"SAY": "logging in with $DOOR"})
    spec["baseline"]["secrets"] = ["DOOR"]
    env = {"DOOR": "open-sesame", "JAX_STORE": "redis://me:swordfish@db"}
    code, result = paceline_json("run", write(spec), cwd=tmp_path, env=env)
    assert (code, result["tokens_per_s_per_device"], result["step_seconds"]) == (0, 1024, 1)
    assert (result["first_loss"], result["last_loss"]) == (8, 5.1)
    stored = b"".join(file.read_bytes() for file in Path(result["run"]).rglob("*") if file.is_file())
    assert b"open-sesame" not in stored
    assert b"logging in with <DOOR>" in stored
    assert b"swordfish" not in stored
    assert b'"JAX_STORE":"redis://<hidden>@db"' in stored


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(each, marks=pytest.mark.full) for each in (signal.SIGTERM, signal.SIGKILL))],
)
def test_an_interrupted_gate_leaves_its_finished_launches_and_no_process(write, spec_for, tmp_path, number):
    pids, out = tmp_path / "pids", tmp_path / "out"
    spec = write(spec_for(candidate={"PIDS": str(pids), "FAULT": "hang"}, cluster={"nodes": 2}))
    gate = subprocess.Popen([sys.executable, "-m", "paceline", "gate", spec, "--out", out], stderr=subprocess.PIPE)
    eventually(lambda: pids.exists() and len(pids.read_text().split()) == 4)
    gate.send_signal(number)
    assert b"Traceback" not in gate.communicate()[1]
    assert gate.returncode == (-number if number == signal.SIGKILL else 128 + number)
    if number == signal.SIGKILL:  # Nobody is left to wait for the agents, which stop at the end of their input.
        eventually(lambda: not alive(pids))
    assert not alive(pids)
    assert json.loads((out / "launches/001-baseline/launch.json").read_text())["steps"][29]["step"] == 29
    if number == signal.SIGINT:
        assert "has not finished" in paceline("report", out).stdout


def test_a_finished_gate_leaves_no_daemon_behind(run_gate, spec_for, tmp_path):
    pids = tmp_path / "pids"
    assert run_gate(spec_for(candidate={"PIDS": str(pids)})).verdict == "pass"
    assert not alive(pids)


def test_a_dry_run_shows_the_plan_and_makes_nothing(tmp_path):
    done = paceline(
        "gate", "--dry-run", "--set", "candidate.env.MALLOC_ARENA_MAX=2", cwd=tmp_path, env={"JAX_PLATFORMS": "cpu"}
    )
    assert done.returncode == 0
    assert "MALLOC_ARENA_MAX=2  (spec)" in done.stdout
    assert "MALLOC_MMAP_MAX_=0  (profile cpu)" in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_misspelt_option_exits_2_before_anything_starts(tmp_path):
    (tmp_path / "spec.yaml").write_text("workload: llama-tiny\ncandidate:\n  options: {stepz: 3}\n")
    done = paceline("gate", "spec.yaml", cwd=tmp_path)
    assert done.returncode == 2
    assert "spec.yaml:3: candidate.options.stepz" in done.stderr
    assert "Did you mean 'steps'?" in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["spec.yaml"]


def test_doctor_runs_jax(tmp_path):
    code, checkup = paceline_json("doctor", cwd=tmp_path)
    assert (code, checkup["ok"]) == (0, True)
    assert any(check["name"] == "jax" and check["status"] != "failed" for check in checkup["checks"])


def test_help_loads_nothing_heavy():
    loaded = "import sys, paceline.cli; print(*{'jax', 'numpy', 'pydantic', 'yaml', 'jinja2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", loaded], text=True).strip() == ""


def test_the_public_names_are_these():
    functions = {"gate", "compare", "read_log", "diagnose"}
    types = {"GateResult", "SuiteResult", "Measure", "Verdict", "Diagnosis", "Reading", "InputError", "PacelineError"}
    assert {getattr(package, name).__name__ for name in package.__all__} == functions | types
