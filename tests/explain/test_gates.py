"""Findings of real gates."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, paceline_json

import paceline

pytestmark = pytest.mark.full

BASELINE = """\
import os, threading, time
import jax, jax.numpy as jnp, numpy as np

API_KEY = "not-for-any-report"


def augment(number):
    return np.ones((256, 96), np.float32)


def logits(params, batch):
    return jnp.tanh(params @ params) + batch.sum()


def step(params, batch):
    return params * 0.5 + 0.5 * logits(params, batch)


train = jax.jit(step, donate_argnums=0)
params = jax.random.normal(jax.random.key(0), (640, 640))
for number in range(40):
    if number == 6 and threading.active_count() > 1:  # only beside the sampler
        jax.profiler.start_trace("own")
    params = train(params, augment(number)).block_until_ready()
"""
CANDIDATE = (
    BASELINE.replace("def augment(number):\n", "# Moves all lines.\ndef augment(number):\n    time.sleep(0.08)\n")
    .replace("(256, 96)", "(256, 96 + (number if number % 3 == 0 else 0))")
    .replace("    return jnp.tanh(params @", "    params = jnp.sort(params)\n    return jnp.tanh(params @")
    .replace(", donate_argnums=0", "")
)


@pytest.fixture
def gate(tmp_path):
    """Gates a candidate against BASELINE, and returns the result and the number of launches."""

    def run(candidate, *settings):
        (tmp_path / "train.py").write_text(BASELINE)
        for words in ("init -q", "add .", "-c user.name=Test -c user.email=test@example.com commit -qm Train"):
            subprocess.run(["git", *words.split()], cwd=tmp_path, check=True)
        (tmp_path / "train.py").write_text(candidate)
        options = [f"--set={each}" for each in ("gate.max_pairs=1", "gate.tolerance=10%", *settings)]
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "paceline",
                "gate",
                "--against",
                "HEAD",
                "--out",
                "run",
                *options,
                "--",
                "python",
                "train.py",
            ],
            cwd=tmp_path,
            env=os.environ | env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 1, done.stdout + done.stderr
        return paceline_json("report", tmp_path / "run")[1], len(list(tmp_path.glob("run/launches/*")))

    return run


def lines_by_kind(findings):
    found = {}
    for finding in (finding for finding in findings if finding["file"] == "train.py"):
        found.setdefault(finding["kind"], f"{CANDIDATE.splitlines()[finding['line'] - 1]} | {finding['text']}")
    return found


def test_four_regressions_in_one_commit_are_each_found_at_their_line(gate, tmp_path):
    result, launches = gate(CANDIDATE)
    found = lines_by_kind(result["findings"])
    assert (result["pairs"], launches, result["profile"]) == (1, 6, None)
    assert "jnp.sort" in found["operation"] and "a new sort" in found["operation"], found
    assert "time.sleep" in found["host"] and "`augment`" in found["host"], found
    assert "every 3rd step, as `batch` changes from f32[256,96]" in found["recompile"], found
    assert "jax.jit" in found["donation"] and "`params` is no longer donated" in found["donation"], found
    assert result["explanation"]["explained"] > 0.3
    assert "params = jnp.sort(params)" in (tmp_path / "run/report.html").read_text()
    assert "sort" in str(paceline_json("profile", tmp_path / "run")[1]["findings"])
    for file in (tmp_path / "run").rglob("*.*"):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert b"not-for-any-report" not in content, file


def test_without_a_further_launch_the_programs_alone_explain(gate):
    result, launches = gate(CANDIDATE, "gate.profile=false", "gate.steps=12")
    assert launches == 4 and {"operation", "donation"} <= lines_by_kind(result["findings"]).keys(), result
    assert result["explanation"]["explained"] is None


def test_a_launch_that_fails_to_explain_leaves_the_verdict(gate):
    fails = "import threading\nassert threading.active_count() == 1\n"
    result, _ = gate(fails + CANDIDATE, "gate.steps=12")
    assert result["cause"] in ("slowdown", "stalls") and "a new sort" in str(result["findings"])
    assert any(note.startswith("A launch that was to explain the result failed") for note in result["notes"])


def test_an_interruption_while_explaining_leaves_the_verdict(tmp_path, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("paceline.experiments.leased.workload.add_findings", interrupted)
    workload = {"command": [sys.executable, "-S", str(ROOT / "tests/gate/program.py")]}
    spec = {"workload": workload, "candidate": {"env": {"SECONDS_PER_STEP": 5}}, "gate": {"launch_noise": "0.2%"}}
    with pytest.raises(KeyboardInterrupt):
        paceline.gate(spec, out=tmp_path / "run")
    assert paceline_json("report", tmp_path / "run")[1]["verdict"] == "regression"
    assert "Regression" in (tmp_path / "run/summary.md").read_text()
