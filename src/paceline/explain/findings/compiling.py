"""Finds why the candidate's step takes longer to compile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from paceline.explain.edits import Edits
from paceline.explain.findings.lead import Lead, function_of
from paceline.explain.findings.tally import Spot, WorkChange, join
from paceline.explain.hlo.program import Frame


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
