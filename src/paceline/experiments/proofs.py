"""Whether a gate's launches had the stacks that they were meant to, for every kind of gate."""

from collections.abc import Mapping, Sequence

from paceline.launch.sources.proof import source_statements
from paceline.records.base import Arm
from paceline.records.errors import InputError
from paceline.records.launch import Launch
from paceline.records.result import GateResult
from paceline.records.stack import PreparedStack
from paceline.stacks.swap import prove
from paceline.store.folder import RunFolder
from paceline.verdict.results import invalid
from paceline.verdict.validity import changed_versions

Stacks = Mapping[Arm, PreparedStack]


def check_swaps(stacks: Stacks, launches: Sequence[Launch]) -> GateResult | None:
    """Return a verdict if these launches, which are of both arms, did not load their swapped libraries."""
    problems = prove(stacks, launches).problems
    return invalid("the swap is not proven", *problems) if problems else None


def check_same_stacks(folder: RunFolder, stacks: Stacks) -> None:
    """Raise InputError if any of these stacks is not what the run's earlier launches ran on, as far as it is known."""
    measured = folder.manifest().stacks if folder.launch_count() else {}
    for arm in filter(measured.get, stacks):
        if (old := measured[arm].identity) and (new := stacks[arm].identity) and old != new:
            raise InputError(
                f"The {arm} was {old}, and now is {new}. Its earlier pairs measured something else: start a new run."
            )


def check_resumed_versions(launches: Sequence[Launch]) -> GateResult | None:
    """Return a verdict if a package changed between the finished launches of a resumed gate."""
    changed = changed_versions([launch for launch in launches if not launch.failure])
    return invalid("a stack changed while the run was interrupted", changed) if changed else None


def proof_notes(stacks: Stacks, launches: Sequence[Launch]) -> list[str]:
    """State which libraries and sources these launches were shown to have."""
    return [*prove(stacks, launches).statements, *source_statements(stacks, launches)]
