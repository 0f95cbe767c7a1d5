"""What a command line without a spec stands for."""

import json

import pytest
from support import paceline

from paceline.records.errors import InputError
from paceline.spec.load import load_spec
from paceline.spec.one_line import OneLine


def spec_of(command="", *assignments, source=None, **given):
    return load_spec(source, assignments, OneLine(command.split(), **given)).spec


@pytest.mark.parametrize(
    ("command", "framework", "name"),
    [
        ("python -u -X dev src/train.py --lr 3", "command", "train"),
        ("python -m my.trainer a.py", "command", "my.trainer"),
        ("bash scripts/go.sh", "command", "go"),
        ("pytest -k x", "pytest", "pytest"),
        ("python -W error -m pytest", "pytest", "pytest"),
        ("python train.py -m pytest", "command", "train"),
    ],
)
def test_a_command_gives_the_framework_and_the_name(command, framework, name):
    workload = spec_of(command).workload
    assert (workload.framework, workload.name, workload.command) == (framework, name, tuple(command.split()))


def test_both_arms_start_alike_and_only_the_baseline_has_the_ref():
    spec = spec_of("A=1 .venv/bin/python train.py", "baseline.command=python old.py", against="1.10")
    assert (spec.baseline.ref, spec.candidate.ref) == ("1.10", None)
    assert [spec.workload_of(arm).command[1] for arm in ("baseline", "candidate")] == ["old.py", "train.py"]
    assert spec.baseline.python == spec.candidate.python == str(spec.folder / ".venv/bin/python")
    assert (spec.workload.env, spec.candidate.tuning, spec.candidate.keep_packages) == ({"A": "1"}, "none", True)


def test_a_spec_gives_the_rest():
    spec = spec_of("python a.py", source={"workload": "llama-tiny", "cluster": {"processes": 2}})
    assert (spec.workload.framework, spec.workload.options, spec.cluster.processes) == ("command", {}, 2)


def test_a_spec_is_watched_only_if_it_opts_in():
    workload = {"command": "python a.py"}
    assert not load_spec({"workload": workload | {"hook": True}}).spec.private_folders
    assert load_spec({"workload": workload | {"hook": "auto"}}).spec.private_folders
    with pytest.raises(InputError, match="true, false or auto"):
        load_spec({"workload": workload | {"hook": "always"}})


@pytest.mark.full
def test_options_after_the_dashes_are_the_programs_and_a_spec_there_is_still_a_spec(project):
    done = paceline("gate", "--dry-run", "--", "python", "styles.py", "--json", "--", "-h")
    assert "styles.py --json -- -h" in done.stdout
    (project / "spec.yaml").write_text("workload: {command: python a.py, name: mine}")
    assert "mine (command)" in paceline("gate", "--dry-run", "--", "spec.yaml").stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--against main", "needs a program to run"),
        ("-- --json python a.py", "options go before --"),
        ("-- styles.py", "-- python styles.py"),
        ("--function styles.py:plane", "Did you mean 'plain'"),
        ("--function gone.py:f", "there is no file"),
        ("--function styles.py", "Write FILE:NAME"),
        ("--function styles.py:plain -- python a.py", "Give one of them"),
    ],
)
@pytest.mark.full
def test_bad_input_gets_its_cause_and_remedy(project, words, said):
    done = paceline("gate", *words.split())
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


@pytest.mark.full
def test_a_script_that_fails_in_both_arms_is_shown_its_own_error(project):
    (project / "train.py").write_text("open('weights.npz')")
    done = paceline("gate", "--json", "--", "python", "train.py")
    result = json.loads(done.stdout)
    assert (done.returncode, result["headline"]) == (3, "Invalid: the program fails in both arms")
    assert "FileNotFoundError: [Errno 2] No such file or directory: 'weights.npz'" in result["reasons"][0]
