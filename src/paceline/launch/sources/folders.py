"""The private working folders of launches: one for each arm, put back as it was after each of its launches."""

import json
import os
import stat
from contextlib import suppress
from pathlib import Path

from paceline.agent.folders import RestorableFolder, remove_tree
from paceline.launch.nodes import Nodes
from paceline.launch.plan import ArmPlan
from paceline.launch.sending.listing import Listing, list_tree
from paceline.launch.sources.layout import overlay_scratch, source_map_file, working_folder
from paceline.records.base import ARMS, Arm
from paceline.records.errors import PacelineError
from paceline.records.stack import Source
from paceline.stacks.sources.copying import behind_overlay, copy_file, needs_copy
from paceline.stacks.sources.freeze import read_frozen
from paceline.stacks.sources.listing import is_device
from paceline.stacks.sources.scan import FileEntry
from paceline.store.folder import RunFolder


class WorkingFolders:
    """Gives each launch a working folder in the same state, where the spec asks for private ones."""

    def __init__(self, folder: RunFolder, nodes: Nodes) -> None:
        self._folder, self._nodes = folder, nodes
        self._copies: dict[Arm, PrivateCopy] = {}
        self._listings: dict[Arm, Listing] = {}

    def create(self, plan: ArmPlan) -> None:
        """Make the folder of a launch that is about to start."""
        if not (own := plan.stack.source):
            return
        if not self._copies:
            # Both now, so that making the second does not slow the first arm's launch.
            stacks = self._folder.manifest().stacks
            for arm in ARMS:
                if arm in stacks and (source := stacks[arm].source):
                    self._copies[arm] = PrivateCopy(self._folder, arm, source, shared=self._nodes.remote)
                    self._restore(arm, source, plan.spec.folder)
        self._restore(plan.arm, own, plan.spec.folder)

    def _restore(self, arm: Arm, source: Source, folder: Path) -> None:
        copy = self._copies[arm]
        copy.restore()
        working_folder(source, folder).mkdir(parents=True, exist_ok=True)
        if sender := self._nodes.sender:
            assert source.private
            if arm not in self._listings:
                self._listings[arm] = list_tree(source.private, origins=copy.large_files)
                sender.send_tree(source_map_file(source))
            sender.place(self._listings[arm], "private")

    def release(self, plan: ArmPlan) -> None:
        """Discard what a launch that has ended wrote."""
        if plan.stack.source:
            self._copies[plan.arm].discard_changes()


class PrivateCopy:
    """One arm's copy of its files. Only what a launch has touched is copied again for the next.

    `shared` says that other nodes write to it.
    """

    def __init__(self, folder: RunFolder, arm: Arm, source: Source, *, shared: bool) -> None:
        assert source.private
        self._source, self._top = source, source.private
        source_map, entries = read_frozen(folder.frozen, arm)
        self._entries = {f"{self._top}{path}": entry for path, entry in entries.items()}
        # The user's own files, by their places in the copy.
        self.large_files = {path: entry.origin for path, entry in self._entries.items() if entry.large}
        folders = {path for path, entry in self._entries.items() if entry.kind == "folder"}
        files = [path for path in self._entries if path not in folders]
        self._folder = RestorableFolder(self._top, folders, files, self._make, shared=shared)
        remove_tree(overlay_scratch(source))
        self._top.parent.mkdir(mode=0o700, exist_ok=True)
        source_map_file(source).write_text(json.dumps(source_map))

    def restore(self) -> None:
        """Make whatever is missing. Raises PacelineError if a large file is needed and the user has changed it."""
        self._folder.restore()
        if self._source.overlays:
            for path in self.large_files:
                _check_unchanged(self._entries[path])

    def discard_changes(self) -> None:
        remove_tree(overlay_scratch(self._source))
        self._folder.discard_changes()

    def _make(self, place: str) -> None:
        path, entry = Path(place), self._entries[place]
        if entry.kind == "link":
            inside = os.path.relpath(f"{self._top}{entry.origin}", path.parent)
            path.symlink_to(entry.origin if is_device(entry.origin) else inside)
        elif entry.large and not needs_copy(entry.origin, self._source.overlays):
            path.symlink_to(behind_overlay(entry.origin, self._source.overlays, overlay_scratch(self._source)))
        else:
            if entry.large:
                _check_unchanged(entry)
            copy_file(entry.origin, path)
            if entry.large:
                _check_unchanged(entry)
            # Another user's file may be readable only through its group.
            path.chmod(entry.mode & 0o777 | stat.S_IRUSR)
            os.utime(path, ns=(entry.modified_ns, entry.modified_ns))


def _check_unchanged(entry: FileEntry) -> None:
    with suppress(FileNotFoundError):
        status = Path(entry.origin).stat()
        if (status.st_size, status.st_mtime_ns) == (entry.size, entry.modified_ns):
            return
    raise PacelineError(
        f"{entry.origin} has changed since the run started, and was too large to be frozen, so launches would no "
        "longer start alike. Stop what writes to it or move it out of the project, and run this again."
    )
