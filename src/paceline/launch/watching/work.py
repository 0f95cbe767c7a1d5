"""Compares the work of the arms' steps by the shapes of their arguments. In doubt, the candidate gets no credit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paceline.agent.watch.messages import FunctionCalls

Shape = Sequence[int]
_SHOWN = 3


class StepWork(NamedTuple):
    """The samples in a step of each arm, in the size of the baseline's, and how their steps differ."""

    # None if the arms are held to the same work and loss all the same.
    baseline: float | None
    candidate: float | None
    remark: str


def compare_work(baseline: FunctionCalls, candidate: FunctionCalls) -> StepWork | None:
    """Return each arm's work, or None if nothing shows that their steps differ."""
    before, after = _differing_batches(baseline, candidate)
    same_state = baseline["state_shapes"] == candidate["state_shapes"]
    differences, ratio = [], None
    if before or after:
        differences.append(f"the baseline has {_words(before)} where the candidate has {_words(after)}")
    if not same_state:
        differences.append("the state that the step updates has other shapes")
    elif baseline["state_size"] != candidate["state_size"] and not (_varies(baseline) or _varies(candidate)):
        differences.append(f"the step updates {candidate['state_size']:,} values, not {baseline['state_size']:,}")
    subject = "argument shapes" if differences else "steps"
    if before and after and _is_other_work(baseline, candidate, before[0], after[0]):
        # Another model may have wider features, which are no more samples.
        ratio = _size(after[0], rows=not same_state) / _size(before[0], rows=not same_state)
    elif scanned := _other_scan(baseline, candidate):
        differences.append(scanned[0])
        ratio = scanned[1]
    if not differences:
        return None
    opening = f"The arms' {subject} differ: {'; '.join(differences)}."
    if ratio is None and same_state:
        return StepWork(None, None, f"{opening} A step counts as the same work in both, and steps/s is compared.")
    samples = next((shape[0] for shape in (*before, *baseline["batch_shapes"]) if shape), 1) or 1
    remark = (
        f"{opening} A step of the candidate counts as {ratio or 1:.4g} of the baseline's, samples/s is compared, and "
        "the loss need only be sane."
    )
    return StepWork(samples, samples * (ratio or 1), remark)


def _varies(function: FunctionCalls) -> bool:
    return len(function["seen_shapes"]) > 1


def _differing_batches(baseline: FunctionCalls, candidate: FunctionCalls) -> tuple[list[Shape], list[Shape]]:
    """List the shapes that only the baseline's batch has, and those that only the candidate's has."""
    arms: list[Sequence[Shape]] = [baseline["batch_shapes"], candidate["batch_shapes"]]
    if _varies(baseline) or _varies(candidate):
        arms = _fixed_parts(baseline["seen_shapes"], candidate["seen_shapes"])
    before, after = arms
    return [each for each in before if each not in after], [each for each in after if each not in before]


def _fixed_parts(*arms: Sequence[Shape]) -> list[Sequence[Shape]]:
    """Reduce batches that vary, as buckets of lengths do, to the axes that do not."""
    ranks = {len(shape) for shapes in arms for shape in shapes}
    if len(ranks) != 1:
        return [[], []]
    axes = range(ranks.pop())
    varying = {axis for axis in axes for shapes in arms if len({shape[axis] for shape in shapes}) > 1}
    if varying == {0}:  # An epoch's last batch is smaller.
        return [[max(map(list, shapes))] for shapes in arms]
    return [[[shapes[0][axis] for axis in axes if axis not in varying]] for shapes in arms]


def _is_other_work(baseline: FunctionCalls, candidate: FunctionCalls, before: Shape, after: Shape) -> bool:
    """Tell whether the largest shapes that differ are more or fewer samples, and not another form of the same."""
    # A data set that stays on the device, of which a step takes a fixed part.
    if baseline["resident"] and candidate["resident"] and _is_near(_flops_ratio(baseline, candidate), 1):
        return False
    smaller, larger = sorted((list(before), list(after)), key=len)
    # The same samples with more features, as labels are when they are made one-hot.
    if len(smaller) < len(larger) and larger[: len(smaller)] == smaller and larger[-len(smaller) :] != smaller:
        return False
    # A lesser part of a batch whose main part is as it was.
    shared = (shape for shape in baseline["batch_shapes"] if shape in candidate["batch_shapes"])
    least = min(math.prod(before), math.prod(after))
    return not any(shape[:1] == before[:1] == after[:1] and math.prod(shape) >= least for shape in shared)


def _other_scan(baseline: FunctionCalls, candidate: FunctionCalls) -> tuple[str, float | None] | None:
    """Describe a call that makes another number of training steps from the same arguments, and give their ratio."""
    before, after = baseline["loss_size"], candidate["loss_size"]
    if min(before, after) > 1 and before != after:
        return f"a call returns {before} losses in the baseline and {after} in the candidate", after / before
    before, after = baseline["gradients"], candidate["gradients"]
    if min(before, after) < 2 or before == after:
        return None
    words = f"a call takes {before} gradients in the baseline and {after} in the candidate"
    # XLA counts a loop's body once. More gradients may be waste, and fewer may each be of a larger part of the batch.
    if after > before or _is_near(_flops_ratio(baseline, candidate), before / after):
        return words, None
    return words, after / before


def _flops_ratio(baseline: FunctionCalls, candidate: FunctionCalls) -> float | None:
    return candidate["flops"] / baseline["flops"] if baseline["flops"] and candidate["flops"] else None


def _is_near(ratio: float | None, expected: float) -> bool:
    return ratio is not None and abs(math.log(ratio / expected)) <= max(0.01, abs(math.log(expected)) / 3)


def _size(shape: Shape, *, rows: bool) -> int:
    return math.prod(shape[:-1] if rows and len(shape) > 1 else shape) or 1


def _words(shapes: Sequence[Shape]) -> str:
    return " and ".join(str(list(shape)) for shape in shapes[:_SHOWN]) or "no such argument"
