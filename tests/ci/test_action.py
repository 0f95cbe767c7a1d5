"""The composite action's scripts, run as GitHub's runner runs them, and the example workflows."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
SCRIPTS = [step for step in ACTION["runs"]["steps"] if "run" in step]
WORKFLOWS = [ROOT / f"examples/workflows/{name}.yml" for name in ("nightly", "weekly", "pull-request")]


def run_action(folder, **inputs):
    """Each step's exit code, and the outputs."""
    values = (
        {name: given.get("default") for name, given in ACTION["inputs"].items()} | {"python": sys.executable} | inputs
    )
    files = {"GITHUB_OUTPUT": str(folder / "outputs"), "GITHUB_STEP_SUMMARY": str(folder / "summary")}
    codes, outputs = {}, {}
    for step in SCRIPTS:
        if "if" not in step and any(codes.values()):
            break
        known = {"inputs": values, "steps": outputs}
        env = {name: known[text.split(".")[0][4:]][text[:-3].split(".")[-1]] for name, text in step["env"].items()}
        env |= files | {"GITHUB_RUN_ID": "1", "GITHUB_RUN_ATTEMPT": "1"}
        if step["name"] != "Free the nodes":
            argv = ["bash", "-eo", "pipefail", "-c", step["run"]]
            codes[step["name"]] = subprocess.run(argv, cwd=folder, env=os.environ | env).returncode
        outputs = dict(line.split("=", 1) for line in (folder / "outputs").read_text().splitlines())
    return codes, outputs


def test_no_expression_is_pasted_into_a_script_and_the_schedules_never_meet():
    assert not any("${{" in step["run"] for step in SCRIPTS)
    nightly, weekly = (yaml.safe_load(path.read_text()) for path in WORKFLOWS[:2])
    assert [each[True]["schedule"][0]["cron"].split()[4] for each in (nightly, weekly)] == ["1-6", "0"]
    assert nightly["concurrency"] == weekly["concurrency"] and not nightly["concurrency"]["cancel-in-progress"]


def test_no_action_needs_node_20():
    first_on_node_24 = {"actions/checkout": 5, "actions/upload-artifact": 6}
    used = re.findall(r"uses: (\S+)@v(\d+)", "".join(path.read_text() for path in (ROOT / "action.yml", *WORKFLOWS)))
    assert len(used) == 7 and all(int(version) >= first_on_node_24[action] for action, version in used)


@pytest.mark.full
def test_inputs_stay_data_and_a_regression_is_published_and_bundled(spec_for, project):
    (project / "spec.json").write_text(json.dumps(spec_for()))
    changes = "candidate.env.SECONDS_PER_STEP=2\n\ncandidate.env.X=450 ; touch PWNED $(touch PWNED)"
    codes, outputs = run_action(project, spec="spec.json", set=changes)
    assert (codes["Run the gate"], outputs["verdict"], float(outputs["ratio"])) == (1, "regression", pytest.approx(0.5))
    assert Path(outputs["run"], "bundle.zip").is_file() and not list(project.rglob("PWNED"))
    assert re.search("Regression", (project / "summary").read_text())
    assert list(run_action(project, spec="spec.json", set="gate.budget=6h")[0].values()) == [0, 2]


def test_the_pull_request_workflow_runs_no_fork_and_holds_no_credentials():
    workflow = yaml.safe_load(WORKFLOWS[2].read_text())
    assert workflow[True] == "pull_request" and workflow["permissions"] == {"contents": "read"}
    assert "secrets" not in str(workflow)
    for job in workflow["jobs"].values():
        assert job["if"] == "github.event.pull_request.head.repo.full_name == github.repository"
        checkouts = [step for step in job["steps"] if step.get("uses", "").startswith("actions/checkout")]
        assert [step["with"]["persist-credentials"] for step in checkouts] == [False, False]
        assert job["steps"][-1]["with"].keys() <= ACTION["inputs"].keys()
        assert not any("${{" in step.get("run", "") for step in job["steps"])


def git(folder, *words):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    return subprocess.check_output(["git", "-C", folder, *identity, *words], text=True).strip()


@pytest.fixture
def checkout(tmp_path):
    """A shallow clone of a branch whose steps take twice as long as main's, as actions/checkout leaves it."""
    (origin := tmp_path / "origin").mkdir()
    git(origin, "init", "-q", "-b", "main")
    program = (ROOT / "tests/gate/program.py").read_text().replace("parse_args()", "parse_known_args()[0]")
    for seconds in (1, 2):
        (origin / "my train.py").write_text(f"import os\nos.environ['SECONDS_PER_STEP'] = '{seconds}'\n{program}")
        git(origin, "add", "."), git(origin, "commit", "-qm", str(seconds))
        if seconds == 1:
            git(origin, "tag", "v1"), git(origin, "switch", "-qc", "slow")
    git(tmp_path, "clone", "-q", "--depth=1", "--no-tags", origin.as_uri(), "checkout")
    return tmp_path / "checkout"


@pytest.mark.full
def test_a_command_is_gated_against_a_branch_that_a_shallow_checkout_lacks(checkout):
    command = "python -u \\\n  'my train.py' '$(touch PWNED)' \"; touch PWNED\"\n"
    changes = "gate.launch_noise=0.2%\ngate.tolerance=20%\nworkload.hook=false"
    codes, outputs = run_action(checkout, command=command, against="main", set=changes)
    assert (codes["Run the gate"], outputs["verdict"], outputs["against"]) == (1, "regression", "origin/main")
    stored = json.loads(Path(outputs["run"], "run.json").read_text())["spec"]["workload"]["command"]
    assert stored == ["python", "-u", "my train.py", "$(touch PWNED)", "; touch PWNED"]
    assert "Regression" in (checkout / "summary").read_text() and not list(checkout.rglob("PWNED"))


@pytest.mark.full
def test_a_tag_is_fetched_and_a_function_reaches_the_gate(checkout, capfd):
    codes, outputs = run_action(checkout, function="missing.py:step", against="v1")
    assert codes["Run the gate"] in (2, 3) and outputs["against"] == git(checkout.parent / "origin", "rev-parse", "v1")
    assert "missing.py" in capfd.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "Give the action a spec, a command or a function"),
        ({"command": "python 'train.py"}, "cannot be split into words"),
        ({"command": "make && python train.py"}, "No shell runs the command"),
        ({"command": "python train.py", "against": "main\nverdict=pass"}, "takes one line"),
        ({"command": "python train.py", "against": "main:slow"}, "fetch-depth: 0"),
        ({"command": "python train.py", "against": "--upload-pack=touch PWNED"}, "fetch-depth: 0"),
    ],
)
def test_bad_inputs_end_the_job_before_the_gate(checkout, capfd, inputs, words):
    codes, outputs = run_action(checkout, **inputs)
    assert list(codes.values())[-1] == 2 and "Run the gate" not in codes and "verdict" not in outputs
    assert words in capfd.readouterr().out and not list(checkout.rglob("PWNED"))


@pytest.mark.full
def test_the_workflows_and_scripts_are_clean(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for folder, files in ((".paceline", [ROOT / "action.yml"]), (".github/workflows", WORKFLOWS)):
        (tmp_path / folder).mkdir(parents=True)
        for file in files:
            shutil.copy(file, tmp_path / folder)
    assert subprocess.run(["actionlint"], cwd=tmp_path).returncode == 0
    for step in SCRIPTS:
        assert subprocess.run(["shellcheck", "--shell=bash", "-"], input=step["run"], text=True).returncode == 0
