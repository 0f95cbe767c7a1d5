"""Programs that print nothing, in every style, under the real hook."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import SHARED, needs_shared, paceline

from paceline.store.folder import RunFolder

pytestmark = pytest.mark.full
# In an environment of its own, which is quicker to make than a copy of this one.
OLDEST_JAX = "baseline={packages: [jax==0.4.31, absl-py], tuning: none}"


@pytest.mark.parametrize(
    ("style", "function", "stack"),
    [
        ("plain", "train_step", None),
        ("jitted_each_time", "train_step", None),
        ("ahead_of_time", "train_step", None),
        ("partitioned", "train_step", None),
        ("mapped", "train_step", None),
        ("scanned", "train_steps", None),
        ("accumulated", "loss_of", None),
        ("linen", "fit", None),
        ("flax_nnx", "fit", None),
        ("equinox", "fit", None),
        ("ahead_of_time", "train_step", OLDEST_JAX),
        ("partitioned", "train_step", OLDEST_JAX),
        ("mapped", "train_step", OLDEST_JAX),
    ],
)
def test_the_step_and_its_loss_are_found(launch, style, function, stack):
    result = launch(f"STEPS=60 python styles.py {style}", *filter(None, [stack]), kind="run")
    assert (result.ok, result.step_function) == (True, function), result.reasons
    assert 0 < result.last_loss < result.first_loss
    assert result.step_seconds > 0.004


def test_watching_changes_no_result(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("RESULT", str(tmp_path / "weights"))
    monkeypatch.setenv("STEPS", "60")
    subprocess.run([sys.executable, "styles.py", "plain"], check=True)
    result = launch("python styles.py plain")
    assert (result.verdict, result.took_turns, result.step_function) == ("pass", True, "train_step")
    weights = (tmp_path / "weights").read_text().splitlines()
    assert (len(weights), len(set(weights))) == (1 + 2 + 2 * result.pairs, 1)
    assert {cost.name for cost in result.costs} == {"startup", "compile", "recompiles", "memory", "host_memory"}


@pytest.mark.parametrize("stack", [(), (OLDEST_JAX,)])
def test_a_watched_function_stands_for_the_real_one(launch, project, stack):
    shutil.copy(Path(__file__).with_name("transparency.py"), project)
    result = launch("STEPS=50 python transparency.py", "workload.step_function=scale", *stack, kind="run")
    assert result.ok, result.reasons
    # Four calls come before the loop, and the last one ends no lap.
    assert 51 <= RunFolder(result.run).load().launches[-1].steps[-1].step <= 53


def test_a_loop_before_the_training_is_not_taken_for_it(launch):
    assert launch("python styles.py after_preparing", "gate.steps=20", kind="run").step_function == "train_step"


def test_processes_take_turns_together_and_the_slowest_counts(launch):
    command = ["sh", "-c", 'SLOW=$(test "$RANK" = 1 && echo $DELAY || echo 0) exec python styles.py distributed']
    settings = "cluster.processes=2", "gate.steps=30", "baseline.env.DELAY=0", "candidate.env.DELAY=0.1"
    result = launch(command, *settings)
    assert (result.verdict, result.took_turns) == ("regression", True), result.reasons


def test_processes_that_the_command_starts_are_all_timed(launch):
    command = ["sh", "-c", "python styles.py plain & SLOW=$DELAY python styles.py plain; wait"]
    result = launch(command, "baseline.env.DELAY=0", "candidate.env.DELAY=0.04")
    assert (result.verdict, result.took_turns) == ("regression", False), result.reasons


def test_profile_traces_the_calls(project):
    done = paceline("profile", "--json", "--steps", "3", "--", "STEPS=40", "python", "styles.py", "plain")
    assert done.returncode == 0, done.stderr
    assert 0.004 < json.loads(done.stdout)["step_seconds"] < 1


@needs_shared
def test_a_public_regression_is_caught_with_one_line(launch):
    command = ["python", str(SHARED / "data/regressions.py"), "small_loop"]
    result = launch(command, OLDEST_JAX, "candidate.packages=[jax==0.4.33]", "gate.budget=1m")
    assert (result.verdict, result.cause, result.step_function) == ("regression", "slowdown", "run")
    assert result.ratio < 0.2
