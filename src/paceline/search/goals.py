"""What a bisection looks for: a slowdown, a cost that grew, tests or a failure. Its ends' comparison decides which."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from paceline.records import phrases
from paceline.records.costs import UNITS, CostChange, CostName
from paceline.records.counts import count
from paceline.records.result import Cause, GateResult, ListedTest, Verdict
from paceline.records.search import Answer, Attempt
from paceline.reports.searches import cost_span
from paceline.spec.model import Gate
from paceline.stats.changes import NOTABLE_GROWTH
from paceline.store.folder import RunFolder
from paceline.verdict.pytest_runs import NOT_COLLECTED

# The most that a spec accepts. No slowdown short of hundreds of times ends a gate with this tolerance.
_WIDEST_TOLERANCE, _WIDEST_GROWTH = 0.999, 1000


class Goal(Protocol):
    """What makes a point bad."""

    @property
    def gate_changes(self) -> dict[str, Any]:
        """Changes to the spec's `gate`. A gate ends at its first regression, so other limits are lifted."""

    def answer(self, result: GateResult) -> Answer: ...

    def size(self, attempt: Attempt) -> str | None:
        """Word how bad a comparison found its candidate, such as `8% slower`."""

    def explains(self, part: Attempt, whole: Attempt) -> bool:
        """Say whether what one comparison found is most of what another did: a search finds the largest cause."""


@dataclass(frozen=True)
class FailureGoal:
    """A failure like the bad end's. Without a cause, as for the ends themselves, any regression."""

    cause: Cause | None = None

    @property
    def gate_changes(self) -> dict[str, Any]:
        return {"max_growth": {}} if self.cause else {}

    def answer(self, result: GateResult) -> Answer:
        if result.verdict != Verdict.REGRESSION:
            return _answer_without_regression(result)
        # A point that is slow, and does not fail as the bad end does, is good.
        if self.cause and result.cause != self.cause and _is_slower(result, result.tolerance):
            return Answer.GOOD
        return Answer.BAD

    def size(self, attempt: Attempt) -> str | None:
        return None

    def explains(self, part: Attempt, whole: Attempt) -> bool:
        return True


@dataclass(frozen=True)
class SlowdownGoal:
    """Half of the ends' slowdown or more, so that a point is judged by the end that it is nearer to."""

    ratio_of_ends: float
    # The spec's.
    tolerance: float

    @property
    def gate_changes(self) -> dict[str, Any]:
        midway = round(1 - math.sqrt(self.ratio_of_ends), 3)
        return {"tolerance": min(midway or 0.001, _WIDEST_TOLERANCE), "max_growth": {}, "loss_tolerance": None}

    def answer(self, result: GateResult) -> Answer:
        if result.verdict != Verdict.REGRESSION:
            return _answer_without_regression(result)
        # A crash or a wrong loss alone is another fault.
        return Answer.BAD if _is_slower(result, result.tolerance) else Answer.BROKEN

    def size(self, attempt: Attempt) -> str | None:
        return phrases.change(attempt.ratio) if attempt.ratio else None

    def explains(self, part: Attempt, whole: Attempt) -> bool:
        if not (part.ratio and whole.ratio):
            return True
        return whole.ratio / part.ratio > 1 - max(self.tolerance, (1 - whole.ratio) / 4)


@dataclass(frozen=True)
class GrowthGoal:
    """A cost that grew by more than a limit, however fast the steps are."""

    name: CostName
    limit: float

    @property
    def gate_changes(self) -> dict[str, Any]:
        return {"tolerance": _WIDEST_TOLERANCE, "max_growth": {self.name: self.limit}, "loss_tolerance": None}

    def answer(self, result: GateResult) -> Answer:
        if result.verdict == Verdict.INVALID:
            return Answer.BROKEN
        cost = self.cost_in(result)
        if cost and cost.over_limit is not None:
            return Answer.BAD if cost.over_limit else Answer.GOOD
        return Answer.UNSURE if result.verdict == Verdict.INCONCLUSIVE else Answer.BROKEN

    def size(self, attempt: Attempt) -> str | None:
        cost = self.cost_in(attempt)
        return cost_span(cost) if cost else None

    def explains(self, part: Attempt, whole: Attempt) -> bool:
        of_part, of_whole = self.cost_in(part), self.cost_in(whole)
        if not (of_part and of_whole):
            return True
        return of_part.candidate - of_part.baseline >= 0.75 * (of_whole.candidate - of_whole.baseline)

    def cost_in(self, comparison: GateResult | Attempt) -> CostChange | None:
        return next((cost for cost in comparison.costs if cost.name == self.name), None)


