"""`bisect` and `tune` of a command, a function or a suite, with no spec."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import libraries as parts
import pytest
from support import ROOT
from typer.testing import CliRunner

from paceline import InputError
from paceline.cli import app
from paceline.search.changes import apply_changes, changes_between
from paceline.spec.stack import Stack

# The stand-in only claims its steps' times, so it is not watched, and its arms' refs make the folders private.
GATE = "--set", "gate.launch_noise=0.2%", "--set", "gate.tolerance=20%"
TRAIN = *GATE, "--set", "workload.hook=false", "--", "python", "train.py"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in a project's folder, and give its exit code and JSON."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "page")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")

    def invoke(command, *args):
        done = CliRunner().invoke(app, [command, "--json", *map(str, args)], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout)

    return invoke


def git(*args):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    return subprocess.check_output(["git", *identity, *args], text=True).strip()


def commit(seconds, message):
    Path("model.py").write_text(f"import os\nSECONDS = os.environ['SECONDS_PER_STEP'] = '{seconds}'\n")
    Path("README").write_text(message)
    git("add", "."), git("commit", "-qm", message)
    return git("rev-parse", "HEAD")


@pytest.fixture
def commits(cli):
    """A branch that left main at its first commit, and got slower at its third."""
    git("init", "-q", "-b", "main")
    Path("train.py").write_text("import model\n" + (ROOT / "tests/gate/program.py").read_text())
    first = commit(1, "Start")
    commit(1, "Move on")
    git("switch", "-qc", "work", first)
    return [first, commit(1, "Document"), commit(3, "Add layers"), commit(3, "Document more")]


def test_against_searches_from_where_the_branch_began_to_the_working_tree(cli, commits):
    assert cli("bisect", "--against", "main", "--dry-run", *TRAIN)[1]["points"] == commits
    Path("model.py").write_text("")
    assert cli("bisect", "--against", "main", "--dry-run", *TRAIN)[1]["points"] == [*commits, "the working tree"]
    other = cli("bisect", "--against", "main", "--dry-run", "--set", "candidate.env.A=1", *TRAIN)[1]
    assert other["points"] == ["baseline", "candidate"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--against", "HEAD"], "has no change that HEAD lacks"),
        (["--against", "mian"], "Did you mean 'main'"),
        (["--commits", "mian..HEAD"], "Did you mean 'main'"),
        (["--commits", "HEAD~2..HEAD", "--build", "make"], "Build in the command"),
        (["--against", "main", "--over", "env.A=1,2"], "--set candidate.ref=main"),
    ],
)
def test_a_range_that_cannot_be_searched_is_refused(cli, commits, arguments, words):
    with pytest.raises(InputError, match=words):
        cli("bisect", *arguments, "--", "python", "train.py")


def test_a_ref_a_command_and_kept_packages_are_changes_too():
    good, bad = Stack(ref="main", command=("python", "old.py")), Stack(keep_packages=True, command=("python", "a b.py"))
    changes = changes_between(good, bad)
    assert list(map(str, changes)) == ["keep_packages=true", "the working tree", "command: python 'a b.py'"]
    assert apply_changes(good, changes) == bad


def test_a_suite_is_not_tuned(cli):
    with pytest.raises(InputError, match="no speed to tune"):
        cli("tune", "--", "pytest", "tests")


@pytest.mark.full
def test_a_commit_is_found_after_an_interruption_and_the_project_is_untouched(cli, commits, tmp_path):
    before, search = parts.contents(Path()), tmp_path / "search"
    code, found = cli("bisect", "--against", "main", "--out", search, *TRAIN)
    assert (code, found["last_good"], found["first_bad"], found["skipped"]) == (0, *commits[1:3], []), found
    assert found["notes"][0].endswith(" Add layers") and parts.contents(Path()) == before
    state = json.loads((search / "bisect.json").read_text())
    (search / "bisect.json").write_text(json.dumps(state | {"attempts": state["attempts"][:-1], "result": None}))
    git("branch", "-f", "main", "work")
    assert cli("bisect", "--resume", search)[1]["first_bad"] == commits[2]
    assert len(list(search.glob("runs/*"))) == len(found["attempts"]) + 1


@pytest.mark.full
def test_a_test_runs_in_each_commits_own_copy_and_not_the_arms_command(cli, commits):
    Path("model.py").write_text("SECONDS = 'edited'")
    test = "touch written; ! grep -q edited model.py"
    own = "--set", "baseline.command=/bin/false", "--set", "candidate.command=/bin/false"
    code, found = cli("bisect", "--against", "main", "--test", test, *own, "--", "python", "train.py")
    assert (code, found["last_good"], found["first_bad"]) == (0, commits[-1], "the working tree"), found
    assert "not committed" in found["notes"][0] and not Path("written").exists()


@pytest.mark.full
def test_two_arms_are_reduced_to_their_ref(cli, commits):
    code, found = cli("bisect", "--against", "main", "--set", "candidate.env.IDLE=1", *TRAIN)
    assert (code, found["culprits"]) == (0, ["the working tree"]) and "--commits main..HEAD" in found["notes"][0]


@pytest.mark.full
def test_the_commit_that_breaks_a_suite_is_found(cli, commits):
    git("reset", "-q", "--hard", commits[0])
    Path("test_model.py").write_text("import model\ndef test_speed():\n    assert model.SECONDS == '1'\n")
    line = [commit(1, "Test"), commit(1, "Document"), commit(3, "Add layers")]
    code, found = cli("bisect", "--commits", f"{line[0]}..HEAD", "--", "pytest", "-q", "test_model.py")
    assert (code, found["first_bad"], found["attempts"][0]["cause"]) == (0, line[2], "tests"), found


@pytest.mark.full
def test_a_librarys_commits_leave_the_program_its_own_modules(cli, commits, tmp_path, monkeypatch):
    library = Path.cwd()
    (program := tmp_path / "program").mkdir()
    monkeypatch.chdir(program)
    shutil.copy(ROOT / "tests/gate/program.py", "loop.py")
    Path("train.py").write_text("import model, loop")
    arguments = "--repo", library, "--commits", "HEAD~2..HEAD", "--test", "python train.py | grep -q 'seconds: 1.0'"
    code, found = cli("bisect", *arguments, "--", "python", "train.py")
    assert (code, found["first_bad"]) == (0, commits[2]), found


@pytest.mark.full
def test_a_program_without_steps_is_tuned_by_its_wall_time(cli):
    Path("nap.py").write_text("import os, time\ntime.sleep(float(os.environ.get('NAP', 2.5)))")
    code, found = cli("tune", "--over", "env.NAP=0.1", "--set", "gate.tolerance=20%", "--", "python", "-S", "nap.py")
    assert (code, found["outcome"], found["settings"]) == (0, "gain", {"env.NAP": "0.1"}), found
    assert found["ratio"] > 1.5 and "NAP" in Path(found["profile"]).read_text()
