"""The private working folders of launches."""

from collections.abc import Sequence
from pathlib import Path

from paceline.launch.plan import ArmPlan, RankSlot
from paceline.store.folder import RunFolder


class WorkingFolders:
    """Gives each launch a working folder in the same state, where the spec asks for private ones."""

    def __init__(self, folder: RunFolder, work: Path) -> None:
        self._folder, self._work = folder, work

    def create(self, plan: ArmPlan, slots: Sequence[RankSlot]) -> None:
        """Make the folder of a launch that is about to start."""

    def release(self, plan: ArmPlan, slots: Sequence[RankSlot]) -> None:
        """Discard what a launch that has ended wrote."""
