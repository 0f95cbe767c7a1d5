"""How bisect and tune read a gate's result. The gates are made up from each stack's variables, and launch nothing."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from paceline.cli import app
from paceline.records.costs import UNITS, CostChange
from paceline.records.errors import PacelineError
from paceline.records.profile import Explanation, Finding, ProgramDifference
from paceline.records.result import GateResult
from paceline.records.search import Attempt
from paceline.search.goals import goal_between
from paceline.spec.model import Gate


def made_up_gate(baseline, candidate, gate):
    """A gate that, like a real one, leaves its limits undecided if something else is a regression first."""
    before, after = ({"STEP": "1", "PAUSE": "0"} | stack.env for stack in (baseline, candidate))
    ratio = (float(before["STEP"]) + float(before["PAUSE"])) / (float(after["STEP"]) + float(after["PAUSE"]))
    cause = None
    if ratio < 1 - gate.tolerance:
        cause = "stalls" if after["STEP"] == before["STEP"] else "slowdown"
    costs = []
    for name in (name for name in UNITS if name in before):
        old, new, limit = float(before[name]), float(after[name]), gate.max_growth.get(name)
        undecided = cause or limit is None or (gate.max_pairs == 1 and "NOISY" in before)
        over = None if undecided else new > old * (1 + limit)
        costs.append(
            CostChange(name=name, unit="", baseline=old, candidate=new, grew=new > old, limit=limit, over_limit=over)
        )
    cause = cause or next((cost.name for cost in costs if cost.over_limit), None)
    verdict, headline = ("regression", "Regression") if cause else ("pass", "Pass")
    if "DOUBT" in after and gate.max_pairs >= int(after["DOUBT"]):
        verdict, headline = "inconclusive", "Inconclusive: the candidate's loss may diverge"
    interval = (0.99 * ratio, 1.01 * ratio)
    return GateResult(
        verdict=verdict, cause=cause, headline=headline, ratio=ratio, interval=interval, costs=costs
    ).model_copy(update={"tolerance": gate.tolerance})


@pytest.fixture(autouse=True)
def gates(monkeypatch):
    """The `gate` section of each gate that was run."""
    seen = []

    def run_spec(loaded, kind, *, out, **_):
        spec, candidate = loaded.spec, loaded.spec.candidate
        # As a run folder does.
        seen.append(Gate.model_validate(spec.gate.model_dump(mode="json")))
        if str(candidate.tuning).endswith(".yaml"):
            candidate = candidate.model_copy(update={"env": candidate.env | tuned})
        return made_up_gate(spec.baseline, candidate, spec.gate).model_copy(update={"run": out})

    def profile(winner, workload):
        tuned.update({key.removeprefix("env."): value for key, value in winner.settings.items()})
        return {}

    tuned = {}
    stored = SimpleNamespace(launches=[SimpleNamespace(arm="baseline", failure=None)])
    monkeypatch.setattr("paceline.search.trials.run_spec", run_spec)
    monkeypatch.setattr("paceline.search.oracle.prepare_arms", lambda *_: None)
    monkeypatch.setattr("paceline.search.tune.RunFolder", lambda _: SimpleNamespace(load=lambda: stored))
    monkeypatch.setattr("paceline.search.tune._profile", profile)
    return seen


@pytest.fixture
def bisect(run, spec, tmp_path):
    """Bisects the points p0, p1 and so on, given each variable's value at each of them."""

    def search(*arguments, gate=None, **values):
        rows = zip(*values.values(), strict=True)
        stacks = {f"p{at}": {"env": dict(zip(values, row, strict=True))} for at, row in enumerate(rows)}
        (tmp_path / "stacks.yaml").write_text(json.dumps(stacks))
        return run("bisect", spec(gate=gate or {}), "--stacks", "stacks.yaml", "--out", "search", *arguments)

    return search


def test_a_cost_is_searched_past_a_slowdown_and_the_search_can_be_resumed(bisect, run, gates, tmp_path):
    code, found = bisect("--cost", "compile", STEP=[1, 5, 5, 6, 6], compile=[10, 10, 11, 31, 31])
    assert (code, found["culprits"]) == (0, ["env.compile=31"])
    assert found["notes"] == ["The bad end also measured 6 times slower. To search for that, leave out --cost."]
    assert found["headline"] == "The first bad one is p3, after p2: compile time went from 11 s to 31 s"
    assert [found["cost"][key] for key in ("name", "baseline", "candidate")] == ["compile", 11, 31]
    assert [each.max_growth["compile"] for each in gates[:2]] == pytest.approx([0.1, 0.761])
    state, before = json.loads((file := tmp_path / "search/bisect.json").read_text()), len(gates)
    file.write_text(json.dumps(state | {"attempts": state["attempts"][:-1], "result": None}))
    assert run("bisect", "--resume", "search")[1] == found and len(gates) == before + 1
    assert "from 10 s to 31 s" in CliRunner().invoke(app, ["bisect", "--resume", "search"]).stdout


