"""What the launches of a test suite show about each test, and which launch is needed next.

A test that only the candidate fails is run again in both arms, away from the tests that are not in doubt. If
that does not repeat the first result, it is flaky or depends on other tests, and more runs of the whole suite tell.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from paceline.records.base import ARMS, Arm, Record

# A test that fails half the time in both arms is taken for a regression about once in 200 gates.
RERUNS, WHOLE_RUNS, WHOLE_RUNS_IF_MIXED = 3, 3, 5
# A test is much slower if it takes this many times as long, and this many seconds more.
SLOWER_FACTOR, SLOWER_SECONDS = 2, 0.5
# Stands among the tests for a failure outside all of them, such as a crash on exit.
SESSION = "(pytest itself)"
# These open the message of a test that pytest did not get as far as, and of one that Paceline ended.
NOT_COLLECTED, HUNG = "Not collected: ", "It hung: "


class Case(Record, frozen=True):
    """One run of one test. It is `missing` if pytest did not collect it, and gave no reason."""

    outcome: Literal["passed", "failed", "xfailed", "skipped", "missing"]
    seconds: float = 0
    message: str = ""


class PytestLaunch(Record, frozen=True):
    """What one launch of pytest showed."""

    launch: str
    arm: Arm
    # Which run of the whole suite it is part of, from 0. After a crash or a hang, another launch goes on with the run.
    # None for a rerun of the tests in doubt.
    whole_run: int | None
    collected: tuple[str, ...] = ()
    cases: dict[str, Case] = {}
    # A hash of each test file.
    files: dict[str, str] = {}
    # The longest time in which no test began or ended.
    longest_wait: float = 0


class PytestRequest(NamedTuple):
    """A launch that is needed."""

    arm: Arm
    whole_run: int | None
    # None for all.
    wanted: Sequence[str] | None


class Standing(Enum):
    """What the runs so far say of one test."""

    SAME = auto()
    REGRESSED = auto()
    FLAKY = auto()
    SLOWER = auto()
    FAILING = auto()
    FIXED = auto()
    NEW = auto()
    REMOVED = auto()
    # Not yet known: the candidate has not run it, or a failure, a fix or a slowdown must be seen again.
    NOT_RUN = auto()
    RERUN_FAILURE = auto()
    RERUN_WHOLE = auto()
    RERUN_CHANGE = auto()


class ArmRuns:
    """One arm's runs of each test."""

    def __init__(self, launches: Sequence[PytestLaunch]) -> None:
        self.launches = launches
        self.collected = next((each.collected for each in launches if each.collected), ())
        self.files = next((each.files for each in launches if each.files), {})
        self.whole: list[dict[str, Case]] = []
        self.reruns: dict[str, list[Case]] = defaultdict(list)
        for launch in launches:
            if launch.whole_run is None:
                for name, case in launch.cases.items():
                    self.reruns[name].append(case)
                continue
            if launch.whole_run == len(self.whole):
                self.whole.append({})
            self.whole[-1] = launch.cases | self.whole[-1]

    @property
    def first(self) -> dict[str, Case]:
        """The outcomes of the first run of the whole suite."""
        return self.whole[0] if self.whole else {}

    def in_whole_runs(self, name: str) -> list[Case]:
        return [run[name] for run in self.whole if name in run]

    def everywhere(self, name: str) -> list[Case]:
        return self.in_whole_runs(name) + self.reruns[name]

    def unfinished(self) -> list[str]:
        """List the tests that the latest run of the whole suite has not reached."""
        return [name for name in self.collected if name not in self.whole[-1]] if self.whole else []


