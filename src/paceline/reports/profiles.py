"""A profile, or the difference between two profiles or two compiled programs, as tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich.console import RenderableType

from paceline.records.profile import PART_NAMES, Operation, Profile, ProfileDifference, ProgramDifference, Shift
from paceline.reports import wording
from paceline.reports.findings import lead_with
from paceline.reports.tables import Table, portions_table
from paceline.reports.terminal import tables_summary

_MAX_ROWS = 10
_WAITS = "Waiting for"


def profile_summary(
    found: Profile | ProfileDifference | ProgramDifference, closing_lines: Iterable[str]
) -> RenderableType:
    """Summarise what `paceline profile` found: its headline, findings, tables and notes, and then these lines."""
    if isinstance(found, Profile):
        return tables_summary(_headline(found), profile_tables(found), closing_lines)
    tables = list(profile_tables(found)) if isinstance(found, ProfileDifference) else []
    if found.explanation:
        tables.append(portions_table("Memory at the peak", found.explanation.peak, wording.memory))
    lead = lead_with(found.findings, found.explanation)
    return tables_summary(found.sentence, tables, [*found.notes, *closing_lines], lead)


def _headline(found: Profile) -> str:
    headline = f"A step takes {wording.seconds(found.step_seconds)}, over {wording.count(found.steps, 'step')}."
    if len(found.ranks) > 1:
        headline += f" The slowest of {len(found.ranks)} ranks is {found.slowest_rank}."
    return headline


def profile_tables(found: Profile | ProfileDifference) -> Iterator[Table]:
    """Yield the tables of parts, operations and waits and, for a profile of several ranks, of those."""
    if isinstance(found, ProfileDifference):
        baseline, candidate = found.baseline, found.candidate
        yield _shifts_table("Part", found.parts)
        operations = _shifts_table("Operation", found.operations[:_MAX_ROWS])
        yield _with_places(operations, [*candidate.operations, *baseline.operations])
        waits = _shifts_table(_WAITS, _wait_shifts(baseline, candidate)[:_MAX_ROWS])
        yield _with_places(waits, [*candidate.waits, *baseline.waits])
        return

    def row(name: str, seconds: float) -> tuple[str, ...]:
        return name, _ms(seconds), f"{seconds / found.step_seconds:.1%}"

    figures = ("ms", "Share")
    parts = [row(name, found.parts[part]) for part, name in PART_NAMES.items()]
    yield Table(("Part", *figures), [*parts, row("(hidden communication)", found.hidden_communication)], figures)
    longest = [(*row(op.name, op.seconds), PART_NAMES[op.part]) for op in found.operations[:_MAX_ROWS]]
    yield _with_places(Table(("Operation", *figures, "Part"), longest, figures), found.operations)
    waited = [row(wait.name, wait.seconds) for wait in found.waits[:_MAX_ROWS]]
    yield _with_places(Table((_WAITS, *figures), waited, figures), found.waits)
    if len(found.ranks) > 1:
        ranks = sorted(found.ranks, key=lambda rank: rank.parts["exposed_communication"])[:_MAX_ROWS]
        columns = tuple(PART_NAMES.values())
        yield Table(("Rank, in ms", *columns), [(each.rank, *map(_ms, each.parts.values())) for each in ranks], columns)


def _wait_shifts(baseline: Profile, candidate: Profile) -> list[Shift]:
    """Compare the waits by name, since lines move between commits. The one that changed most comes first."""

    def total(profile: Profile, name: str) -> float:
        return sum(wait.seconds for wait in profile.waits if wait.name == name)

    names = dict.fromkeys(wait.name for wait in (*candidate.waits, *baseline.waits))
    shifts = [Shift(name=n, part="idle", baseline=total(baseline, n), candidate=total(candidate, n)) for n in names]
    return sorted(shifts, key=lambda shift: -abs(shift.seconds))


def _with_places(table: Table, operations: Sequence[Operation]) -> Table:
    """Add a column of places, if any is known. Rows of one name take the places of that name in order."""
    left = list(operations)
    rows = []
    for row in table.rows:
        place = ""
        if operation := next((each for each in left if each.name == row[0]), None):
            left.remove(operation)
            place = wording.place(operation.file, operation.line)
        rows.append((*row, place))
    return replace(table, columns=(*table.columns, "Place"), rows=rows) if any(row[-1] for row in rows) else table


def _shifts_table(heading: str, shifts: Sequence[Shift]) -> Table:
    figures = ("Baseline ms", "Candidate ms", "Change")
    rows = [(each.name, _ms(each.baseline), _ms(each.candidate), _ms(each.seconds, "+")) for each in shifts]
    return Table((heading, *figures), rows, figures)


def _ms(seconds: float, sign: str = "") -> str:
    return f"{1000 * seconds:{sign},.2f}"
