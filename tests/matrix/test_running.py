import json
import shutil
import sys
from collections import Counter
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from support import paceline, paceline_json, said_in

from paceline.experiments.api import resume_run
from paceline.history.database import History, Selection
from paceline.records.progress import QUIET
from paceline.store.folder import RunFolder

SPEED = "candidate.env.SECONDS_PER_STEP"


def launches_of(result):
    return RunFolder(result.run).load().launches


def test_candidates_share_the_baseline_and_broken_ones_hide_no_other(spec_for, run_gate, tmp_path):
    candidates = [
        {"env": {"FAULT": "crash"}},
        {"env": {"SECONDS_PER_STEP": 1.1}},
        {"env": {"FAULT": "nan", "SECONDS_PER_STEP": 0.5}},
        {"env": {"SECONDS_PER_STEP": 0.9}},
        {"python": "/bin/false"},
        {},
    ]
    suite = run_gate(spec_for({"candidate": candidates}))
    outcomes = [(each.verdict, each.cause) for each in suite.results]
    assert outcomes == [
        *[("regression", cause) for cause in ("crash", "slowdown", "loss")],
        *[(verdict, None) for verdict in ("pass", "invalid", "pass")],
    ]
    assert [each.point for each in suite.results] == [{"candidate": each} for each in candidates]
    assert [(each.rank, round(each.ratio, 2)) for each in suite.ranking[:3]] == [(1, 1.11), (2, 1), (3, 0.91)]
    started = Counter(arm for _, arm in {(one.name, one.arm) for each in suite.results for one in launches_of(each)})
    assert started["baseline"] < started["candidate"] / 1.5

    cases = list(ElementTree.parse(suite.run / "junit.xml").iter("testcase"))
    assert [case[0].tag for case in cases] == [*["failure"] * 3, "system-out", "error", "system-out"]
    assert cases[1].get("name") == "candidate=env.SECONDS_PER_STEP=1.1"
    assert len({entry.stack for entry in History().entries(Selection())}) == len(candidates)

    # A point's folder is whole without the one that its baseline was launched for.
    moved = RunFolder(shutil.move(suite.results[3].run, tmp_path / "moved"))
    shutil.rmtree(suite.run)
    assert [each.arm for each in moved.load().launches].count("baseline") == suite.results[3].pairs
    assert "completed step: 29" in next(moved.path.glob("launches/*-baseline/*.log")).read_text()


@pytest.mark.full
def test_each_candidate_is_on_both_sides_of_the_baseline_equally_often(spec_for, run_gate):
    endless = {"launch_noise": "50%", "max_pairs": 4}
    suite = run_gate(spec_for({"candidate.env.NAME": list("abc")}, gate=endless))
    for result in suite.results:
        arms = [launch.arm for launch in launches_of(result)]
        assert result.verdict == "inconclusive" and sorted(arms[::2]) == ["baseline"] * 2 + ["candidate"] * 2


def test_a_matrix_resumes_only_its_points_in_doubt(spec_for, run_gate):
    first = run_gate(spec_for({SPEED: [0.9, 1.01]}, gate={"max_pairs": 1, "launch_noise": "1%"}))
    assert [each.verdict for each in first.results] == ["pass", "inconclusive"]
    suite = resume_run(RunFolder(first.run), "gate", ["gate.max_pairs=6"], progress=QUIET, detach=False)
    assert suite.results[0] == first.results[0]
    assert suite.results[1].pairs > 1 and suite.results[1].point == {SPEED: 1.01} and len(suite.ranking) == 2


def test_a_resume_that_reaches_no_point_keeps_what_was_measured_and_one_that_is_gone_stops_no_other(
    spec_for, run_gate, tmp_path
):
    (gone := tmp_path / "python").symlink_to(sys.executable)
    first = run_gate(spec_for({"candidate": [{"python": str(gone)}, {}]}, gate={"max_pairs": 1, "launch_noise": "50%"}))
    gone.unlink()
    changes = ["gate.max_pairs=6", "gate.budget=0.001s"]
    suite = resume_run(RunFolder(first.run), "gate", changes, progress=QUIET, detach=False)
    assert [(each.verdict, each.pairs, each.ratio) for each in suite.results] == [("inconclusive", 1, 1)] * 2


def test_a_baseline_that_crashes_with_the_nodes_to_itself_is_no_pass(spec_for, run_gate, tmp_path):
    env = {"FAULT": "crash", "ONLY_ONCE": str(tmp_path / "once")}
    suite = run_gate(spec_for({"candidate.env.NAME": list("ab")}, env=env))
    assert [each.headline for each in suite.results] == ["Invalid: the baseline failed"] * 2


@pytest.mark.full
def test_both_arms_of_every_pair_have_a_cold_compile_cache_or_both_a_warm_one(spec_for, run_gate):
    spec = spec_for({"candidate.env.NAME": list("abcdef")}, gate={"max_pairs": 2, "launch_noise": "50%"})
    marking = 'mark=$JAX_COMPILATION_CACHE_DIR/mark; [ -e "$mark" ] && echo warm || echo cold; touch "$mark"; exec "$@"'
    spec["workload"]["command"][:0] = ["sh", "-c", marking, "sh"]
    for result in run_gate(spec).results:
        assert [said_in(log) for log in sorted(result.run.glob("launches/*/*.log"))] == ["cold", "cold", "warm", "warm"]


