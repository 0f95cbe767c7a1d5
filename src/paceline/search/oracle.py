"""Says whether one stack is bad beside another, and remembers what it said."""

import re
import shlex
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paceline.records.errors import InputError, PacelineError
from paceline.records.launch import Failure
from paceline.records.phrases import COST_LABELS
from paceline.records.progress import Progress
from paceline.records.result import GateResult, Verdict
from paceline.records.search import Answer, Attempt, Bisection, BisectResult, Point
from paceline.reports.searches import cost_span
from paceline.search.goals import Goal, GrowthGoal, goal_for_ends
from paceline.search.points import CHECKOUT
from paceline.search.trials import TrialRunner
from paceline.spec.document import map_texts
from paceline.spec.load import load_given
from paceline.spec.stack import Stack
from paceline.stacks.cache import hash_of
from paceline.stacks.checkouts import build_commit
from paceline.stacks.prepare import prepare_arms
from paceline.stacks.settings import check_stack
from paceline.store.folder import RunFolder
from paceline.store.searches import SearchFolder

# As for git bisect run.
_SKIP_CODE = 125
_MARK = "PACELINE_CHECKOUT"
BASELINE = Point(label="baseline")


class LabelledStack(NamedTuple):
    label: str
    stack: Stack
    # It must be built first.
    commit: str | None = None


def with_checkout(point: Point) -> list[str]:
    """Return a point's assignments, with a mark that YAML leaves alone in place of its checkout."""
    return [each.replace(CHECKOUT, _MARK) for each in point.assignments]