class SuiteRuns:
    """Both arms' runs. `same_source` says that the arms are meant to have the same tests."""

    def __init__(self, launches: Sequence[PytestLaunch], *, same_source: bool) -> None:
        self.arms = {arm: ArmRuns([each for each in launches if each.arm == arm]) for arm in ARMS}
        self.baseline, self.candidate = (self.arms[arm] for arm in ARMS)
        self._same_source = same_source
        self.tests: dict[Standing, list[str]] = {standing: [] for standing in Standing}
        for name in {**self.baseline.first, **self.candidate.first, **dict.fromkeys(self.candidate.collected)}:
            self.tests[self._standing(name)].append(name)

    def next_request(self, seconds_left: float) -> PytestRequest | None:
        """Return the launch that is needed next, or None if all is known."""
        # Tests that hang or crash can use up any budget, and one that is confirmed is enough for a verdict.
        costs = {name: self.candidate.first[name].seconds for name in self.tests[Standing.RERUN_FAILURE]}
        if costs and RERUNS * sum(costs.values()) > seconds_left / 2 and not self.tests[Standing.REGRESSED]:
            return self._rerun([min(costs, key=costs.__getitem__)], ())
        for arm, runs in self.arms.items():
            if not runs.whole:
                return PytestRequest(arm, 0, None)
            if (left := runs.unfinished()) and len(runs.whole) == 1:
                return PytestRequest(arm, 0, left)
        if self.tests[Standing.RERUN_FAILURE] or self.tests[Standing.RERUN_CHANGE]:
            return self._rerun(self.tests[Standing.RERUN_FAILURE], self.tests[Standing.RERUN_CHANGE])
        if names := self.tests[Standing.RERUN_WHOLE]:
            # The candidate goes first: one pass of its own shows that a test is flaky.
            arm = min(ARMS[::-1], key=lambda arm: min(len(self.arms[arm].in_whole_runs(name)) for name in names))
            runs = self.arms[arm]
            if any(name not in runs.whole[-1] for name in names) and (left := runs.unfinished()):
                return PytestRequest(arm, len(runs.whole) - 1, left)
            return PytestRequest(arm, len(runs.whole), None)
        return None

    def _rerun(self, failures: Sequence[str], changes: Sequence[str]) -> PytestRequest:
        """Ask the arm that is behind to run the tests of which it has the fewest reruns."""
        needed = dict.fromkeys(failures, RERUNS) | dict.fromkeys(changes, 1)
        by_turn = defaultdict(list)
        for name, count in needed.items():
            for place, arm in enumerate(ARMS[::-1]):
                if (done := len(self.arms[arm].reruns[name])) < count:
                    by_turn[done, place, arm].append(name)
        turn = min(by_turn)
        return PytestRequest(turn[2], None, by_turn[turn])

    def _standing(self, name: str) -> Standing:
        before, after = self.baseline.first.get(name), self.candidate.first.get(name)
        if not after:
            return Standing.NOT_RUN if name != SESSION else Standing.SAME
        if before and before.outcome in ("passed", "xfailed") and self.is_bad(name, after):
            return self._standing_of_failure(name)
        if after.outcome == "failed":
            return Standing.FAILING
        if not before:
            return Standing.NEW if name != SESSION else Standing.SAME
        if after.outcome == "missing" or (before.outcome == "passed" and after.outcome != "passed"):
            return Standing.REMOVED
        if after.outcome == "passed" and (before.outcome == "failed" or is_much_slower(before, after)):
            return self._standing_of_change(name, before)
        return Standing.SAME

    def is_bad(self, name: str, case: Case) -> bool:
        """Say whether a run of a test is worse than the baseline's first.

        A test may be skipped or dropped on purpose, but then its file was edited, or for a dropped one any source.
        """
        if case.outcome == "failed":
            return True
        if case.outcome == "passed" or self.baseline.first[name].outcome != "passed":
            return False
        file = name.partition("::")[0]
        unedited = self.baseline.files.get(file) == self.candidate.files.get(file)
        return unedited and (self._same_source or case.outcome != "missing")

    def _standing_of_failure(self, name: str) -> Standing:
        def seen(cases: Sequence[Case]) -> set[bool]:
            return {self.is_bad(name, case) for case in cases}

        whole = [runs.in_whole_runs(name) for runs in self.arms.values()]
        reruns = [runs.reruns[name] for runs in self.arms.values()]
        if any(len(seen(cases)) > 1 for cases in whole):
            return Standing.FLAKY
        # Reruns that disagree do not prove it flaky, since they need not have had the same tests before it.
        mixed = any(len(seen(cases)) > 1 for cases in reruns)
        if name != SESSION and not mixed:
            if min(map(len, reruns)) < RERUNS:
                return Standing.RERUN_FAILURE
            if list(map(seen, reruns)) == [{False}, {True}]:
                return Standing.REGRESSED
        needed = WHOLE_RUNS_IF_MIXED if mixed else WHOLE_RUNS
        return Standing.REGRESSED if min(map(len, whole)) >= needed else Standing.RERUN_WHOLE

    def _standing_of_change(self, name: str, before: Case) -> Standing:
        """Say what became of a test that seemed to be fixed or much slower."""
        if name == SESSION:
            return Standing.FIXED
        baseline, candidate = self.baseline.reruns[name], self.candidate.reruns[name]
        if not (baseline and candidate):
            return Standing.RERUN_CHANGE
        again = baseline[0].outcome, candidate[0].outcome
        if again == ("failed", "failed"):  # It needs other tests to run before it.
            return Standing.FIXED if before.outcome == "failed" else Standing.SAME
        if again != (before.outcome, "passed"):
            return Standing.FLAKY
        if before.outcome == "failed":
            return Standing.FIXED
        return Standing.SLOWER if is_much_slower(baseline[0], candidate[0]) else Standing.SAME


def is_much_slower(before: Case, after: Case) -> bool:
    slower = after.seconds > max(SLOWER_FACTOR * before.seconds, before.seconds + SLOWER_SECONDS)
    return slower and before.outcome == "passed"
