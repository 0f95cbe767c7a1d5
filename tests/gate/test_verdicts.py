"""The promises of a verdict, through real agents and processes."""

import shutil
from pathlib import Path

import pytest

from paceline.store.folder import RunFolder


def arms(result):
    return "".join(launch.arm[0] for launch in RunFolder(result.run).load().launches)


def said(result):
    return " ".join(result.reasons)


def test_identical_arms_pass_after_three_pairs_in_balanced_order(run_gate, spec_for):
    result = run_gate(spec_for(gate={}))
    assert (result.verdict, result.ratio, result.pairs) == ("pass", 1, 3)
    assert result.launch_noise.source == "measured"
    assert arms(result) == "bccbbc"
    assert result.differences == ()


@pytest.mark.parametrize(
    ("seconds", "verdict", "words"), [(1.05, "regression", "4.8% slower"), (0.8, "pass", "25% faster")]
)
def test_a_change_is_reported_as_measured(run_gate, spec_for, seconds, verdict, words):
    result = run_gate(spec_for(candidate={"SECONDS_PER_STEP": seconds}))
    assert result.verdict == verdict
    assert result.ratio == pytest.approx(1 / seconds, rel=1e-4)
    assert result.interval[0] < result.ratio < result.interval[1]
    assert words in result.headline
    assert result.cause == ("slowdown" if verdict == "regression" else None)
    assert (result.pairs, result.launch_noise.source) == (1, "spec")
    assert [(each.name, each.candidate_source) for each in result.differences] == [("SECONDS_PER_STEP", "spec")]


def test_inconclusive_says_how_much_more_time_would_settle_it(run_gate, spec_for):
    result = run_gate(spec_for(candidate={"SECONDS_PER_STEP": 1.01}, gate={"max_pairs": 2}))
    assert (result.verdict, result.launch_noise.source) == ("inconclusive", "default")
    assert result.more_seconds > 0
    assert "more would settle it" in said(result)
    assert "default launch noise of 1%" in said(result)


def test_a_budget_too_short_for_one_pair_measures_nothing(run_gate, spec_for):
    result = run_gate(spec_for({"SLEEP": 1}, gate={"budget": "0.5s"}))
    assert (result.verdict, result.ratio, result.interval) == ("inconclusive", None, None)
    assert "before one pair had finished" in said(result)


def test_stalls_count_only_if_the_candidate_alone_has_them(run_gate, spec_for):
    assert run_gate(spec_for({"STALL_EVERY": 5})).verdict == "pass"
    result = run_gate(spec_for(candidate={"STALL_EVERY": 5}))
    assert (result.verdict, result.ratio) == ("regression", pytest.approx(28 / 40, rel=1e-4))
    assert "pauses every 5th step from step 3 cost 30%" in result.headline
    assert result.cause == "stalls"
    assert {stall.step for stall in result.stalls} == {3, 8, 13, 18, 23, 28}


def test_a_faster_wrong_answer_fails(run_gate, spec_for):
    result = run_gate(spec_for(candidate={"FAULT": "nan", "SECONDS_PER_STEP": 0.5}))
    assert (result.verdict, result.diagnosis.cause) == ("regression", "nan-loss")
    assert "NaN at step 9" in said(result)
    assert result.cause == "loss"
    result = run_gate(spec_for(candidate={"LOSS_SCALE": 1.03, "SECONDS_PER_STEP": 0.5}))
    assert (result.verdict, result.headline) == ("regression", "Regression: the candidate's loss diverges")
    assert result.cause == "loss"


@pytest.mark.parametrize("fault", ["crash", "nan"])
def test_trouble_in_the_baseline_is_invalid_at_once(run_gate, spec_for, fault):
    result = run_gate(spec_for({"FAULT": fault}))
    assert (result.verdict, result.ratio, arms(result)) == ("invalid", None, "b")


def test_a_crash_that_recurs_is_a_regression_with_its_diagnosis(run_gate, spec_for):
    words = "ImportError: libnccl.so.2: cannot open shared object file: No such file or directory"
    result = run_gate(spec_for(candidate={"FAULT": "crash", "LAST_WORDS": words}))
    assert (result.verdict, result.diagnosis.cause, arms(result)) == ("regression", "missing-library", "bcc")
    assert result.cause == "crash"


def test_after_one_crash_a_pass_takes_five_clean_launches_and_tells_of_it(run_gate, spec_for, tmp_path):
    result = run_gate(spec_for(candidate={"FAULT": "crash", "ONLY_ONCE": str(tmp_path / "once")}))
    assert (result.verdict, result.pairs) == ("pass", 5)
    assert result.headline.startswith("Pass, but it crashed once")
    assert any("crashed in launch 002-candidate" in note for note in result.notes)


def test_a_hang_is_noticed_with_its_rank_and_stack(run_gate, spec_for):
    spec = spec_for(candidate={"FAULT": "hang", "ONLY_RANK": 1}, cluster={"nodes": 2})
    result = run_gate(spec, "gate.hang_timeout=1s")
    assert (result.verdict, result.headline) == ("regression", "Regression: the candidate hangs")
    assert "rank 1 on" in said(result)
    assert result.cause == "hang"
    [log] = result.run.glob("launches/002-candidate/rank-1.*.log")
    assert 'program.py", line' in log.read_text()


