"""Finds what the candidate's programs do that the baseline's did not, and how much device time that takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from paceline.explain.edits import Edits
from paceline.explain.findings.differences import describe_difference, is_other_work
from paceline.explain.findings.lead import DTYPE_WORDS, Lead, Slowdown, before, short_place, volume
from paceline.explain.findings.precision import shifted_precision, writes_wider
from paceline.explain.findings.same_work import drift_of
from paceline.explain.findings.tally import Spot, WorkChange, join, where
from paceline.explain.hlo.program import Frame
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
        self._drift = drift_of(self.unchanged)

    def leads(self) -> list[Lead]:
        """List the causes that reach many lines, and then the operations, of which the weightiest come first."""
        return [*self._wider_types(), *self._collectives(), *self._recomputing(), *self._operations()]

    def leave_out_eager(self) -> None:
        """Leave operations outside `jit` to the samples of the host, which know their lines better."""
        self._take([change for change in self._left if change.spot.is_eager])

    def narrower_types(self) -> Iterator[Lead]:
        """Yield the products that lost precision, which may explain another loss."""
        if types := shifted_precision(self._all.candidate.flops, self._all.baseline.flops):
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
        if types := shifted_precision(self._all.baseline.flops, self._all.candidate.flops):
            old, new = types
            products = [each for each in self._left if each.candidate.flops[new] > 1.05 * each.baseline.flops[new]]
        else:
            products = []
        arrays = [change for change in self._left if writes_wider(change) and not change.spot.collective]
        total = join([*products, *(change for change in arrays if change not in products)], Spot(None))
        if products:
            top = max(products, key=lambda change: change.candidate.flops[new] - change.baseline.flops[new])
            others = f" and on {count(len(products) - 1, 'more line')}" if len(products) > 1 else ""
            text = f"the matrix products{where(top)}{others} are now in {new} ({old} before)"
        elif arrays and self._edits.mentioning(DTYPE_WORDS) and self._weighs(total) and writes_wider(self._all, 0.02):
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
            function = (origin.file, origin.function) if origin else change.spot.scope.partition("/")[0]
            by_function[function].append(change)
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
        if place and self._is_outermost(place) and self._weight(top) > self._weight(group) / 2:
            place = inner or place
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
        mention = self._edits.mentioning(words, near=origin)
        if origin and mention and self._edits.is_edited("candidate", origin) and mention.function != origin.function:
            return origin
        return mention or origin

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