def test_ends_that_fail_only_by_a_limit_are_searched_by_that_cost(bisect):
    limits = {"max_growth": {"recompiles": "0%", "memory": "5%"}}
    found = bisect(gate=limits, recompiles=[0, 0, 0, 3], memory=[1e9, 2e9, 2e9, 2e9])[1]
    assert (found["first_bad"], found["cost"]["name"]) == ("p3", "recompiles")
    assert found["notes"] == [
        "Between the ends, device memory went from 1 GB to 2 GB. Search for that with --cost memory."
    ]


def test_ends_that_stop_at_a_limit_and_may_be_slower_too_say_so(bisect, monkeypatch):
    whole = made_up_gate
    monkeypatch.setitem(globals(), "made_up_gate", lambda *given: whole(*given).model_copy(update={"ratio": 0.9}))
    found = bisect(gate={"max_growth": {"compile": "25%"}}, compile=[1, 1, 3])[1]
    assert found["cost"]["name"] == "compile" and "also measured 10% slower" in found["notes"][0]


def test_a_cost_that_explains_half_says_so(bisect):
    found = bisect("--cost", "startup", startup=[10, 14, 25])[1]
    assert "only a part (from 14 s to 25 s; in all, from 10 s to 25 s)" in found["notes"][0]


@pytest.mark.parametrize(
    ("values", "code", "words"),
    [
        ({"compile": [9, 3]}, 4, "reversed: p1 is better, as compile time went from 9 s to 3 s"),
        ({"compile": [9, 9.1]}, 4, "lower gate.max_growth.compile"),
        ({"memory": [1, 2]}, 3, "Compile time could not be measured"),
    ],
)
def test_ends_whose_cost_did_not_grow_are_explained(bisect, values, code, words):
    exit_code, found = bisect("--cost", "compile", **values)
    assert exit_code == code and words in " ".join([found["headline"], *found["notes"]])


def test_pauses_are_a_slowdown_of_a_size_and_a_limit_does_not_end_its_gates(bisect):
    found = bisect(gate={"max_growth": {"compile": "25%"}}, PAUSE=[0, 0.05, 209, 209], compile=[1, 9, 9, 9])[1]
    assert (found["attempts"][0]["cause"], found["skipped"], found["cost"]) == ("stalls", [], None)
    assert found["headline"] == "The first bad one is p2, which is 200 times slower than p1"


def test_a_slowdown_that_ends_in_smaller_pauses_is_found(bisect):
    assert bisect(STEP=[1, 1.3, 1.3, 1.3], PAUSE=[0, 0, 0, 0.2])[1]["first_bad"] == "p1"


def test_a_stored_search_for_stalls_without_a_size_goes_on_finding_them():
    ends = Attempt(baseline="a", candidate="z", answer="bad", ratio=1, detail="Regression: the candidate stalls.")
    goal = goal_between(ends, None, Gate())
    results = (GateResult(verdict="regression", cause=cause, ratio=0.7) for cause in ("stalls", "slowdown"))
    assert [goal.answer(result) for result in results] == ["bad", "good"]


@pytest.fixture
def explained(monkeypatch):
    """The arms' STEP in each pair that was launched for findings. The gates seem to have run JAX, and found one."""
    pairs = []

    def explain_pair(loaded, **_):
        spec = loaded.spec
        pairs.append([stack.env.get("STEP") for stack in (spec.baseline, spec.candidate)])
        if error := {"refused": PacelineError("No trace."), "bug": KeyError("x")}.get(spec.candidate.env.get("FAULT")):
            raise error
        sort = Finding(kind="operation", text="a new sort", file="train.py", line=41)
        return ProgramDifference(sentence="", findings=(sort,), explanation=Explanation(sentence="It explains all."))

    result = GateResult(verdict="regression", findings=(Finding(kind="compile", text="of the gate"),))
    run = SimpleNamespace(launches=[SimpleNamespace(evidence=[SimpleNamespace(platform="cpu")])])
    monkeypatch.setattr("paceline.search.trials.RunFolder", lambda _: SimpleNamespace(load=lambda: run))
    monkeypatch.setattr("paceline.search.oracle.RunFolder", lambda _: SimpleNamespace(result=lambda: result))
    monkeypatch.setattr("paceline.search.trials.explain_pair", explain_pair)
    return pairs


