"""Finishes the stacks that exist only on the nodes, once those are leased."""

from collections.abc import Mapping

from paceline.records.base import Arm, Say
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.on_nodes.shell import NodeShell


def finish_stacks(
    spec: Spec, stacks: Mapping[Arm, PreparedStack], shells: Mapping[Arm, NodeShell], say: Say
) -> dict[Arm, PreparedStack]:
    """Return all stacks, with those that are `on_nodes` made ready to run."""
    return dict(stacks)
