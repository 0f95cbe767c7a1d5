"""Finds the first bad one among ordered stacks, and then the fewest of its differences that matter."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from paceline.agent.masking import Masker
from paceline.experiments.validate import check_single, validate_cluster, validate_spec
from paceline.records import phrases
from paceline.records.costs import UNITS
from paceline.records.errors import InputError, PacelineError, suggest
from paceline.records.progress import Progress
from paceline.records.search import Answer, Attempt, Bisection, BisectResult, Point
from paceline.reports.searches import describe_cost
from paceline.search.changes import Change, apply_changes, changes_between, changes_between_images
from paceline.search.goals import Goal, GrowthGoal, SlowdownGoal, goal_between
from paceline.search.oracle import BASELINE, LabelledStack, Oracle, shorten, with_checkout
from paceline.search.points import check_points
from paceline.search.trials import ClusterFailure, say_what_is_shared
from paceline.spec.document import Document
from paceline.spec.load import LoadedSpec, load_given
from paceline.spec.secrets import refuse_secrets
from paceline.stacks.sources.git import GitError, git
from paceline.stats.changes import NOTABLE_GROWTH
from paceline.stats.search import first_bad, minimise, retry_while_unsure
from paceline.store.lock import lock_folder
from paceline.store.searches import SearchFolder

# Nightly images go missing for days on end.
_MOST_MISSING_AT_AN_END = 10


def new_bisection(loaded: LoadedSpec, points: Sequence[Point], **options: Any) -> Bisection:
    """Make and check a bisection's question, before it has a folder. Without points, the spec's arms are the ends.

    `options` are fields of `Bisection`, such as `cost="compile"`.
    """
    if (cost := options.get("cost")) is not None and cost not in UNITS:
        raise InputError(f"--cost: '{cost}' is not a cost. {suggest(cost, UNITS)}")
    if cost and options.get("test"):
        raise InputError("--cost searches for a cost that grew, and --test for a failure. Give one of them.")
    ends = tuple(points) or (BASELINE, Point(label="candidate"))
    state = Bisection(spec=loaded.document.data, folder=loaded.spec.folder, points=ends, **options)
    check_points(state.points)
    # Each of them, since a secret in one must not be stored.
    for assignments in dict.fromkeys(tuple(with_checkout(point)) for point in state.points):
        loaded = load_given(state.spec, state.folder, assignments)
    check_single(loaded, "this bisects one workload")
    refuse_secrets(loaded.spec, Document({"--test": state.test, "--build": state.build}))
    if not state.test:
        validate_spec(load_given(state.spec, state.folder), "gate")
    if not any(point.assignments for point in state.points) and loaded.spec.baseline == loaded.spec.candidate:
        raise InputError(
            "The arms are the same, so there is nothing to search. "
            "Say what to bisect, as with --over, --package, --commits or --against."
        )
    validate_cluster(loaded.spec)
    return state


def bisect(state: Bisection, folder: SearchFolder, progress: Progress) -> BisectResult:
    """Run or resume a bisection. Its result is stored unless the cluster failed, so that it can then go on."""
    with lock_folder(folder.lockable):
        folder.save(state)
        progress.say(f"Bisecting {len(state.points):,} points in {folder.path}")
        oracle = Oracle(state, folder, progress)
        good_end = oracle.stack_at(state.points[0]).stack
        say_what_is_shared(oracle.loaded.spec.model_copy(update={"baseline": good_end}), progress)
        try:
            result = _with_attempts(_search(oracle, progress), oracle, folder)
        except ClusterFailure as failure:
            notes = (str(failure), f"Go on with: paceline bisect --resume {folder.path}")
            return _with_attempts(
                BisectResult(outcome="invalid", headline="The cluster failed", notes=notes), oracle, folder
            )
        folder.save(oracle.state.model_copy(update={"result": result}))
        folder.drop_checkouts()
        return result


def _with_attempts(result: BisectResult, oracle: Oracle, folder: SearchFolder) -> BisectResult:
    last = {attempt.candidate: attempt.answer for attempt in oracle.attempts}
    labels = (point.label for point in oracle.state.points)
    skipped = tuple(label for label in labels if last.get(label) in (Answer.BROKEN, Answer.UNSURE))
    return result.model_copy(update={"attempts": tuple(oracle.attempts), "skipped": skipped, "run": folder.path})


def _search(oracle: Oracle, progress: Progress) -> BisectResult:
    points = _trim_unbuildable_ends(oracle, oracle.state.points)
    if result := _check_ends(oracle, oracle.stack_at(points[0]), oracle.stack_at(points[-1])):
        return result
    ends = oracle.attempts[-1]
    goal = oracle.goal = goal_between(ends, oracle.state.cost, oracle.loaded.spec.gate)

    bounds = first_bad(len(points), lambda a, b: oracle.compare(oracle.stack_at(points[a]), oracle.stack_at(points[b])))
    good, bad = oracle.stack_at(points[bounds.good]), oracle.stack_at(points[bounds.bad])
    step = [each for each in oracle.attempts if (each.baseline, each.candidate) == (good.label, bad.label)][-1]
    cost = goal.cost_in(step) if isinstance(goal, GrowthGoal) else None
    neighbours = partial(BisectResult, last_good=good.label, first_bad=bad.label, ratio=step.ratio, cost=cost)
    first, second = shorten(good.label), shorten(bad.label)
    if not bounds.confirmed:
        spread = "The change is spread over several points, or the noise is too large: raise gate.budget."
        headline = f"Inconclusive: {first} and {second} are on either side of halfway, but hardly differ"
        return neighbours(outcome="inconclusive", headline=headline, notes=(spread,))

    only_ref = [each.key for each in changes_between(good.stack, bad.stack)] == ["ref"]
    reduces = oracle.state.reduce and not (bad.commit or only_ref)
    changes, notes = _reduce(oracle, good, bad, progress) if reduces else ([], [])
    culprits = tuple(map(str, changes))
    if bounds.bad - bounds.good == 1 and (only_ref or any(each.key == "ref" for each in changes)):
        notes += _source_notes(good.stack.ref, bad.stack.ref, oracle.state.folder)
    if alone := {each.candidate: each for each in oracle.attempts}.get(", ".join(culprits)):
        notes += _unexplained(goal, step, alone, "That change alone", "Put it in both arms, and bisect again.")
    subject = "The first bad one"
    if unjudged := bounds.bad - bounds.good - 1:
        subject += " that runs"
        notes.append(f"The {unjudged} between them could not be judged, and the change may be in any of those.")
    notes += _unexplained(goal, ends, step, f"The step to {second}", "Search the points on either side too.")
    notes += _other_costs(ends, goal)
    if cost and ends.ratio and ends.ratio < 1 - oracle.loaded.spec.gate.tolerance:
        how = "leave out --cost" if oracle.state.cost else "remove gate.max_growth"
        notes.append(f"The bad end also measured {phrases.change(ends.ratio)}. To search for that, {how}.")
    headline = f"{subject} is {second}, after {first}"
    if cost:
        headline += f": {describe_cost(cost)}"
    elif isinstance(goal, SlowdownGoal) and step.ratio:
        headline = f"{subject} is {second}, which is {_compared_with(first, step.ratio)}"
    found = neighbours(outcome="found", headline=headline, culprits=culprits, notes=tuple(notes))
    # A failure or a test has nothing to time.
    return oracle.with_findings(found, step, good, bad) if isinstance(goal, SlowdownGoal | GrowthGoal) else found


def _source_notes(good: str | None, bad: str | None, folder: Path) -> list[str]:
    """Say what lies between two refs, of which None is the working tree: one commit, several, or only edits."""
    span = f"{good or 'HEAD'}..{bad or 'HEAD'}"
    try:
        commits = git(folder, "log", "--first-parent", "--format=%h %s", "--end-of-options", span, "--").splitlines()
    except GitError:
        return []
    if not commits:
        return ["The cause is in the changes that are not committed."] if bad is None else []
    if len(commits) == 1 and bad:
        return [f"The commit is {Masker()(commits[0])}"]
    return [f"To search the commits between them, give --commits {span}."]


def _compared_with(label: str, ratio: float) -> str:
    """Word a ratio to a point, such as `8% slower than v1`."""
    words = phrases.change(ratio)
    return f"{words} {'than' if words.endswith(('slower', 'faster')) else 'as'} {label}"


def _unexplained(goal: Goal, whole: Attempt, part: Attempt, what: str, advice: str) -> list[str]:
    """Return a note if `part` leaves much of what `whole` found unexplained."""
    if goal.explains(part, whole):
        return []
    return [f"{what} explains only a part ({goal.size(part)}; in all, {goal.size(whole)}). {advice}"]


def _other_costs(ends: Attempt, goal: Goal) -> list[str]:
    """Return a note for each cost that grew between the ends, and was not searched for."""
    searched = goal.name if isinstance(goal, GrowthGoal) else None
    grown = (cost for cost in ends.costs if (cost.grew or cost.over_limit) and cost.name != searched)
    return [f"Between the ends, {describe_cost(cost)}. Search for that with --cost {cost.name}." for cost in grown]


def _trim_unbuildable_ends(oracle: Oracle, points: Sequence[Point]) -> Sequence[Point]:
    """Move each end inward to the first point that can be built."""
    for _ in ("good end", "bad end"):
        tried = points[: min(_MOST_MISSING_AT_AN_END, len(points) - 1)]
        start = next((at for at, point in enumerate(tried) if oracle.can_build(oracle.stack_at(point))), None)
        if start is None:
            raise InputError(
                f"Nothing at the end {shorten(points[0].label)} can be built. {oracle.attempts[-1].detail}"
            )
        points = points[start:][::-1]
    return points


def _check_ends(oracle: Oracle, good: LabelledStack, bad: LabelledStack) -> BisectResult | None:
    """Compare the ends. Returns the result if there is nothing to search between them."""
    first, last = shorten(good.label), shorten(bad.label)

    def inconclusive(why: str, *notes: str) -> BisectResult:
        return BisectResult(outcome="inconclusive", headline=f"Inconclusive: {why}", notes=notes)

    fails_at_first = oracle.state.test and oracle.compare(good, good) != Answer.GOOD
    answer, attempt = retry_while_unsure(lambda: oracle.compare(good, bad)), oracle.attempts[-1]
    how_better = "passes, and the first does not" if fails_at_first else _how_much_better(attempt, oracle.goal, first)
    if answer == Answer.GOOD and how_better:
        return inconclusive(f"the ends are reversed: {last} {how_better}", "Give the good end first.")
    if fails_at_first:
        return inconclusive(f"the test does not pass at the good end, {first}", "Give an earlier one.")
    if answer == Answer.GOOD:
        notes = [attempt.detail, *_other_costs(attempt, oracle.goal)]
        if oracle.state.cost:
            notes.append(f"To search for less growth, lower gate.max_growth.{oracle.state.cost}.")
        return inconclusive(f"the ends do not differ: {last} is as good as {first}", *notes)
    if answer == Answer.UNSURE:
        return inconclusive("the ends are too noisy to tell apart", attempt.detail, "Raise gate.budget.")
    if answer == Answer.BROKEN:
        return BisectResult(outcome="invalid", headline="Invalid: the ends cannot be compared", notes=(attempt.detail,))
    return None


def _how_much_better(ends: Attempt, goal: Goal, first: str) -> str | None:
    """Say how the end that should be bad is clearly the better one, if it is."""
    if isinstance(goal, GrowthGoal):
        cost = goal.cost_in(ends)
        if cost and cost.baseline > cost.candidate * (1 + max(goal.limit, NOTABLE_GROWTH[cost.name])):
            return f"is better, as {describe_cost(cost)}"
    elif ends.ratio and ends.interval and ends.interval[0] > 1.02:
        return f"is {_compared_with(first, ends.ratio)}"
    return None


def _reduce(
    oracle: Oracle, good: LabelledStack, bad: LabelledStack, progress: Progress
) -> tuple[list[Change], list[str]]:
    """Find the fewest of two stacks' differences that make the good one bad. Also returns notes."""

    def causes(changes: Sequence[Change]) -> bool:
        other = LabelledStack(", ".join(map(str, changes)), apply_changes(good.stack, changes))
        return retry_while_unsure(lambda: oracle.compare(good, other)) == Answer.BAD

    culprits = minimise(changes_between(good.stack, bad.stack), causes)
    if [each.key for each in culprits] != ["image"] or not (good.stack.image and bad.stack.image):
        return culprits, []
    try:
        runtime = oracle.loaded.spec.cluster.runtime
        inner = list(changes_between_images(good.stack.image, bad.stack.image, runtime=runtime, say=progress.say))
    except PacelineError as error:
        return culprits, [f"The images could not be looked into. {error}"]
    # Packages that were built inside an image often cannot be had from an index.
    for changes in dict.fromkeys((tuple(inner), tuple(each for each in inner if each.key != "packages"))):
        if changes and causes(changes):
            return minimise(changes, causes), []
    rest = f"`paceline stack diff {good.stack.image} {bad.stack.image}` lists the rest."
    return culprits, [f"Carrying over the image's packages, variables and flags did not cause it. {rest}"]
