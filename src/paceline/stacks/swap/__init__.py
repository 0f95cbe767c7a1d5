"""Putting a build of a library in place of the stack's own, and proving which one each process loaded."""

from paceline.records.base import Arm, Say
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.swap.describe import describe_swap
from paceline.stacks.swap.proof import Proof, foresee_same_builds, prove, watched_libraries

__all__ = ["Proof", "apply_swaps", "describe_swap", "foresee_same_builds", "prove", "watched_libraries"]


def apply_swaps(spec: Spec, stacks: dict[Arm, PreparedStack], *, say: Say, dry_run: bool) -> dict[Arm, PreparedStack]:
    """Put each arm's libraries in place in its stack. A dry run only plans."""
    if not any(spec.stack(arm).libraries for arm in stacks):
        return stacks
    # Only a swap pays for importing the ELF reader.
    from paceline.stacks.swap.apply import swap_arms

    return swap_arms(spec, stacks, say=say, dry_run=dry_run)