@dataclass(frozen=True)
class PytestGoal:
    """Any of the tests that regressed between the ends. Others may break and be mended on the way."""

    tests: tuple[ListedTest, ...]

    @property
    def gate_changes(self) -> dict[str, Any]:
        return {}

    def answer(self, result: GateResult) -> Answer:
        if result.verdict == Verdict.INVALID:
            return Answer.BROKEN
        if not (found := result.tests):
            return Answer.UNSURE
        sought = _functions(self.tests)
        if regressed := [test for test in found.regressed if _functions([test]) <= sought]:
            # A point that cannot even import a test which the bad end runs has another fault.
            ran = _functions(test for test in self.tests if not test.detail.startswith(NOT_COLLECTED))
            unjudged = _functions(regressed) <= ran and all(test.detail.startswith(NOT_COLLECTED) for test in regressed)
            return Answer.BROKEN if unjudged else Answer.BAD
        if sought & _functions([*found.undecided, *found.flaky]):
            return Answer.UNSURE
        uncompared = {test.name for test in (*found.failing, *found.removed)}
        return Answer.BROKEN if all(test.name in uncompared for test in self.tests) else Answer.GOOD

    def size(self, attempt: Attempt) -> str | None:
        return count(len(names), "test function") if (names := self._names_in(attempt)) else None

    def explains(self, part: Attempt, whole: Attempt) -> bool:
        of_part = self._names_in(part)
        return not of_part or self._names_in(whole) <= of_part

    def _names_in(self, attempt: Attempt) -> set[str]:
        return _functions(_regressed_tests(attempt)) & _functions(self.tests)


def goal_for_ends(cost: CostName | None, gate: Gate) -> Goal:
    """Choose what must be wrong with the bad end: the cost that was asked for, or else anything."""
    if cost:
        return GrowthGoal(cost, gate.max_growth.get(cost, NOTABLE_GROWTH[cost]))
    return FailureGoal()


def goal_between(ends: Attempt, cost: CostName | None, gate: Gate) -> Goal:
    """Choose what to look for between the ends, given their comparison."""
    if tests := _regressed_tests(ends):
        return PytestGoal(tests)
    # A cost is the cause only if no slowdown was shown, so the ratio of such a gate may be noise.
    name = cost or next((name for name in UNITS if name == ends.cause), None)
    if grown := next((each for each in ends.costs if each.name == name), None):
        midway = math.sqrt(grown.candidate / grown.baseline) - 1 if grown.baseline else 0
        return GrowthGoal(grown.name, min(round(midway, 3), _WIDEST_GROWTH))
    if ends.ratio and _is_slower(ends, gate.tolerance):
        return SlowdownGoal(ends.ratio, gate.tolerance)
    return FailureGoal(ends.cause or _cause_in_detail(ends))


def _functions(tests: Iterable[ListedTest]) -> set[str]:
    """Name tests without their parameters, whose ids may differ from gate to gate."""
    return {test.name.partition("[")[0] for test in tests}


def _regressed_tests(attempt: Attempt) -> tuple[ListedTest, ...]:
    """Read the tests that regressed in a comparison from its run, unless that has been deleted."""
    if attempt.cause != Cause.TESTS or not attempt.run or not attempt.run.is_dir():
        return ()
    result = RunFolder(attempt.run).result()
    return result.tests.regressed if isinstance(result, GateResult) and result.tests else ()


def _cause_in_detail(ends: Attempt) -> Cause | None:
    """Derive the cause of an attempt that was stored without one. Its detail starts with the gate's headline."""
    headline = ends.detail.partition(".")[0]
    return GateResult.model_validate({"verdict": Verdict.REGRESSION, "headline": headline}).cause


def _answer_without_regression(result: GateResult) -> Answer:
    return {Verdict.PASS: Answer.GOOD, Verdict.INCONCLUSIVE: Answer.UNSURE}.get(result.verdict, Answer.BROKEN)


def _is_slower(regression: GateResult | Attempt, tolerance: float) -> bool:
    """Say whether a regression is a slowdown, whatever else it is.

    A gate ends with the first cause that it is sure of, which for a slower stack may be its loss.
    """
    if regression.cause == Cause.SLOWDOWN:
        return True
    # Stalls are a slowdown unless their stored ratio left them out. A search that stored no causes drew the line at
    # half, and its stored answers follow from that.
    limit = tolerance / 2 if regression.cause in (None, Cause.STALLS) else tolerance
    return regression.ratio is not None and regression.ratio < 1 - limit
