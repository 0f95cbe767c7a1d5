"""Verdicts that need no statistics: crashes, hangs, wrong answers and unsound evidence."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paceline.records.base import ARMS
from paceline.records.counts import count
from paceline.records.launch import Launch
from paceline.records.phrases import first_few
from paceline.records.result import Cause, GateResult
from paceline.records.steps import by_measure
from paceline.stats.loss import first_non_finite
from paceline.stats.pair import sample_variance
from paceline.stats.steady import median_of, scored_steps
from paceline.stats.work import HALF_DIGIT, find_work
from paceline.verdict.failures import blames_cluster, describe_failure, diagnosis_of, is_failure, losses
from paceline.verdict.measures import timed_sizes
from paceline.verdict.results import invalid, regression, untrusted

MIN_STEADY_STEPS = 3
_DECLARE = "If that is meant, declare it: in the candidate's `options`, or for logs with --different-work."
_COLLECTIVE_WORK = {"operation": "operation", "dtype": "data type", "reduction": "reduction", "ranks": "number of GPUs"}
_MISSING_LOGS = "Give every node's log or, if the jobs are meant to differ in size, pass --different-work."


def check_validity(launches: Sequence[Launch], *, same_work: bool, same_length: bool) -> GateResult | None:
    """Return a final verdict, or None if timing may decide. The candidate is blamed only once the baseline has run."""
    for launch in filter(is_failure, launches):
        diagnosis = diagnosis_of(launch)
        if blames_cluster(launch):
            return invalid("a node or the cluster failed", describe_failure(launch), diagnosis=diagnosis)
        if launch.arm == "baseline" and not launch.took_turns:
            return invalid("the baseline failed", describe_failure(launch), diagnosis=diagnosis)

    baseline, candidate = ([launch for launch in launches if launch.arm == arm] for arm in ARMS)
    if wrong := _wrong_answer(baseline):
        return invalid("the baseline's answer is wrong", wrong)
    if problems := [problem for launch in baseline for problem in _problems(launch)]:
        return untrusted("the baseline's measurement cannot be trusted", problems)

    reference = next((launch for launch in baseline if not launch.failure), None)
    if wrong := _wrong_answer(candidate):
        return regression(Cause.LOSS, "the candidate's answer is wrong", wrong) if reference else None
    if reference and (recurring := _recurring_failure(candidate)):
        return recurring

    problems = [problem for launch in candidate for problem in _problems(launch)]
    for launch in launches:
        if reference and launch is not reference and not launch.failure and not _problems(launch):
            same_arm = launch.arm == "baseline"
            problems += _undeclared_differences(reference, launch, same_work or same_arm, same_length or same_arm)
    return untrusted("the measurement cannot be trusted", problems) if problems else None


def changed_versions(launches: Sequence[Launch]) -> str | None:
    """Describe the first package whose version changed between two launches of one arm."""
    first: dict[tuple[str, str], str] = {}
    for launch in launches:
        for name, version in launch.evidence[0].versions.items():
            if (before := first.setdefault((launch.arm, name), version)) != version:
                return f"The {launch.arm} had {name} {before}, and has {version} in {launch.name}. Start a new run."
    return None


def _recurring_failure(candidate: Sequence[Launch]) -> GateResult | None:
    """Return a regression if the candidate failed more than once, the last time with the nodes to itself."""
    failed = list(filter(is_failure, candidate))
    if len(failed) < 2 or failed[-1].took_turns:
        return None
    last = failed[-1].failure
    assert last
    reasons = (*map(describe_failure, failed), "It recurred with the candidate alone, and the baseline ran to its end.")
    if last.kind == "hang":
        return regression(Cause.HANG, "the candidate hangs", *reasons, diagnosis=last.diagnosis)
    return regression(Cause.CRASH, "the candidate crashes", *reasons, diagnosis=last.diagnosis)


def _wrong_answer(launches: Sequence[Launch]) -> str | None:
    """Describe the first loss that is not finite, or the first collective with wrong values."""
    for launch in launches:
        curve = losses(launch)
        if (step := first_non_finite(curve)) is not None:
            value = "NaN" if math.isnan(curve[step]) else "infinite"
            return f"The {launch.arm}'s loss is {value} at step {step} of {launch.name}."
        for name, cycles in by_measure(launch.sizes).items():
            if size := next((size for size in cycles if size.wrong), None):
                return f"The {launch.arm} got {size.wrong} values wrong at {name} in {launch.name}."
    return None


def _problems(launch: Launch) -> tuple[str, ...]:
    """List why one launch's numbers cannot be trusted."""
    steady = len(launch.steps) - len(launch.dropped)
    if launch.problems or launch.failure or launch.sizes or not launch.needs_steps or steady >= MIN_STEADY_STEPS:
        return launch.problems
    return (
        f"The {launch.arm} has {steady} steady steps of {len(launch.steps)} in {launch.name}, and a verdict "
        f"needs at least {MIN_STEADY_STEPS}. Run 30 steps or more.",
    )


