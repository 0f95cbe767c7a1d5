"""Tells whether the work of some lines has changed, and says how in words."""

import re
from typing import NamedTuple

from paceline.explain.classify import is_attention_kernel
from paceline.explain.findings.lead import before, volume
from paceline.explain.findings.tally import Tally, WorkChange
from paceline.explain.hlo.kernels import BYTES_PER_ADDITION, COPY, LAYOUT_CHANGE, LOOP
from paceline.records.phrases import size

# Custom calls that are no kernels.
_BOOKKEEPING = re.compile(r"AllocateBuffer|Nop|Sharding|annotate", re.I)


class WorkDifference(NamedTuple):
    # It has `{at}` where the place goes.
    text: str
    # Of the operation that grew most.
    label: str
    # Whether there is more to compute, and not the same done less well.
    is_new_work: bool = True
    # Whether the text is a noun, to which a verb may be added.
    is_noun: bool = False


def is_other_work(change: WorkChange) -> bool:
    old, new = change.baseline, change.candidate
    if not (old.cost or new.cost):  # Only their names are known.
        return not (old.examples and new.examples)
    # XLA may only have learnt a loop's length.
    if old.guessed and not new.guessed and old.examples.keys() >= new.examples.keys():
        return False
    amounts = ((old.cost, new.cost), (old.bytes, new.bytes), (old.sent, new.sent), (old.runs, new.runs))
    has_other_kinds = _libraries(old) != _libraries(new) or old.flops.keys() != new.flops.keys()
    has_new_label = any(cost > 0.02 * new.cost and label not in old.labels for label, cost in new.labels.items())
    return has_other_kinds or has_new_label or any(abs(a - b) > 0.08 * max(a, b) for a, b in amounts)


def describe_difference(change: WorkChange) -> WorkDifference:
    old, new = change.baseline, change.candidate
    growth = (new.label_seconds - old.label_seconds) or (new.labels - old.labels) or new.labels
    label = max(growth, key=growth.__getitem__, default="operation")
    name = _name(label, new)
    shape = new.examples[label].shape if label in new.examples else None
    of_shape = f" of {shape}" if shape and shape.dims else ""
    if lost := sorted(_libraries(old) - _libraries(new), key=lambda each: -old.labels[each]):
        if is_attention_kernel(lost[0]) and not any(map(is_attention_kernel, _libraries(new))):
            return WorkDifference(f"the attention{{at}} no longer uses the fused kernel `{lost[0]}`", "attention")
        if old.labels[lost[0]] > old.cost / 2:
            return WorkDifference(f"the work{{at}} no longer goes to the library's `{lost[0]}`", label)
    if old.runs and new.runs > 1.5 * old.runs and new.runs >= 2:
        return WorkDifference(f"the work{{at}} runs {size(new.runs)} times a step ({size(old.runs)} before)", LOOP)
    if label in (COPY, LAYOUT_CHANGE):
        often = f" that runs {size(new.runs)} times a step" if new.runs >= 2 else ""
        text = f"a {'further' if label in old.examples else 'new'} {label}{of_shape}{{at}}{often}"
        return WorkDifference(text, label, is_new_work=False, is_noun=True)
    old_work, new_work = (_computing(each) for each in (old, new))
    if old_work and new_work < 1.3 * old_work:
        if change.grew("bytes", 1.15):
            moved = f"{volume(new.bytes)} a step {before(volume(old.bytes), old.bytes)}"
            text = f"the operations{{at}} are less fused, and move {moved}"
            return WorkDifference(text, "less fused", is_new_work=False)
        return WorkDifference(f"the {name}{{at}} is compiled in another way", label, is_new_work=False)
    if label not in old.examples:
        return WorkDifference(f"a new {name}{of_shape}{{at}}", label, is_noun=True)
    old_shape = old.examples[label].shape
    if shape and old_shape and shape.elements > 1.2 * old_shape.elements:
        return WorkDifference(f"the {name}{{at}} has grown from {old_shape} to {shape}", label)
    if new.flops.total() > 1.2 * old.flops.total() > 0:
        return WorkDifference(
            f"the products{{at}} have {size(new.flops.total() / old.flops.total())} times the FLOPs", label
        )
    return WorkDifference(
        f"there is {size(new_work / max(old_work, 1))} times the work{{at}}, most of all {name}", label
    )


def _computing(tally: Tally) -> float:
    """Return the part of the cost that is not for moving bytes."""
    return tally.cost - tally.bytes / BYTES_PER_ADDITION


def _libraries(tally: Tally) -> set[str]:
    return {label for label, op in tally.examples.items() if op.is_library and not _BOOKKEEPING.search(label)}


def _name(label: str, tally: Tally) -> str:
    """Name an operation. The plain words for XLA's are left as they are, and all else is marked as code."""
    op = tally.examples.get(label)
    if re.search("python.*callback", label):
        return "callback into Python"
    if op and (op.is_library or not op.cost):
        return f"call of `{label}`"
    return label if " " in label or label in ("sort", "gather", "scatter", "convolution", LOOP) else f"`{label}`"