def test_declared_work_is_compared_in_tokens(run_gate, spec_for):
    spec = spec_for(candidate={"LOSS_SCALE": 1.2})
    result = run_gate(spec, "candidate.options.batch=2048")
    assert (result.verdict, result.ratio) == ("pass", 1)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"BATCH": 512}, "The work differs"),
        ({"FAULT": "quit"}, "Steps are missing"),
        ({"FAULT": "quit", "ONLY_RANK": 1}, "logged 9 of 30 steps"),
        ({"FAULT": "silent"}, "without printing a step"),
        ({"STEPS": 3}, "needs at least 3"),
        ({"SAY": "a CUDA-enabled jaxlib is not installed. Falling back to cpu."}, "fell back to the CPU"),
    ],
)
def test_no_evidence_no_pass(run_gate, spec_for, env, words, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    result = run_gate(spec_for(candidate=env, cluster={"processes": 2}))
    assert result.verdict == "invalid"
    assert words in said(result)


def test_one_rank_may_log_for_all(run_gate, spec_for):
    assert run_gate(spec_for({"FAULT": "silent", "ONLY_RANK": 1}, cluster={"nodes": 2})).verdict == "pass"


@pytest.mark.parametrize(
    ("setting", "wrapper"),
    [
        ("candidate.env.NCCL_PROTO=Simple", ["-u", "NCCL_PROTO"]),
        ("candidate.xla_flags.xla_gpu_autotune_level=0", ["XLA_FLAGS=--xla_gpu_autotune_level=4"]),
    ],
)
def test_a_setting_that_a_wrapper_overrules_is_invalid(run_gate, spec_for, setting, wrapper):
    spec = spec_for()
    spec["workload"]["command"][:0] = ["env", *wrapper]
    result = run_gate(spec, setting)
    assert result.verdict == "invalid"
    assert "never arrived" in said(result)


@pytest.mark.parametrize(("added", "verdict"), [("/absent/libfast.so", "invalid"), ("libm.so.6", "pass")])
def test_a_library_that_only_one_arm_preloads_must_load(run_gate, spec_for, added, verdict):
    result = run_gate(spec_for({"LD_PRELOAD": "/absent/libboth.so"}, {"LD_PRELOAD": f"/absent/libboth.so:{added}"}))
    assert result.verdict == verdict
    assert (f"ignored {added}" in said(result)) == (verdict == "invalid")


def test_a_flag_with_a_backslash_arrives_as_xla_reads_it(run_gate, spec_for):
    assert run_gate(spec_for(), r"candidate.xla_flags.xla_dump_hlo_pass_re=spmd\.pass").verdict == "pass"


def test_a_program_without_python_is_seen_from_outside(run_gate, spec_for):
    script = 'for i in $(seq 12); do echo "completed step: $i, seconds: $S"; sleep 0.02; done'
    result = run_gate(spec_for({"S": 1}, {"S": 2}, workload={"command": ["sh", "-c", script]}))
    assert (result.verdict, result.ratio, result.measures[0].unit) == ("regression", 0.5, "steps/s")
    [evidence] = RunFolder(result.run).load().launches[1].evidence
    assert (evidence.witness, evidence.env["S"]) == ("proc", "2")
    assert any("libc.so" in library.path and library.build_id for library in evidence.libraries)


def test_a_missing_program_is_named(run_gate, spec_for):
    result = run_gate(spec_for(workload={"command": ["no-such-program"]}))
    assert result.verdict == "invalid"
    assert "could not start no-such-program" in said(result)


def test_time_outside_the_programs_own_timer_counts(run_gate, spec_for):
    result = run_gate(spec_for({"SECONDS_PER_STEP": 0.02, "SLEEP": 0.02, "STEPS": 14}, {"SLEEP": 0.1}))
    assert (result.verdict, result.cause) == ("regression", "slowdown")
    assert result.ratio < 0.5


def test_a_rank_that_never_trained_is_invalid(run_gate, spec_for):
    result = run_gate(spec_for(candidate={"FAULT": "absent", "ONLY_RANK": 2}, cluster={"processes": 4}))
    assert result.verdict == "invalid"
    assert "rank 2" in said(result)


def test_the_loss_of_one_rank_is_enough(run_gate, spec_for):
    result = run_gate(spec_for(candidate={"FAULT": "climb", "ONLY_RANK": 2}, cluster={"processes": 4}))
    assert (result.verdict, result.cause) == ("regression", "loss")


def test_a_crash_in_every_other_launch_is_a_regression(run_gate, spec_for, tmp_path):
    result = run_gate(spec_for(candidate={"FAULT": "crash", "EVERY_OTHER": str(tmp_path / "starts")}))
    assert (result.verdict, result.cause) == ("regression", "crash")


def test_a_source_tree_that_another_copy_hides_is_invalid(run_gate, spec_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for tree in ("old", "new"):
        Path(tree).mkdir()
        Path(tree, "model.py").touch()
    spec = spec_for({"IMPORT": "model", "PYTHONPATH": "old"}, {"PYTHONPATH": "new"})
    spec["workload"]["command"][1] = shutil.copy(spec["workload"]["command"][1], tmp_path)
    assert run_gate(spec).verdict == "pass"
    Path("model.py").touch()
    result = run_gate(spec)
    assert result.verdict == "invalid"
    assert f"Python found {tmp_path / 'model.py'} first" in said(result)