def _undeclared_differences(reference: Launch, launch: Launch, same_work: bool, same_length: bool) -> Iterator[str]:
    """Yield the ways in which a launch did other work than the baseline's first, though nothing says that it should."""
    first, other = f"the baseline ({reference.name})", f"the {launch.arm} ({launch.name})"
    yield from _other_collectives(reference, launch, same_work)
    if same_work and (lacking := _reported_names(reference) - _reported_names(launch)):
        yield f"Figures are missing from {other}: only {first} reports {first_few(sorted(lacking), 3)}. {_DECLARE}"
    if same_length and reference.lengthened == launch.lengthened and len(reference.steps) != len(launch.steps):
        yield _missing_steps(reference, launch)
    if losses(reference) and not losses(launch):
        yield f"There is no evidence that {other} computes the right answer: unlike {first}, it logs no loss."
    devices = [_devices(each) for each in (reference, launch)]
    if all(devices) and devices[0] != devices[1]:
        yield f"The devices differ: {first} ran on {devices[0]} and {other} on {devices[1]}."
    elif all(joined := [_joined_devices(each) for each in (reference, launch)]) and joined[0] != joined[1]:
        yield (
            f"The ranks joined differently: a process of {first} saw {count(joined[0], 'device')} in all, and one of "
            f"{other} {joined[1]}. Look for a missing jax.distributed.initialize()."
        )
    ranks = [each.logging_ranks for each in (reference, launch)]
    # In a gate the arms have the same nodes, whatever their work.
    if all(ranks) and ranks[0] != ranks[1] and (same_work or launch.evidence):
        remedy = "Each rank that logs in one arm must in the other." if launch.evidence else _MISSING_LOGS
        ours, theirs = (count(each or 0, "rank") for each in ranks)
        yield f"The ranks differ: {first} has steps from {ours}, and {other} from {theirs}. {remedy}"
    if not same_work:
        return
    batches = [median_of(step.batch for step in each.steps) for each in (reference, launch)]
    if batches[0] and batches[1] and abs(batches[1] / batches[0] - 1) > 0.02:
        yield f"The work differs: a step's batch is {batches[0]:g} in {first} and {batches[1]:g} in {other}. {_DECLARE}"
        return
    before, after = _tokens_per_step(reference), _tokens_per_step(launch)
    if not (before and after):
        return
    if abs(after.mean - before.mean) > 0.02 * before.mean + before.chance + before.rounding + after.rounding:
        tokens = f"about {before.mean:.0f} tokens per device in {first} and {after.mean:.0f}"
        yield f"The work differs: a step has {tokens} in {other}. {_DECLARE}"


def _other_collectives(reference: Launch, launch: Launch, same_work: bool) -> Iterator[str]:
    """Yield how the collective tests of two launches differ in their sizes, operations, types or ranks."""
    first, other = f"the baseline ({reference.name})", f"the {launch.arm} ({launch.name})"
    before, after = timed_sizes(reference), timed_sizes(launch)
    if before.keys() != after.keys():
        lacking = [name for name in before if name not in after]
        names = lacking or [name for name in after if name not in before]
        yield (
            f"The message sizes differ between {first} and {other}: "
            f"only the {'former' if lacking else 'latter'} has {first_few(names, 3)}."
        )
        return
    if not same_work:
        return
    for name, (size, *_) in before.items():
        for field, label in _COLLECTIVE_WORK.items():
            values = getattr(size, field), getattr(after[name][0], field)
            if all(values) and values[0] != values[1]:
                yield f"The work differs: the {label} is {values[0]} in {first} and {values[1]} in {other}. {_DECLARE}"
                return


def _reported_names(launch: Launch) -> set[str]:
    """Name the figures that a launch reported about its whole run, if those are judged."""
    is_judged = launch.timing and launch.timing.whole
    return {name for figures in launch.reported.values() for name in figures} if is_judged else set()


def _missing_steps(reference: Launch, launch: Launch) -> str:
    first, other = f"the baseline ({reference.name})", f"the {launch.arm} ({launch.name})"
    if not (launch.timing and launch.timing.function):
        return f"Steps are missing: {first} logged {len(reference.steps)} and {other} {len(launch.steps)}."
    before, after = (each.steps[-1].step for each in (reference, launch))
    return (
        f"Steps are missing: {first} was timed for {before:,} and {other} for {after:,}, as one ended sooner. If that "
        f"is meant, and a step is the same work in both, compare the first ones: --set gate.steps={min(before, after)}"
    )


def _devices(launch: Launch) -> str | None:
    kinds = [device for evidence in launch.evidence for device in evidence.devices]
    whole = all(evidence.devices for evidence in launch.evidence)
    return f"{len(kinds)} x {'/'.join(sorted(set(kinds)))}" if kinds and whole else None


def _joined_devices(launch: Launch) -> int:
    """Return the fewest devices that any rank's JAX saw across all processes, or 0 if none told."""
    return min((each.global_devices for each in launch.evidence if each.global_devices), default=0)


class _Tokens(NamedTuple):
    """A step's mean tokens, and by how many the rounding of its seconds, or other batches, may move that."""

    mean: float
    rounding: float
    chance: float


def _tokens_per_step(launch: Launch) -> _Tokens | None:
    steps = scored_steps(launch.steps, launch.dropped)
    if not (work := find_work(steps)):
        return None
    each = list(work.varying.values())
    chance = 4 * math.sqrt(2 * sample_variance(each) / len(each)) if each else 0
    return _Tokens(work.mean, HALF_DIGIT * (median_of(step.tokens_per_s_per_device for step in steps) or 0), chance)