def test_only_the_neighbours_are_launched_for_findings_which_are_stored(bisect, explained, gates):
    assert bisect(STEP=[1, 1.001, 2, 3])[1]["findings"][0]["line"] == 41
    assert explained == [["1.001", "2"]] and not any(gate.explain for gate in gates)
    lines = CliRunner().invoke(app, ["bisect", "--resume", "search"]).stdout.splitlines()
    assert lines[1:3] == ["  train.py:41  a new sort", "  It explains all."] and len(explained) == 1


@pytest.mark.parametrize(
    ("arguments", "gate", "fault", "notes"),
    [
        ((), {"profile": False}, "", []),
        (("--cost", "compile"), {}, "", []),
        ((), {}, "refused", ["The answer could not be explained. No trace."]),
        ((), {}, "bug", ["The answer could not be explained. KeyError('x')"]),
    ],
)
def test_without_a_trace_the_answer_has_its_gates_findings(bisect, explained, arguments, gate, fault, notes):
    values = {"compile": [1, 3]} if arguments else {"STEP": [1, 2], "FAULT": [fault] * 2}
    code, found = bisect(*arguments, gate=gate, **values)
    assert (code, found["first_bad"], found["notes"], len(explained)) == (0, "p1", notes, len(notes))
    assert [finding["text"] for finding in found["findings"]] == ["of the gate"]


@pytest.fixture
def tune(run, spec, monkeypatch):
    """Tunes by trying just these sets of variables."""

    def search(*trials, env=None, **gate):
        def try_each(tuner, space, start):
            for trial in trials:
                tuner._try({f"env.{name}": str(value) for name, value in trial.items()})

        monkeypatch.setattr("paceline.search.tune._Tuner._search", try_each)
        monkeypatch.setattr("paceline.search.tune._Tuner._pruned", lambda tuner, best: best)
        return run("tune", spec(gate=gate, baseline={"env": {"compile": 10} | (env or {})}), "--over", "env.A=1")[1]

    return search


def test_tuning_scores_pauses_and_rejects_a_grown_cost_or_a_doubtful_loss(tune):
    trials = {"PAUSE": 1}, {"STEP": 0.2, "compile": 30}, {"STEP": 0.25, "DOUBT": 1}, {"STEP": 0.5, "compile": 12}
    found = tune(*trials, max_growth={"compile": "25%"})
    assert [trial["ratio"] for trial in found["trials"]] == [1, 0.5, None, None, 2]
    assert found["headline"].startswith("Gain: 2 times as fast (") and found["costs"][0]["grew"]
    assert found["headline"].endswith(", but compile time went from 10 s to 12 s")


def test_a_gain_is_explained_as_the_slowdown_without_it(tune, explained):
    assert tune({"STEP": 1}, env={"STEP": 2}, profile=False)["findings"] == explained == []
    found = tune({"STEP": 1}, env={"STEP": 2})
    # The tuned stack has its STEP from the profile.
    assert (found["outcome"], found["findings"][0]["text"], explained) == ("gain", "a new sort", [[None, "2"]])


def test_a_trial_that_one_pair_put_over_a_limit_yields_to_the_next(tune):
    found = tune({"STEP": 0.2, "compile": 30}, {"STEP": 0.5}, env={"NOISY": 1}, max_growth={"compile": "25%"})
    assert (found["outcome"], found["settings"]) == ("gain", {"env.STEP": "0.5"})


@pytest.mark.parametrize(
    ("harm", "words"),
    [({"compile": 30}, "over gate.max_growth"), ({"DOUBT": 2}, "may diverge"), ({"DOUBT": 1}, "may diverge")],
)
def test_a_winner_that_does_harm_is_not_recommended(tune, harm, words):
    found = tune({"STEP": 0.5} | harm, env={"NOISY": 1}, max_growth={"compile": "25%"})
    assert (found["outcome"], found["settings"], found["profile"]) == ("no gain", {}, None)
    assert words in " ".join([found["headline"], *found["notes"]])
