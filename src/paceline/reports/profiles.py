"""A profile, or the difference between two, as tables."""

from collections.abc import Iterator, Sequence

from paceline.records.profile import PART_NAMES, Profile, ProfileDifference, Shift
from paceline.reports import wording
from paceline.reports.tables import Table

_MAX_ROWS = 10


def profile_headline(found: Profile | ProfileDifference) -> str:
    """Say how long a step takes, or what changed most between two profiles."""
    if isinstance(found, ProfileDifference):
        return found.sentence
    headline = f"A step takes {wording.seconds(found.step_seconds)}, over {wording.count(found.steps, 'step')}."
    if len(found.ranks) > 1:
        headline += f" The slowest of {len(found.ranks)} ranks is {found.slowest_rank}."
    return headline


def profile_tables(found: Profile | ProfileDifference) -> Iterator[Table]:
    """Yield the tables of parts and operations and, for a profile of several ranks, of those."""
    if isinstance(found, ProfileDifference):
        yield _shifts_table("Part", found.parts)
        yield _shifts_table("Operation", found.operations[:_MAX_ROWS])
        return

    def row(name: str, seconds: float) -> tuple[str, ...]:
        return name, _ms(seconds), f"{seconds / found.step_seconds:.1%}"

    figures = ("ms", "Share")
    parts = [row(name, found.parts[part]) for part, name in PART_NAMES.items()]
    yield Table(("Part", *figures), [*parts, row("(hidden communication)", found.hidden_communication)], figures)
    operations = [(*row(op.name, op.seconds), PART_NAMES[op.part]) for op in found.operations[:_MAX_ROWS]]
    yield Table(("Operation", *figures, "Part"), operations, figures)
    if len(found.ranks) > 1:
        ranks = sorted(found.ranks, key=lambda rank: rank.parts["exposed_communication"])[:_MAX_ROWS]
        columns = tuple(PART_NAMES.values())
        yield Table(("Rank, in ms", *columns), [(each.rank, *map(_ms, each.parts.values())) for each in ranks], columns)


def _shifts_table(heading: str, shifts: Sequence[Shift]) -> Table:
    figures = ("Baseline ms", "Candidate ms", "Change")
    rows = [(each.name, _ms(each.baseline), _ms(each.candidate), _ms(each.seconds, "+")) for each in shifts]
    return Table((heading, *figures), rows, figures)


def _ms(seconds: float, sign: str = "") -> str:
    return f"{1000 * seconds:{sign},.2f}"
