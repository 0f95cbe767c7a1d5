"""Says whether one stack is bad beside another, and remembers what it said."""

import re
import shlex
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from paceline.experiments.experiment import stacks_of
from paceline.experiments.nested import duel, run_test
from paceline.experiments.points import CHECKOUT
from paceline.experiments.progress import Progress
from paceline.records.errors import InputError, PacelineError
from paceline.records.result import GateResult, Verdict
from paceline.records.search import Answer, Attempt, Bisection, Point
from paceline.spec.document import map_texts
from paceline.spec.load import load_given
from paceline.spec.stack import Stack
from paceline.stacks.checkouts import build_commit
from paceline.stacks.images.tools import hash_of
from paceline.stacks.settings import check_stack
from paceline.store.searches import SearchFolder

# As for git bisect run.
_SKIP_CODE = 125
_MARK = "PACELINE_CHECKOUT"
BASELINE = Point(label="baseline")


class Side(NamedTuple):
    label: str
    stack: Stack
    commits: tuple[str, ...] = ()


def midway_tolerance(ratio: float) -> float:
    """Half of the whole slowdown, so that a point is judged by the end that it is nearer to."""
    return round(float(1 - ratio**0.5), 3) or 0.001


def with_checkout(point: Point) -> list[str]:
    return [each.replace(CHECKOUT, _MARK) for each in point.assignments]


class Examiner:
    def __init__(self, state: Bisection, folder: SearchFolder, progress: Progress) -> None:
        self.state, self._folder, self._progress = state, folder, progress
        self.loaded = load_given(state.spec, state.folder)
        # The search is the same each time, so on resuming it asks the same questions in the same order.
        self._earlier = deque(state.attempts)
        self.attempts: list[Attempt] = []
        # Once the ends have shown a slowdown. Until then, and if they failed otherwise, any regression is bad.
        self.tolerance: float | None = None

    def side(self, point: Point) -> Side:
        spec = load_given(self.state.spec, self.state.folder, with_checkout(point)).spec
        stack = spec.baseline if point == BASELINE else spec.candidate
        if not point.commit:
            return Side(point.label, stack)
        # Only now, since YAML would read a path's commas and brackets. A relative path has been anchored.
        place, marks = str(self._folder.checkout(point.commit)), (str(spec.folder / _MARK), _MARK)
        pattern = re.compile("|".join(map(re.escape, marks)))
        data = map_texts(stack.model_dump(mode="json"), lambda text: pattern.sub(lambda _: place, text))
        data["mounts"] += [str(self._folder.checkout(point.commit))] * bool(stack.image)
        return Side(point.label, Stack.model_validate(data), (point.commit,))

    def obstacle(self, side: Side) -> str | None:
        """Why it cannot be built, if so."""
        try:
            for commit in side.commits:
                assert self.state.repository
                self._progress.status(f"Building {commit[:12]}")
                place, log, secrets = self._folder.checkout(commit), self._folder.build_log(commit), side.stack.secrets
                build_commit(self.state.repository, commit, place, command=self.state.build, log=log, secrets=secrets)
            spec = self.loaded.spec.model_copy(update={"baseline": side.stack})
            check_stack(side.stack, folder=spec.folder)
            stacks_of(spec, ["baseline"], self._progress.status)
        except PacelineError as error:
            return str(error)
        return None

    def compare(self, good: Side, other: Side) -> Answer:
        return self._remembered(good.label, other.label, lambda: self._examine(good, other)).answer

    def usable(self, side: Side) -> bool:
        """Only a refusal is an attempt."""
        if self._earlier:
            why = self._earlier[0].detail if self._is_next("", side.label) else None
        else:
            why = self.obstacle(side)
        if why:
            self._remembered("", side.label, lambda: {"answer": Answer.BROKEN, "detail": why})
        return not why

    def _is_next(self, baseline: str, candidate: str) -> bool:
        return bool(self._earlier) and (self._earlier[0].baseline, self._earlier[0].candidate) == (baseline, candidate)

    def _remembered(self, baseline: str, candidate: str, examine: Callable[[], dict[str, Any]]) -> Attempt:
        if self._is_next(baseline, candidate):
            self.attempts.append(self._earlier.popleft())
        else:
            self._earlier.clear()
            self.attempts.append(Attempt(baseline=baseline, candidate=candidate, **examine()))
            self.state = self.state.model_copy(update={"attempts": tuple(self.attempts)})
            self._folder.save(self.state)
        attempt = self.attempts[-1]
        beside = f" beside {shorten(baseline)}" * (bool(baseline) and not self.state.test)
        self._progress.say(f"{shorten(candidate)}{beside}: {attempt.answer}. {attempt.detail.splitlines()[0]}")
        return attempt

    def _examine(self, good: Side, other: Side) -> dict[str, Any]:
        if why := self.obstacle(good) or self.obstacle(other):
            return {"answer": Answer.BROKEN, "detail": why}
        out = self._folder.next_run()
        try:
            if self.state.test:
                enter = "".join(f"cd {shlex.quote(str(self._folder.checkout(each)))} && " for each in other.commits)
                test = f"{enter}eval {shlex.quote(self.state.test)}"
                failure = run_test(self.loaded, other.stack, test, out, self._progress).failure
                skipped = failure and (failure.kind == "stopped" or failure.detail.endswith(f"code {_SKIP_CODE}"))
                answer = Answer.BROKEN if skipped else Answer.BAD if failure else Answer.GOOD
                return {"answer": answer, "detail": f"The test: {failure.detail if failure else 'passed'}.", "run": out}
            if good.stack.libraries and _content(good.stack) == _content(other.stack):
                return {"answer": Answer.GOOD, "detail": "Their libraries are the same bytes."}
            tolerance = self.tolerance or self.loaded.spec.gate.tolerance
            result = duel(self.loaded, good.stack, other.stack, out, self._progress, tolerance=tolerance)
        except InputError as error:
            if not any(attempt.answer == Answer.BAD for attempt in self.attempts):
                raise
            return {"answer": Answer.BROKEN, "detail": str(error)}
        detail = " ".join([f"{result.headline}.", *result.reasons[: result.ratio is None]])
        figures = {"ratio": result.ratio, "interval": result.interval}
        return {"answer": self._answer(result), "detail": detail, "run": out, **figures}

    def _answer(self, result: GateResult) -> Answer:
        if result.verdict == Verdict.REGRESSION:
            # In a search for a slowdown, a crash or a wrong loss is another fault.
            slow = result.ratio is not None and result.ratio < 1 - 0.5 * result.tolerance
            if self.tolerance:
                return Answer.BAD if slow else Answer.BROKEN
            # And in a search for a failure, a point that is only slow is good.
            ends_failed = any(attempt.answer == Answer.BAD for attempt in self.attempts)
            return Answer.GOOD if slow and ends_failed else Answer.BAD
        return {Verdict.PASS: Answer.GOOD, Verdict.INCONCLUSIVE: Answer.UNSURE}.get(result.verdict, Answer.BROKEN)


def shorten(label: str) -> str:
    return label[:12] if len(label) == 40 and label.isalnum() else label


def _content(stack: Stack) -> tuple[object, ...]:
    """Most commits leave a library as it was, and a gate refuses to compare one with itself."""
    hashes = [each.source if each.is_url else hash_of(Path(each.source)) for each in stack.libraries]
    return stack.model_copy(update={"libraries": ()}), hashes
