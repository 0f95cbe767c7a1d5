"""What release 0.1.0 stored keeps opening whole, and stays of use."""

import json
import re
from pathlib import Path

import pytest

from paceline import GateResult
from paceline.records.history import Entry
from paceline.records.search import Bisection, TuneResult
from paceline.store.folder import RunFolder

REGRESSIONS = {
    "slowdown": "Regression: the candidate is 20.0% slower",
    "stalls": "Regression: the candidate stalls",
    "diverging-loss": "Regression: the candidate's loss diverges",
    "nan": "Regression: the candidate's answer is wrong",
    "crash": "Regression: the candidate crashes",
    "hang": "Regression: the candidate hangs",
    "suite": "Regression: 1 regression, 1 pass",
}
# Pages elsewhere link to them.
BADGES = ["alone-python-1-x-cpu-db8812.svg", "toy-python-1-x-cpu-d4f075.svg"]
# Steps 12 to 23 of project/train.yaml, which the release trained without a break.
LOSSES = [2.6197, 2.3414, 2.4272, 2.2715, 2.1145, 2.1110, 2.0014, 2.0084, 1.9468, 1.9569, 1.9947, 1.8204]


def read(file):
    return json.loads(Path(file).read_text())


def without_additions(now, then):
    """Drops the keys that were added since, at any depth."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


def starts(stored):
    """The SECONDS_PER_STEP of each launch that this test has made."""
    file = stored / "project/starts"
    return file.read_text().split() if file.exists() else []


@pytest.mark.parametrize(("kind", "headline"), REGRESSIONS.items(), ids=REGRESSIONS)
def test_a_regression_of_each_kind_is_reported_with_every_key_unchanged(stored, command, kind, headline):
    then = read(f"results/{kind}/result.json")
    code, now = command("report", f"results/{kind}")
    assert (code, now["verdict"], now["headline"]) == (0, "regression", headline)
    assert without_additions(now, then) == then
    assert all(Path(result["report"]).is_file() for result in now.get("results", [now]))


@pytest.mark.parametrize(
    ("kind", "causes"),
    [
        *((kind, {kind}) for kind in ("slowdown", "stalls", "crash", "hang")),
        ("diverging-loss", {"loss"}),
        ("nan", {"loss"}),
        ("suite", {"slowdown", None}),
    ],
)
def test_the_cause_of_a_regression_that_was_stored_without_one_is_derived(stored, kind, causes):
    result = RunFolder(stored / "results" / kind).result()
    assert {each.cause for each in getattr(result, "results", [result])} == causes


def test_stalls_that_were_found_before_there_was_an_interval_are_no_slowdown():
    old = {"verdict": "regression", "headline": "Regression: the candidate measures the same so far", "ratio": 1.0}
    assert GateResult.model_validate(old).cause == "stalls"


def test_manifests_and_launches_open_whole(stored):
    folders = [file.parent for file in stored.rglob("run.json")]
    assert len(folders) == 12
    for folder in folders:
        run = RunFolder(folder).load()
        files = [folder / "run.json", *sorted(folder.glob("launches/*/launch.json"))]
        for file, record in zip(files, (run.manifest, *run.launches), strict=True):
            assert without_additions(record.model_dump(mode="json"), read(file)) == read(file)


@pytest.mark.parametrize(
    ("pattern", "record", "count"),
    [("history/entries/*.json", Entry, 9), ("*/bisect.json", Bisection, 2), ("tune/tune.json", TuneResult, 1)],
)
def test_entries_and_searches_open_whole(stored, pattern, record, count):
    files = [read(file) for file in stored.glob(pattern)]
    assert len(files) == count
    assert [without_additions(record.model_validate(each).model_dump(mode="json"), each) for each in files] == files


def test_a_history_is_listed_and_its_step_is_found_and_published(stored, command):
    rows = command("history")[1]
    assert [row["verdict"] for row in rows] == ["pass"] * 4 + ["regression"] * 4 + ["ok"]
    [trend] = command("history", "trends", "--workload", "toy")[1]
    [change] = trend["changes"]
    assert (trend["runs"], trend["basis"], change["kind"], change["entry"]) == (8, "ratio", "step", rows[4]["id"])
    assert change["ratio"] == pytest.approx(1 / 1.1, abs=0.002)
    assert change["changed"] == ["env SECONDS_PER_STEP: 1.002 -> 1.1"]
    index = Path(command("history", "site", "site")[1]["site"]).read_text()
    assert "toy" in index and "alone" in index
    assert any("1.002 -&gt; 1.1" in page.read_text() for page in stored.glob("site/series/*.html"))
    assert sorted(badge.name for badge in stored.glob("site/badges/*")) == BADGES


@pytest.mark.full
def test_a_new_gate_joins_the_stored_series(stored, command):
    old = next(entry for entry in map(read, stored.glob("history/entries/*")) if entry["workload"] == "toy")
    assert command("gate", "project/spec.yaml", "--set", "gate.max_pairs=1")[0] == 0
    rows = command("history")[1]
    [new] = (entry for entry in map(read, stored.glob("history/entries/*")) if "paceline-runs" in entry["run"])
    assert len(rows) == 10
    assert [new[key] for key in ("workload", "stack", "unit", "work")] == [
        old[key] for key in ("workload", "stack", "unit", "work")
    ]


def test_a_bundle_is_replayed_without_its_project_or_its_python(stored, command):
    (stored / "project/train.py").unlink()
    code, result = command("replay", "bundle.zip", "--out", "replayed")
    assert (code, result["workload"], result["ratio"]) == (1, "toy", pytest.approx(0.8))
    assert result["headline"] == "Regression: the candidate is 20% slower (19 to 20%) at 99% confidence"


def test_a_finished_bisection_gives_its_answer_and_launches_nothing(stored, command):
    then = read("bisect-finished/bisect.json")["result"]
    code, now = command("bisect", "--resume", "bisect-finished")
    assert (code, now["first_bad"], starts(stored)) == (0, "1.2", [])
    assert without_additions(now, then) == then


def test_an_interrupted_bisection_goes_on_without_repeating_a_comparison(stored, command):
    then = read("bisect-interrupted/bisect.json")["attempts"]
    assert [attempt["candidate"] for attempt in then] == ["1.21", "1.002"]
    code, found = command("bisect", "--resume", "bisect-interrupted")
    assert (code, found["last_good"], found["first_bad"]) == (0, "1.003", "1.2")
    assert found["culprits"] == ["env.SECONDS_PER_STEP=1.2"]
    assert without_additions(found["attempts"][:2], then) == then
    assert starts(stored) == ["1", "1.003", "1", "1.2", "1.003", "1.2"]
    assert Path(found["attempts"][2]["run"]).name == "004"


def test_the_profile_that_tune_wrote_gives_its_gain_in_a_gate(stored, command):
    tuned = read("tune/tune.json")
    code, result = command("gate", "project/spec.yaml", "--set", f"candidate.tuning={tuned['profile']}")
    assert (code, result["ratio"], starts(stored)) == (0, pytest.approx(tuned["ratio"]), ["1", "0.5"])


def test_an_interrupted_gate_is_finished_with_its_whole_pair(stored, command):
    before = {file: file.read_bytes() for file in stored.glob("gate-interrupted/launches/*/*")}
    assert command("status", "gate-interrupted")[1]["state"] == "interrupted"
    code, result = command("gate", "--resume", "gate-interrupted")
    assert (code, result["measures"][0]["pair_ratios"]) == (1, pytest.approx([0.8] * 3))
    assert any("Resumed with 1 pair from node" in note for note in result["notes"])
    assert starts(stored) == ["1.25", "1", "1", "1.25"]
    assert before == {file: file.read_bytes() for file in before}


@pytest.mark.full
def test_training_goes_on_from_a_checkpoint_to_the_losses_of_the_release(stored, command):
    code, result = command("train", "project/train.yaml", "--set", f"checkpoint={stored / 'checkpoint'}")
    assert code == 0, result
    [log] = Path(result["run"]).glob("launches/*/*.log")
    steps = re.findall(r"completed step: (\d+),.* loss: ([\d.]+)", log.read_text())
    assert {int(step): float(loss) for step, loss in steps} == pytest.approx(dict(enumerate(LOSSES, 12)), abs=2e-3)
