"""Finds what the candidate's programs do that the baseline's did not, and how much device time that takes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paceline.explain.edits import Edits
from paceline.explain.findings.differences import describe_difference, is_other_work
from paceline.explain.findings.lead import (
    DTYPE_WORDS,
    Lead,
    Slowdown,
    before,
    duration,
    function_of,
    short_place,
    volume,
)
from paceline.explain.findings.tally import Spot, WorkChange, add_up, join, where
from paceline.explain.hlo.program import Frame, bits_of
from paceline.records.counts import count

_REMAT_WORDS = r"checkpoint|remat"
_SHARDING_WORDS = r"shard|PartitionSpec|\bP\(|mesh|gather|psum"
# Without a trace, a change counts from this share of the step's estimated cost.
_LEAST_COST = 0.02
_MOST_OPERATIONS = 5


class WorkComparison:
    """Sorts the changes by their cause. Each is taken by the first that fits, and `unchanged` is what is left.

    `slowdown` is None without a trace.
    """

    def __init__(self, changes: Sequence[WorkChange], edits: Edits, slowdown: Slowdown | None) -> None:
        self._edits, self._slowdown = edits, slowdown
        self._all = join(changes, Spot(None))
        self._left = [change for change in changes if is_other_work(change)]
        self.unchanged = [change for change in changes if not is_other_work(change)]
        self._drift = _drift(self.unchanged)

    def leads(self) -> list[Lead]:
        """List the causes that reach many lines, and then the operations, of which the weightiest come first."""
        return [*self._collectives(), *self._wider_types(), *self._recomputing(), *self._operations()]

    def narrower_types(self) -> Iterator[Lead]:
        """Yield the products that lost precision, which may explain another loss."""
        if types := _shifted_precision(self._all.candidate.flops, self._all.baseline.flops):
            new, old = types
            top = max(self._left, key=lambda change: change.candidate.flops[new] - change.baseline.flops[new])
            place = self._edits.mentioning(DTYPE_WORDS, near=top.spot.place) or self._origin(top)
            yield Lead("dtype", f"matrix products{where(top)} are now in {new} ({old} before)", place)

    def _collectives(self) -> Iterator[Lead]:
        for kind in sorted({change.spot.collective for change in self._left} - {""}):
            members = [change for change in (*self._left, *self.unchanged) if change.spot.collective == kind]
            total = join(members, Spot(None))
            sends_more = total.candidate.sent > 1.1 * total.baseline.sent + 1024
            if not (sends_more or total.grew("kernels", 1.5)):
                continue
            self._take(members)
            top = max(members, key=lambda change: change.candidate.sent - change.baseline.sent)
            old, new = total.baseline, total.candidate
            if not old.sent:
                shape = top.candidate.examples[kind].shape
                text = f"a new {kind}{where(top)}, of {shape}, moves {volume(new.sent)} a step"
            else:
                amounts = [
                    f"{volume(each.sent)} in {count(max(1, round(each.kernels)), 'call')}" for each in (new, old)
                ]
                text = f"{kind}s move {amounts[0]} a step ({amounts[1]} before), with the most growth{where(top)}"
            place = self._cause(top, _SHARDING_WORDS)
            if sends_more or self._weighs(total):
                yield self._lead("collective", text, place, total, kind)

    def _wider_types(self) -> Iterator[Lead]:
        if types := _shifted_precision(self._all.baseline.flops, self._all.candidate.flops):
            old, new = types
            products = [each for each in self._left if each.candidate.flops[new] > 1.05 * each.baseline.flops[new]]
        else:
            products = []
        arrays = [change for change in self._left if _writes_wider(change)]
        total = join([*products, *(change for change in arrays if change not in products)], Spot(None))
        if products:
            top = max(products, key=lambda change: change.candidate.flops[new] - change.baseline.flops[new])
            others = f" and on {count(len(products) - 1, 'more line')}" if len(products) > 1 else ""
            text = f"the matrix products{where(top)}{others} are now in {new} ({old} before)"
        elif arrays and self._edits.mentioning(DTYPE_WORDS) and self._weighs(total) and _writes_wider(self._all, 0.02):
            top = max(arrays, key=lambda change: change.candidate.bytes - change.baseline.bytes)
            moved = (
                f"{volume(total.candidate.bytes)} a step {before(volume(total.baseline.bytes), total.baseline.bytes)}"
            )
            text = f"arrays{where(top)} have a wider type, and move {moved}"
        else:
            return
        self._take([*products, *arrays])
        yield self._lead("dtype", text, self._cause(top, DTYPE_WORDS), total, "wider type")

    def _recomputing(self) -> Iterator[Lead]:
        if self._all.candidate.recomputed - self._all.baseline.recomputed < _LEAST_COST * self._all.baseline.cost:
            return
        members = [change for change in self._left if change.grew("recomputed", 1.1)]
        if not members:
            return
        top = max(members, key=lambda change: change.candidate.recomputed - change.baseline.recomputed)
        if self._weighs(total := join(members, Spot(None))):
            self._take(members)
            others = f" and on {count(len(members) - 1, 'more line')}" if len(members) > 1 else ""
            text = f"the work{where(top)}{others} is now done again in the backward pass"
            place = self._edits.mentioning(_REMAT_WORDS, near=top.spot.place) or self._origin(top)
            yield self._lead("operation", text, place, total, "recomputing")

    def _operations(self) -> list[Lead]:
        groups = [(join(members, top.spot), top) for members, top in self._groups()]
        groups = sorted((each for each in groups if self._weighs(each[0])), key=lambda each: -self._weight(each[0]))
        return [self._operation(*each) for each in groups[:_MOST_OPERATIONS]]

    def _groups(self) -> Iterator[tuple[list[WorkChange], WorkChange]]:
        """Yield the changes that one edit made, with the one that grew most.

        Where work has moved within a function, only the whole function's balance says anything.
        """
        by_function: dict[object, list[WorkChange]] = defaultdict(list)
        for change in self._left:
            origin = self._origin(change)
            by_function[(origin.file, origin.function) if origin else change.spot.scope.partition("/")[0]].append(
                change
            )
        for members in by_function.values():
            weights = [self._weight(change) for change in members]
            has_moved = -sum(min(weight, 0) for weight in weights) > 0.2 * sum(max(weight, 0) for weight in weights)
            by_line: dict[object, list[WorkChange]] = defaultdict(list)
            for change in members:
                by_line[None if has_moved else self._origin(change) or change.spot].append(change)
            for group in _join_neighbours(by_line):
                yield group, max(group, key=self._weight)

    def _operation(self, group: WorkChange, top: WorkChange) -> Lead:
        difference = describe_difference(group)
        place, inner = self._origin(top), top.spot.place
        if (
            place
            and inner
            and place != inner
            and self._is_outermost(place)
            and self._weight(top) > self._weight(group) / 2
        ):
            place = inner
        if place and not difference.is_new_work and not self._edits.is_edited("candidate", place):
            place = self._edits.in_function_of(place) or place
        at = where(WorkChange(top.spot, group.baseline, group.candidate), difference.label)
        if place and inner and place != inner:
            at += f" at {short_place(inner)}"
        text = difference.text.replace("{at}", at, 1)
        return self._lead("operation", text, place, group, difference.label, is_noun=difference.is_noun)

    def _lead(
        self, kind: str, text: str, place: Frame | None, change: WorkChange, name: str, *, is_noun: bool = False
    ) -> Lead:
        old = change.baseline.mean_seconds
        new = float(np.mean(change.candidate.seconds / self._drift))
        if not (self._slowdown and self._slowdown.matters(new - old)):
            return Lead(kind, text, place)
        text += f"{'' if is_noun else ', which'} takes {self._slowdown.portion(new - old)}"
        return Lead(kind, text, place, old, new, f"{short_place(place) if place else change.spot.scope} {name}".strip())

    def _origin(self, change: WorkChange) -> Frame | None:
        """Return the edited line that most of a change came through, or else its own."""
        old, new = change.baseline, change.candidate
        edits = new.edits if change.cost >= 0 else old.edits
        edit, cost = max(edits.items(), key=lambda item: item[1], default=(None, 0))
        return edit if cost >= abs(change.cost) / 2 and edit else change.spot.place

    def _cause(self, change: WorkChange, words: str) -> Frame | None:
        """Return the edited line that speaks of the matter, if there is one."""
        origin = self._origin(change)
        return self._edits.mentioning(words, near=origin) or origin

    def _is_outermost(self, edit: Frame) -> bool:
        """Tell whether nearly all work is called through an edited line, which then says little."""
        return bool(self._all.candidate.edits[edit] > 0.8 * self._all.candidate.cost)

    def _take(self, taken: Sequence[WorkChange]) -> None:
        spots = {change.spot for change in taken}
        self._left = [change for change in self._left if change.spot not in spots]
        self.unchanged = [change for change in self.unchanged if change.spot not in spots]

    def _weight(self, change: WorkChange) -> float:
        if not self._slowdown:
            return change.cost
        return float(np.mean(change.candidate.seconds / self._drift - change.baseline.seconds))

    def _weighs(self, change: WorkChange) -> bool:
        if not self._slowdown:
            return change.cost >= _LEAST_COST * self._all.baseline.cost > 0
        growth = change.candidate.seconds / self._drift - change.baseline.seconds
        return self._slowdown.matters(float(np.mean(growth))) and bool(np.mean(growth > 0) >= 0.6)


def _join_neighbours(by_line: dict[object, list[WorkChange]]) -> list[list[WorkChange]]:
    """Join the changes of lines that follow each other, as those of one edit do."""
    groups = [members for line, members in by_line.items() if not isinstance(line, Frame)]
    last = None
    for line in sorted(line for line in by_line if isinstance(line, Frame)):
        is_new = not any(change.baseline.cost for change in by_line[line])
        if last and is_new and line.line == last.line + 1:
            groups[-1] += by_line[line]
        else:
            groups.append(by_line[line])
        last = line if is_new else None
    return groups


def _drift(unchanged: Sequence[WorkChange]) -> Any:
    """Return for each turn how much slower the machine was for the candidate, by the work that both arms share."""
    timed = [each for each in unchanged if np.all(each.baseline.seconds) and np.all(each.candidate.seconds)]
    if len(timed) < 3:
        return np.ones(1)
    ratios = np.array([change.candidate.seconds / change.baseline.seconds for change in timed])
    weights = np.sqrt([change.baseline.mean_seconds for change in timed])
    order = np.argsort(ratios, axis=0)
    middle = np.argmax(np.cumsum(weights[order], axis=0) >= weights.sum() / 2, axis=0)
    turns = np.arange(ratios.shape[1])
    return np.clip(ratios[order[middle, turns], turns], 0.5, 2)


def _rank(precision: str) -> tuple[int, bool, bool]:
    return bits_of(precision), precision != "tf32", "highest" in precision


def _shifted_precision(old: Counter[str], new: Counter[str]) -> tuple[str, str] | None:
    """Return a narrower type that has lost FLOPs, and the wider one that has gained them."""
    lost, gained, least = old - new, new - old, 0.01 * old.total()
    pairs = [(narrow, wide) for narrow in lost for wide in gained if _rank(narrow) < _rank(wide)]
    best = max(pairs, key=lambda pair: min(lost[pair[0]], gained[pair[1]]), default=None)
    return best if best and min(lost[best[0]], gained[best[1]]) > least else None


def _writes_wider(change: WorkChange, share: float = 0.5) -> bool:
    """Tell whether this share of the results that had a narrow type now have a wider one."""
    lost, gained = (
        change.baseline.written - change.candidate.written,
        change.candidate.written - change.baseline.written,
    )
    return any(
        narrow < wide and lost[narrow] >= share * change.baseline.written[narrow] and gained[wide] >= lost[narrow]
        for narrow in lost
        for wide in gained
    )


def same_work_lead(unchanged: Sequence[WorkChange], slowdown: Slowdown) -> Lead | None:
    """Say that the work which both arms share is slower, if it clearly is, with the line that has most of that."""
    total = WorkChange(
        Spot(None), add_up(each.baseline for each in unchanged), add_up(each.candidate for each in unchanged)
    )
    growth = np.atleast_1d(total.candidate.seconds - total.baseline.seconds)
    if not slowdown.added or total.seconds < 0.3 * slowdown.added:
        return None
    # It must stand out from how the turns differ or, with too few of them, from any likely noise.
    noise = 3 * growth.std(ddof=1) / len(growth) ** 0.5 if len(growth) > 2 else 0.25 * total.baseline.mean_seconds
    if total.seconds < min(noise, total.baseline.mean_seconds):
        return None
    top = max(unchanged, key=lambda change: change.seconds)
    rest = total.baseline.mean_seconds - top.baseline.mean_seconds
    stands_out = (
        top.seconds > total.seconds / 2
        and top.seconds * rest >= 2 * (total.seconds - top.seconds) * top.baseline.mean_seconds
    )
    change = top if stands_out else total
    old, new = change.baseline.mean_seconds, change.candidate.mean_seconds
    times = f"{duration(new)} a step {before(duration(old), old)}"
    if not stands_out:
        return Lead("operation", f"the same operations take {times}", None, old, new, "the same operations")
    [(label, _)] = (top.candidate.label_seconds - top.baseline.label_seconds).most_common(1)
    kind, place = "collective" if top.spot.collective else "operation", top.spot.place
    name = f"{short_place(place) if place else top.spot.scope} {label}".strip()
    subject = f"the same {label}" if top.baseline.examples else f"`{label}`"
    return Lead(kind, f"{subject}{where(top, label)} takes {times}", place, old, new, name)


def longer_program(changes: Sequence[WorkChange], edits: Edits) -> Iterator[Lead]:
    """Say from where the instructions come that the candidate has more to compile."""
    total = join(changes, Spot(None))
    if not total.grew("instructions", 1.25):
        return
    by_origin: dict[Frame | None, list[WorkChange]] = defaultdict(list)
    for change in changes:
        edit = max(change.candidate.edits.items(), key=lambda item: item[1], default=(None, 0))[0]
        by_origin[edit or change.spot.place].append(change)
    groups = [join(members, Spot(place)) for place, members in by_origin.items()]
    top = max(groups, key=lambda group: group.candidate.instructions - group.baseline.instructions)
    text = (
        f"the step has {total.candidate.instructions:,} operations to compile ({total.baseline.instructions:,} before)"
    )
    if total.baseline.runs >= 2 * total.candidate.runs:
        text += ", as a loop is unrolled"
        place = edits.mentioning(r"scan|unroll|fori|\bfor\b", near=top.spot.place) or top.spot.place
    else:
        place = top.spot.place
        text += f", with the most growth in {function_of(place)}" if place else ""
    yield Lead("compile", text, place)