class Oracle:
    """Answers a bisection's questions. Each answer is stored, and a resumed search gets the stored ones first."""

    def __init__(self, state: Bisection, folder: SearchFolder, progress: Progress) -> None:
        self.state, self._folder, self._progress = state, folder, progress
        self.loaded = load_given(state.spec, state.folder)
        self._runner = TrialRunner(self.loaded, progress)
        # The search is the same each time, so on resuming it asks the same questions in the same order.
        self._stored = deque(state.attempts)
        self.attempts: list[Attempt] = []
        # The search sets another once the ends have been compared.
        self.goal: Goal = goal_for_ends(state.cost, self.loaded.spec.gate)

    def stack_at(self, point: Point) -> LabelledStack:
        """Return the stack that a point stands for, with the path of its checkout filled in."""
        spec = load_given(self.state.spec, self.state.folder, with_checkout(point)).spec
        stack = spec.baseline if point == BASELINE else spec.candidate
        if not point.commit:
            return LabelledStack(point.label, stack)
        # Only now, since YAML would read a path's commas and brackets. A relative path has been anchored.
        checkout, marks = str(self._folder.checkout(point.commit)), (str(spec.folder / _MARK), _MARK)
        pattern = re.compile("|".join(map(re.escape, marks)))
        data = map_texts(stack.model_dump(mode="json"), lambda text: pattern.sub(lambda _: checkout, text))
        if stack.image and not spec.cluster.starts_images:
            data["mounts"].append(checkout)
        return LabelledStack(point.label, Stack.model_validate(data), point.commit)

    def compare(self, good: LabelledStack, other: LabelledStack) -> Answer:
        """Say whether `other` is bad beside `good`."""
        return self._record(good.label, other.label, lambda: self._try(good, other)).answer

    def can_build(self, target: LabelledStack) -> bool:
        """Say whether a stack can be built. Only a failure is recorded as an attempt."""
        if not self._stored:
            error = self._build(target)
        elif self._is_stored_next("", target.label):
            error = self._stored[0].detail
        else:
            error = None
        if error:
            broken = Attempt(baseline="", candidate=target.label, answer=Answer.BROKEN, detail=error)
            self._record("", target.label, lambda: broken)
        return not error

    def with_findings(
        self, answer: BisectResult, step: Attempt, good: LabelledStack, bad: LabelledStack
    ) -> BisectResult:
        """Add why `bad` is worse than `good`: what their gate found, unless one more launch of each finds more."""
        with suppress(InputError, OSError):  # Its run has been deleted.
            if step.run and isinstance(gated := RunFolder(step.run).result(), GateResult):
                answer = answer.model_copy(update={"findings": gated.findings, "explanation": gated.explanation})
        # A trace of the steps says nothing of the other costs.
        is_in_steps = not isinstance(self.goal, GrowthGoal) or self.goal.name == "recompiles"
        if not (is_in_steps and self._runner.can_explain(step.run)):
            return answer
        return self._runner.with_findings(answer, good.stack, bad.stack, self._folder.next_run())

    def _is_stored_next(self, baseline: str, candidate: str) -> bool:
        return bool(self._stored) and (self._stored[0].baseline, self._stored[0].candidate) == (baseline, candidate)

    def _record(self, baseline: str, candidate: str, make: Callable[[], Attempt]) -> Attempt:
        """Take the next stored attempt if it is this one, or else make and store a new one."""
        if self._is_stored_next(baseline, candidate):
            self.attempts.append(self._stored.popleft())
        else:
            self._stored.clear()
            self.attempts.append(make())
            self.state = self.state.model_copy(update={"attempts": tuple(self.attempts)})
            self._folder.save(self.state)
        attempt = self.attempts[-1]
        beside = f" beside {shorten(baseline)}" if baseline and not self.state.test else ""
        self._progress.say(f"{shorten(candidate)}{beside}: {attempt.answer}. {attempt.detail.splitlines()[0]}")
        return attempt

    def _build(self, target: LabelledStack) -> str | None:
        """Build a stack, and its commit if it has one. Returns why that failed, if it did."""
        try:
            if commit := target.commit:
                assert self.state.repository
                self._progress.status(f"Building {commit[:12]}")
                place, log, secrets = (
                    self._folder.checkout(commit),
                    self._folder.build_log(commit),
                    target.stack.secrets,
                )
                build_commit(self.state.repository, commit, place, command=self.state.build, log=log, secrets=secrets)
            spec = self.loaded.spec.model_copy(update={"baseline": target.stack})
            check_stack(target.stack, folder=spec.folder, shares_files=spec.cluster.shares_files)
            prepare_arms(spec, ["baseline"], self._progress.status)
        except PacelineError as error:
            return str(error)
        return None

    def _try(self, good: LabelledStack, other: LabelledStack) -> Attempt:
        attempt = partial(Attempt, baseline=good.label, candidate=other.label)
        if error := self._build(good) or self._build(other):
            return attempt(answer=Answer.BROKEN, detail=error)
        out = self._folder.next_run()
        try:
            if self.state.test:
                failure = self._run_test(other, self.state.test, out)
                detail = f"The test: {failure.detail if failure else 'passed'}."
                return attempt(answer=_answer_of_test(failure), detail=detail, run=out)
            if good.stack.libraries and _content(good.stack) == _content(other.stack):
                return attempt(answer=Answer.GOOD, detail="Their libraries are the same bytes.")
            result = self._runner.gate(good.stack, other.stack, out, **self.goal.gate_changes)
        except InputError as refusal:
            if not self._ends:
                raise
            return attempt(answer=Answer.BROKEN, detail=str(refusal))
        answer = self.goal.answer(result)
        return attempt(
            answer=answer,
            ratio=result.ratio,
            interval=result.interval,
            cause=result.cause,
            costs=result.costs,
            detail=self._detail(result, answer),
            run=out,
        )

    def _run_test(self, target: LabelledStack, test: str, out: Path) -> Failure | None:
        command = f"eval {shlex.quote(test)}"
        if target.commit:
            command = f"cd {shlex.quote(str(self._folder.checkout(target.commit)))} && {command}"
        return self._runner.test(target.stack, command, out).failure

    @property
    def _ends(self) -> Attempt | None:
        """The comparison of the ends, which is the first bad one, once it has been made."""
        return next((attempt for attempt in self.attempts if attempt.answer == Answer.BAD), None)

    def _detail(self, result: GateResult, answer: Answer) -> str:
        """Say what a gate found. In a search for a cost, its headline would be of a tolerance that nobody set."""
        if isinstance(self.goal, GrowthGoal):
            label, cost = COST_LABELS[self.goal.name], self.goal.cost_in(result)
            if cost and answer != Answer.BROKEN:
                return f"{label} went {cost_span(cost)}, and the limit is {100 * self.goal.limit:g}% more."
            if result.verdict == Verdict.PASS:
                return f"{label} could not be measured in both arms. Search by a cost that `paceline run` reports."
        if result.ratio is None and result.reasons:
            return f"{result.headline}. {result.reasons[0]}"
        return f"{result.headline}."


def _answer_of_test(failure: Failure | None) -> Answer:
    if not failure:
        return Answer.GOOD
    if failure.kind == "stopped" or failure.detail.endswith(f"code {_SKIP_CODE}"):
        return Answer.BROKEN
    return Answer.BAD


def shorten(label: str) -> str:
    """Abbreviate a label that is a commit's hash."""
    return label[:12] if len(label) == 40 and label.isalnum() else label


def _content(stack: Stack) -> tuple[object, ...]:
    """Identify a stack with its libraries by their bytes.

    Most commits leave a library as it was, and a gate refuses to compare one with itself.
    """
    hashes = [each.source if each.is_url else hash_of(Path(each.source)) for each in stack.libraries]
    return stack.model_copy(update={"libraries": ()}), hashes
