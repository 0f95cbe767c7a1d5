"""The verdict of a test suite, and its lists of tests."""

from collections.abc import Callable
from typing import Any

from paceline.records.base import Arm
from paceline.records.counts import count
from paceline.records.phrases import first_few
from paceline.records.result import Cause, GateResult, ListedTest, PytestSummary, Verdict
from paceline.verdict.pytest_runs import HUNG, SESSION, ArmRuns, Case, Standing, SuiteRuns
from paceline.verdict.results import inconclusive, invalid, regression

_NOT_RUN = "The budget ended before it ran."
_INSTEAD = {"skipped": "Skipped", "xfailed": "Expected to fail", "missing": "No longer collected"}


def judge_tests(runs: SuiteRuns, *, has_hang_timeout: bool = False) -> GateResult:
    """Give the verdict that the runs so far allow."""
    summary = _summary(runs)
    if summary.regressed:
        result = _regression(runs, summary)
    elif summary.undecided or not runs.candidate.whole:
        result = _inconclusive(runs)
    elif not any(_passes(runs.baseline, name) and _passes(runs.candidate, name) for name in runs.baseline.first):
        remedy = "Check that both arms' commands name the same tests, from the same folder."
        result = invalid("no test passes in both arms", f"Nothing was compared. {remedy}")
    elif not has_hang_timeout and (ended := _ended_in_the_baseline_only(runs)):
        reason = f"The candidate fails {_few(ended)}, which the baseline might have passed in more time."
        remedy = "Set gate.hang_timeout to the longest that a test may take, or raise gate.budget."
        result = invalid("the baseline hung in a test", reason, remedy)
    else:
        result = GateResult(verdict=Verdict.PASS, headline=_pass_headline(summary))
    return result.model_copy(update={"tests": summary if runs.candidate.whole else None})


def summarise_arm(runs: ArmRuns) -> PytestSummary:
    """Summarise the one run of an arm that is compared with no other."""
    failing = [(name, case.message) for name, case in runs.first.items() if case.outcome == "failed"]
    return PytestSummary(
        **_counts(runs),
        failing=tuple(ListedTest(name=name, detail=message) for name, message in failing),
        undecided=tuple(ListedTest(name=name, detail=_NOT_RUN) for name in runs.unfinished()),
    )


def _passes(runs: ArmRuns, name: str) -> bool:
    return name != SESSION and name in runs.first and runs.first[name].outcome == "passed"


def _ended_in_the_baseline_only(runs: SuiteRuns) -> list[str]:
    hung = [{name for name, case in arm.first.items() if case.message.startswith(HUNG)} for arm in runs.arms.values()]
    return sorted((hung[0] - hung[1]).intersection(runs.tests[Standing.FAILING]))


def _counts(runs: ArmRuns) -> dict[str, Any]:
    outcomes = {name: case.outcome for name, case in runs.first.items() if case.outcome != "missing"}
    tests = set(runs.collected) | {name for name in outcomes if "::" in name}
    return {
        "total": len(tests),
        "passed": sum(outcomes.get(name) == "passed" for name in tests),
        "skipped": sum(outcomes.get(name) in ("skipped", "xfailed") for name in tests),
    }


def _summary(runs: SuiteRuns) -> PytestSummary:
    before, after = runs.baseline.first, runs.candidate.first

    def listed(detail: Callable[[str], str], *standings: Standing) -> tuple[ListedTest, ...]:
        return tuple(ListedTest(name=name, detail=detail(name)) for each in standings for name in runs.tests[each])

    def failing(name: str) -> str:
        if name in before and before[name].outcome == "failed":
            return after[name].message
        return f"{'Skipped' if name in before else 'Not'} in the baseline. {after[name].message}"

    def undecided(name: str) -> str:
        return _outcome(after[name]) if name in after else _NOT_RUN

    return PytestSummary(
        **_counts(runs.candidate),
        regressed=listed(lambda name: _outcome(after[name]), Standing.REGRESSED),
        undecided=listed(undecided, Standing.RERUN_FAILURE, Standing.RERUN_WHOLE, Standing.NOT_RUN),
        flaky=listed(lambda name: _flakiness(runs, name), Standing.FLAKY),
        slower=listed(lambda name: f"From {before[name].seconds:.2f} to {after[name].seconds:.2f} s", Standing.SLOWER),
        failing=listed(failing, Standing.FAILING),
        fixed=listed(lambda name: "", Standing.FIXED),
        new=listed(lambda name: _outcome(after[name]), Standing.NEW),
        removed=listed(lambda name: _outcome(after[name]), Standing.REMOVED),
    )