@pytest.mark.full
@pytest.mark.parametrize(("hook", "stuck"), [(True, {"SLEEP": 3}), (False, {"START_SECONDS": 600})])
def test_a_candidate_that_takes_far_longer_hides_no_other(spec_for, run_gate, hook, stuck):
    slower = {"SLEEP": 0.05, "SECONDS_PER_STEP": 5}
    gate = {"budget": "30s", "start_timeout": "8s", "hang_timeout": "5s"}
    suite = run_gate(spec_for({"candidate.env": [slower, stuck]}, hook=hook, env={"SLEEP": 0.005}, gate=gate))
    assert suite.results[0].cause in ("slowdown", "stalls") and suite.results[1].verdict != "pass"


def test_no_point_runs_on_nodes_whose_setup_failed(spec_for, run_gate):
    suite = run_gate(spec_for({"baseline.env.A": [1, 2], "candidate.env.B": [1, 2]}, cluster={"setup": ["false"]}))
    assert all(each.verdict == "invalid" and "setup command" in each.reasons[0] for each in suite.results)


def test_points_that_the_budget_never_reached_are_no_pass(spec_for, run_gate):
    suite = run_gate(spec_for({"baseline.env.SLEEP": [1, 2]}, gate={"budget": "0.5s"}))
    assert [each.verdict for each in suite.results] == ["inconclusive"] * 2


@pytest.mark.full
def test_a_group_in_doubt_gets_the_time_that_later_ones_leave(spec_for, run_gate):
    matrix = {"gate.tolerance": ["0.0001%", "20%"]}
    suite = run_gate(
        spec_for(matrix, env={"LAUNCH_NOISE": 0.01, "SLEEP": 0.01}, gate={"budget": "24s", "launch_noise": None})
    )
    doubtful, clear = suite.results
    assert clear.verdict == "pass"
    assert doubtful.verdict != "inconclusive" or any("Resumed with" in note for note in doubtful.notes)


@pytest.mark.full
def test_in_turns_one_launch_runs_at_a_time_and_a_crash_stops_no_other(spec_for, run_gate, tmp_path):
    trace = tmp_path / "trace"
    candidates = [{"env": {"ARM": "a", "FAULT": "crash"}}, {"env": {"ARM": "b", "SLEEP": 0.04}}, {"env": {"ARM": "c"}}]
    env = {"ARM": "baseline", "TRACE": str(trace), "SLEEP": 0.02}
    suite = run_gate(spec_for({"candidate": candidates}, hook=True, env=env, gate={"max_pairs": 3, "tolerance": "20%"}))
    crashing, slow, same = suite.results
    assert (crashing.cause, slow.verdict) == ("crash", "regression") and same.verdict != "regression"
    assert slow.took_turns and launches_of(slow)[0].name == launches_of(same)[0].name
    rows = [line.split() for line in trace.read_text().splitlines()]
    timed = sorted((float(start), float(end)) for _, step, start, end in rows if 4 < int(step) < 29)
    assert all(end <= start for (_, end), (start, _) in pairwise(timed))


@pytest.mark.full
def test_a_candidate_that_brings_the_shared_baseline_down_leaves_the_others_their_verdicts(
    spec_for, run_gate, tmp_path
):
    # Each launch runs out of memory if another is resident.
    env = {"RESIDENT": str(tmp_path / "resident"), "SLEEP": 0.01}
    spec = spec_for({"candidate.env.NAME": list("ab")}, hook=True, env=env, gate={"max_pairs": 1, "tolerance": "50%"})
    for result in run_gate(spec).results:
        assert result.pairs == 1 and not result.took_turns and result.verdict in ("pass", "inconclusive")


@pytest.mark.full
def test_a_sweep_over_nodes_gives_efficiency_and_a_growing_regression(spec_for, tmp_path):
    spec = spec_for({"cluster.nodes": [1, 2, 4]}, candidate={"env": {"COST": 0.2}}, env={"COST": 0.1})
    # A step takes longer by COST for each further node.
    scaled = 'SECONDS_PER_STEP=$(awk "BEGIN { print 1 + $COST * ($NNODES - 1) }") exec "$@"'
    spec["workload"]["command"][:0] = ["sh", "-c", scaled, "sh"]
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    code, suite = paceline_json("gate", "spec.yaml", "--out", "gate", cwd=tmp_path)
    assert code == 1 and [each["point"] for each in suite["results"]] == [{"cluster.nodes": n} for n in (1, 2, 4)]
    [scaling] = suite["scaling"]
    assert scaling["regression_grows"] is True
    assert scaling["efficiency"]["baseline"] == pytest.approx([1, 1 / 1.1, 1 / 1.3], rel=0.005)
    assert scaling["efficiency"]["candidate"] == pytest.approx([1, 1 / 1.2, 1 / 1.6], rel=0.005)
    (tmp_path / "gate/report.html").unlink()
    assert "grows with scale" in paceline("report", "gate", cwd=tmp_path).stdout
    assert (tmp_path / "gate/report.html").read_text().count("<svg") == 2

    code, runs = paceline_json("run", "spec.yaml", "--out", "run", cwd=tmp_path)
    assert code == 0 and runs["scaling"][0]["efficiency"]["baseline"] == pytest.approx([1, 1 / 1.1, 1 / 1.3], rel=0.005)


@pytest.mark.full
def test_a_run_resumes_the_points_that_failed(spec_for, tmp_path):
    # An axis of the candidate has that arm run.
    spec = spec_for({"candidate.env": [{}, {"FAULT": "crash", "ONLY_ONCE": str(tmp_path / "once")}]})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    code, runs = paceline_json("run", "spec.yaml", "--out", "run", cwd=tmp_path)
    assert (code, [each["ok"] for each in runs["results"]]) == (3, [True, False])
    assert "paceline run --resume" in paceline("gate", "--resume", "run", cwd=tmp_path).stderr
    code, runs = paceline_json("run", "--resume", "run", cwd=tmp_path)
    assert code == 0 and [member.launch_count() for member in RunFolder(tmp_path / "run").members()] == [1, 2]
