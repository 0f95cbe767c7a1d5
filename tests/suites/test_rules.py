"""The rules that judge a suite, on made-up launches."""

import itertools
import random

import pytest

from paceline.records.result import GateResult, ListedTest, PytestSummary
from paceline.search.goals import PytestGoal
from paceline.verdict.pytest_results import judge_tests
from paceline.verdict.pytest_runs import HUNG, NOT_COLLECTED, Case, PytestLaunch, SuiteRuns

NAMES = ("t.py::sound", "t.py::other", "t.py::doubt")


def play(outcome, *, same_source=True, edited=False, most=100, seconds=1e9):
    """Run a gate in which `outcome(arm, name, names in the launch)` decides each run. Returns its launches too."""
    launches = []
    while len(launches) < most:
        if not (request := SuiteRuns(launches, same_source=same_source).next_request(seconds)):
            break
        names = request.wanted or NAMES
        cases = {name: outcome(request.arm, name, names) for name in names}
        launch = PytestLaunch(
            launch="",
            arm=request.arm,
            whole_run=request.whole_run,
            collected=NAMES,
            cases={name: Case(outcome=case) if isinstance(case, str) else case for name, case in cases.items()},
            files={"t.py": request.arm if edited else ""},
        )
        launches.append(launch)
    assert len(launches) < 100
    return judge_tests(SuiteRuns(launches, same_source=same_source)), launches


def only_in_doubt(outcome):
    return lambda arm, name, names: outcome(arm, names) if name == "t.py::doubt" else "passed"


def lists(result):
    return [name for name, listed in result.tests if isinstance(listed, tuple) and listed]


@pytest.mark.parametrize(
    ("before", "after", "settings", "listed"),
    [
        ("passed", "passed", {}, []),
        ("passed", "failed", {"edited": True}, ["regressed"]),
        ("xfailed", "failed", {}, ["regressed"]),
        ("passed", "xfailed", {}, ["regressed"]),
        ("passed", "skipped", {"same_source": False}, ["regressed"]),
        ("passed", "skipped", {"edited": True}, ["removed"]),
        ("passed", "missing", {}, ["regressed"]),
        ("passed", "missing", {"same_source": False}, ["removed"]),
        ("failed", "failed", {}, ["failing"]),
        ("skipped", "failed", {}, ["failing"]),
        ("failed", "passed", {}, ["fixed"]),
        ("xfailed", "skipped", {}, []),
    ],
)
def test_each_change_of_outcome_has_its_list(before, after, settings, listed):
    result, _ = play(only_in_doubt(lambda arm, names: before if arm == "baseline" else after), **settings)
    assert lists(result) == listed
    assert result.verdict == ("regression" if listed == ["regressed"] else "pass")


def test_a_suite_without_a_change_takes_one_launch_of_each_arm():
    assert [launch.arm for launch in play(lambda *_: "passed")[1]] == ["baseline", "candidate"]


def test_a_test_that_fails_alone_in_both_arms_is_judged_in_the_whole_suite():
    result, _ = play(only_in_doubt(lambda arm, names: "passed" if arm == "baseline" and names == NAMES else "failed"))
    assert lists(result) == ["regressed"]


def test_a_test_that_fails_only_after_a_much_slower_one_is_not_called_flaky():
    def outcome(arm, name, names):
        if arm == "candidate" and name == "t.py::other":
            return Case(outcome="passed", seconds=5)
        return "failed" if arm == "candidate" and name == "t.py::doubt" and "t.py::other" in names else "passed"

    assert lists(play(outcome)[0]) == ["regressed", "slower"]


def test_a_test_that_was_slow_once_is_not_listed():
    seconds = itertools.chain([0, 9], itertools.repeat(0))
    assert lists(play(only_in_doubt(lambda arm, names: Case(outcome="passed", seconds=next(seconds))))[0]) == []


def test_a_baseline_that_was_cut_short_does_not_excuse_the_candidates_failure():
    hung = Case(outcome="failed", message=f"{HUNG}no test began or ended for 450 s")
    assert play(only_in_doubt(lambda arm, names: hung if arm == "baseline" else "failed"))[0].verdict == "invalid"
    assert lists(play(only_in_doubt(lambda arm, names: hung))[0]) == ["failing"]


def test_a_coin_is_rarely_taken_for_a_regression():
    coin = random.Random(0)
    results = [play(only_in_doubt(lambda *_: coin.choice(["passed", "failed"])))[0] for _ in range(1000)]
    assert sum(result.verdict == "regression" for result in results) <= 10


@pytest.mark.parametrize("launches", range(8))
def test_a_failure_is_never_a_pass_wherever_the_budget_ends(launches):
    broken = only_in_doubt(lambda arm, names: "passed" if arm == "baseline" else "failed")
    assert play(broken, most=launches)[0].verdict == "inconclusive"


def test_one_of_many_hangs_is_confirmed_first_when_time_is_short():
    def outcome(arm, name, names):
        return Case(outcome="failed", seconds=60) if arm == "candidate" else "passed"

    result, launches = play(outcome, most=8, seconds=600)
    assert [len(launch.cases) for launch in launches[2:]] == [1] * 6
    assert (result.verdict, len(result.tests.regressed), len(result.tests.undecided)) == ("regression", 1, 2)


@pytest.mark.parametrize(
    ("verdict", "found", "answer"),
    [
        ("regression", {"regressed": [{"name": "a"}]}, "bad"),
        ("regression", {"regressed": [{"name": "other"}]}, "good"),
        ("regression", {"regressed": [{"name": "a", "detail": f"{NOT_COLLECTED}SyntaxError"}]}, "broken"),
        ("pass", {"flaky": [{"name": "a"}]}, "unsure"),
        ("pass", {"removed": [{"name": "a"}]}, "broken"),
        ("inconclusive", {"undecided": [{"name": "a"}]}, "unsure"),
        ("invalid", {}, "broken"),
    ],
)
def test_a_bisection_asks_only_about_the_tests_that_regressed_between_its_ends(verdict, found, answer):
    result = GateResult(verdict=verdict, tests=PytestSummary(total=2, passed=1, skipped=0, **found))
    assert PytestGoal((ListedTest(name="a", detail="assert 0"),)).answer(result) == answer
