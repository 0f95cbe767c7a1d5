"""Compares the work of the arms' steps by the shapes of their arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paceline.agent.protocol import FunctionCalls

Shapes = Sequence[Sequence[int]]
_SHOWN = 3


class StepWork(NamedTuple):
    """The samples in a step of each arm, in the size of the baseline's, and how their arguments differ."""

    # None if the arms are held to the same work and loss all the same.
    baseline: float | None
    candidate: float | None
    remark: str


def compare_work(baseline: FunctionCalls, candidate: FunctionCalls) -> StepWork | None:
    """Return each arm's work, or None if nothing shows that it differs."""
    before, after = _only_in(baseline, candidate), _only_in(candidate, baseline)
    # Batches that vary, as buckets of lengths do, were only seen at some calls.
    if baseline["varies"] or candidate["varies"]:
        before = after = []
    same_state = baseline["state_shapes"] == candidate["state_shapes"]
    losses = baseline["loss_size"], candidate["loss_size"]
    differences, ratio = [], 1.0
    if before or after:
        differences.append(f"the batch has {_words(before)} in the baseline and {_words(after)} in the candidate")
    if not same_state:
        differences.append("the state that the step updates has other shapes")
    if before and after and not _is_a_table(baseline, candidate):
        # Another model may have wider features, which are no more samples.
        ratio = _size(after[0], rows=not same_state) / _size(before[0], rows=not same_state)
    elif min(losses) > 1 and losses[0] != losses[1]:  # as a scan over more steps returns
        differences.append(f"a call returns {losses[0]} losses in the baseline and {losses[1]} in the candidate")
        ratio = losses[1] / losses[0]
    if not differences:
        return _same_batches(baseline, candidate)
    shapes = before or baseline["batch_shapes"]
    samples = (shapes[0][0] if shapes else 1) or 1
    share = "as much work as" if ratio == 1 else f"{ratio:.4g} times the work of"
    remark = (
        f"The arms' argument shapes differ: {'; '.join(differences)}. A step of the candidate counts as {share} one of "
        "the baseline, samples/s is compared, and the loss need only be sane."
    )
    return StepWork(samples, samples * ratio, remark)


def _same_batches(baseline: FunctionCalls, candidate: FunctionCalls) -> StepWork | None:
    """Tell of more or fewer arrays of the same shapes, as with another optimizer, which leave a step one step."""
    if baseline["state_size"] == candidate["state_size"] or baseline["varies"] or candidate["varies"]:
        return None
    remark = (
        f"The arms' argument shapes differ: the step updates {baseline['state_size']:,} values in the baseline and "
        f"{candidate['state_size']:,} in the candidate. Their batches are alike, so steps/s is compared."
    )
    return StepWork(None, None, remark)


def _only_in(function: FunctionCalls, other: FunctionCalls) -> list[list[int]]:
    return [shape for shape in function["batch_shapes"] if shape not in other["batch_shapes"]]


def _is_a_table(baseline: FunctionCalls, candidate: FunctionCalls) -> bool:
    """Tell whether what differs is a data set that stays on the device, of which a step takes a fixed part."""
    before, after = baseline["flops"], candidate["flops"]
    same_flops = bool(before and after and math.isclose(before, after, rel_tol=0.01))
    return baseline["resident"] and candidate["resident"] and same_flops


def _size(shape: Sequence[int], *, rows: bool) -> int:
    return math.prod(shape[:-1] if rows and len(shape) > 1 else shape) or 1


def _words(shapes: Shapes) -> str:
    return " and ".join(str(list(shape)) for shape in shapes[:_SHOWN]) or "nothing more"