def _outcome(case: Case) -> str:
    """Word a run of a test. That of a pass is empty."""
    return ": ".join(filter(None, (_INSTEAD.get(case.outcome), case.message)))


def _flakiness(runs: SuiteRuns, name: str) -> str:
    by_arm = {arm: each.everywhere(name) for arm, each in runs.arms.items()}
    shares = (
        f"{sum(case.outcome == 'passed' for case in cases)} of {count(len(cases), 'run')} in the {arm}"
        for arm, cases in by_arm.items()
    )
    error = next(_outcome(case) for cases in by_arm.values() for case in cases if case.outcome != "passed")
    return f"Passed {' and '.join(shares)}. {error}".strip()


def _regression(runs: SuiteRuns, summary: PytestSummary) -> GateResult:
    names = [test.name for test in summary.regressed]
    one = len(names) == 1
    if all(runs.candidate.first[name].outcome == "failed" for name in names):
        verb = "fails" if one else "fail"
    else:
        verb = "no longer passes" if one else "no longer pass"
    reasons = [f"Again and again, in fresh launches, the baseline passed and the candidate did not: {_few(names)}."]
    alone_too = {name for name in names if all(runs.is_bad(name, case) for case in runs.candidate.reruns[name])}
    if ordered := [name for name in names if name not in alone_too]:
        reasons.append(f"Only a run of the whole suite shows it, so look at the tests that run before {_few(ordered)}.")
    if dropped := [name for name in names if runs.candidate.first[name].outcome != "failed"]:
        reasons.append(
            f"The candidate skips or lacks {_few(dropped)}, though the test's file is the same in both arms. "
            "If that is meant, leave it out with pytest's --deselect."
        )
    return regression(Cause.TESTS, f"{count(len(names), 'test')} {verb} in the candidate", *reasons)


def _inconclusive(runs: SuiteRuns) -> GateResult:
    if failed := runs.tests[Standing.RERUN_FAILURE] + runs.tests[Standing.RERUN_WHOLE]:
        reason = f"The budget ended before the reruns could tell a regression from a flaky test: {_few(failed)}."
        return inconclusive(f"{count(len(failed), 'test')} did not pass in the candidate, and may be flaky", reason)
    arm: Arm = "candidate" if runs.candidate.whole else "baseline"
    total, left = len(runs.arms[arm].collected), runs.arms[arm].unfinished()
    if left:
        done = f"{total - len(left):,} of {count(total, 'test')}"
        reason = f"The budget ended when the {arm} had run {done}, and had yet to finish {_few(left)}."
    else:
        reason = f"The budget ended before the {'candidate' if total else 'baseline'} had finished a test."
    return inconclusive("the suite did not finish", reason)


def _pass_headline(summary: PytestSummary) -> str:
    others = {"flaky": summary.flaky, "much slower": summary.slower, "removed": summary.removed}
    remarks = [f"{len(tests):,} {words}" for words, tests in others.items() if tests]
    if summary.failing:
        remarks.insert(0, f"{len(summary.failing):,} failing that did not pass in the baseline")
    headline = f"Pass: none of {count(summary.total, 'test')} regressed" if summary.total > 1 else "Pass: no regression"
    return f"{headline} ({', '.join(remarks)})" if remarks else headline


def _few(names: list[str]) -> str:
    return first_few(names, limit=3)
