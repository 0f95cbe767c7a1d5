"""`gate --resume` on a local cluster, after a real interruption."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from paceline import InputError
from paceline.cli import app

# The fourth start, which is the second half of the second pair, never gets to its first step.
SCRIPT = """
echo "${SECONDS_PER_STEP:-1}" >> starts
if [ "$(wc -l < starts)" -eq 4 ]; then touch hanging; exec sleep 600; fi
# The half pair is far off the others, so any result that used it would show it.
if [ "$(wc -l < starts)" -eq 3 ]; then python -S train.py | sed 's/1.250,/0.5,/; s/819.200/2048/'; exit; fi
exec python train.py
"""


def command(*args):
    done = CliRunner().invoke(app, [*map(str, args), "--json"], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def start_gate(project):
    """Returns once it hangs, with a pair and a half behind it."""
    shutil.copy(Path(__file__).with_name("program.py"), project / "train.py")
    spec = {
        "workload": {"command": ["sh", "-c", SCRIPT]},
        "candidate": {"env": {"SECONDS_PER_STEP": 1.25}},
        "gate": {"start_timeout": "10m"},
    }
    (project / "spec.yaml").write_text(json.dumps(spec))
    argv = [sys.executable, "-m", "paceline", "gate", "spec.yaml", "--out", "run"]
    gate = subprocess.Popen(argv, cwd=project, env=os.environ | {"PACELINE_HISTORY": str(project / "history")})
    while not (project / "hanging").exists():
        assert gate.poll() is None
        time.sleep(0.05)
    return gate


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    gate = start_gate(project := tmp_path_factory.mktemp("project"))
    gate.terminate()
    assert gate.wait() == 128 + signal.SIGTERM
    return project


@pytest.fixture
def run(interrupted, tmp_path):
    """A copy of the interrupted run, as a folder can be moved."""
    return shutil.copytree(interrupted / "run", tmp_path / "run")


def test_a_gate_goes_on_from_its_whole_pairs_and_is_then_never_overwritten(run, interrupted):
    assert command("status", run)[1]["state"] == "interrupted"
    assert '<error type="invalid" message="Invalid: the run was interrupted">' in (run / "junit.xml").read_text()
    before, starts = contents(run / "launches"), len((interrupted / "starts").read_text().split())
    code, result = command("gate", "--resume", run, "--set", "gate.budget=1h")
    assert (code, result["pairs"], result["resumable"]) == (1, 3, False)
    assert result["measures"][0]["pair_ratios"] == pytest.approx([0.8] * 3)
    assert any("Resumed with 1 pair" in note for note in result["notes"])
    assert (interrupted / "starts").read_text().split()[starts:] == ["1.25", "1", "1", "1.25"]
    assert before.items() <= contents(run / "launches").items()
    assert json.loads((run / "run.json").read_text())["spec"]["gate"]["budget"] == 3600
    assert command("status", run)[1]["state"] == "finished"
    assert '<failure type="regression"' in (run / "junit.xml").read_text()
    finished = contents(run)
    with pytest.raises(InputError, match="has finished, and is never overwritten"):
        command("gate", "--resume", run)
    assert contents(run) == finished


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "candidate.env.SECONDS_PER_STEP=1"], "would change what is measured"),
        (["--set", "gate.budget=1h", "--set", "gate.tolerance=30%"], "gate.tolerance would change what is measured"),
        (["--set", "cluster.nodes=2"], "would change what is measured"),
        (["--set", "workload.options.batch=2"], "would change what is measured"),
        (["spec.yaml"], "Leave out SPEC"),
        (["--out", "elsewhere"], "Leave out SPEC"),
        (["--dry-run"], "Leave out SPEC"),
    ],
)
def test_resuming_cannot_change_what_is_measured(run, arguments, words):
    before = contents(run)
    with pytest.raises(InputError, match=words):
        command("gate", "--resume", run, *arguments)
    assert contents(run) == before


@pytest.mark.full
def test_a_run_may_go_on_with_other_settings_for_the_queue(run):
    changes = "partition=p", "account=a", "qos=q", "exclude=[bad]", "options=[--constraint=ib]", "queue_wait=1m"
    changes += "replace_bad_nodes=1", "setup=['true']", "images=archive", f"python={sys.executable}"
    assert command("gate", "--resume", run, "--set=notify=[]", *(f"--set=cluster.{each}" for each in changes))[0] == 1


def test_a_stack_that_has_changed_since_is_refused(run, tmp_path):
    """The spec names no interpreter, so from another environment its arms would get another Python."""
    (python := tmp_path / "other" / "bin" / "python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    resume = f"import sys; sys.executable = {str(python)!r}; from paceline.cli import main; main()"
    before = contents(run)
    done = subprocess.run([sys.executable, "-c", resume, "gate", "--resume", run], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"and now is {python}. Its earlier pairs measured something else" in done.stderr
    assert contents(run) == before


@pytest.mark.full
def test_a_package_that_has_changed_since_makes_it_invalid(tmp_path):
    (package := tmp_path / "optax-1.0.dist-info").mkdir()
    gate = start_gate(tmp_path)
    gate.terminate()
    gate.wait()
    package.rename(tmp_path / "optax-2.0.dist-info")
    code, result = command("gate", "--resume", tmp_path / "run")
    assert (code, result["verdict"]) == (3, "invalid")
    assert "had optax 1.0, and has 2.0" in result["reasons"][0]


def test_an_inconclusive_gate_goes_on_by_the_command_that_it_gives(spec_for, tmp_path):
    spec = spec_for(candidate={"SECONDS_PER_STEP": 1.01}, gate={"max_pairs": 2})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    code, first = command("gate", tmp_path / "spec.yaml", "--out", tmp_path / "a run")
    assert code == 4
    code, result = command(*shlex.split(first["reasons"][-1].removeprefix("To go on: paceline ")))
    assert (code, result["pairs"]) == (0, 3)
    launches = [json.loads(file.read_text()) for file in tmp_path.glob("a run/launches/*/launch.json")]
    assert result["seconds"] >= sum(launch["wall_seconds"] for launch in launches)


def test_only_a_gates_folder_can_be_resumed(spec_for, tmp_path):
    with pytest.raises(InputError, match="is not a run folder"):
        command("gate", "--resume", tmp_path)
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for()))
    assert command("run", tmp_path / "spec.yaml", "--out", tmp_path / "alone")[0] == 0
    with pytest.raises(InputError, match="holds a single launch"):
        command("gate", "--resume", tmp_path / "alone")


@pytest.mark.full
def test_a_gate_cannot_be_resumed_while_it_runs_but_can_once_it_is_killed(tmp_path):
    gate = start_gate(tmp_path)
    try:
        assert command("status", tmp_path / "run")[1]["state"] == "running"
        with pytest.raises(InputError, match="is in use by a Paceline that is still running"):
            command("gate", "--resume", tmp_path / "run")
    finally:
        gate.kill()
        gate.wait()
    code, result = command("gate", "--resume", tmp_path / "run")
    assert (code, result["measures"][0]["pair_ratios"]) == (1, pytest.approx([0.8] * 3))
