"""The private working folders of launches: one for each arm, put back as it was after each of its launches."""

import json
import os
import stat
from contextlib import suppress
from pathlib import Path

from paceline.launch.plan import ArmPlan
from paceline.launch.sources.layout import overlay_scratch, source_map_file, working_folder
from paceline.records.base import ARMS, Arm
from paceline.records.errors import PacelineError
from paceline.records.stack import Source
from paceline.stacks.sources.copying import behind_overlay, copy_file, needs_copy
from paceline.stacks.sources.freeze import read_frozen
from paceline.stacks.sources.listing import is_device
from paceline.stacks.sources.scan import FileEntry
from paceline.store.files import remove_tree
from paceline.store.folder import RunFolder

_FOLDER_MODE = 0o755


class WorkingFolders:
    """Gives each launch a working folder in the same state, where the spec asks for private ones."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._copies: dict[Arm, PrivateCopy] = {}

    def create(self, plan: ArmPlan) -> None:
        """Make the folder of a launch that is about to start."""
        if not plan.stack.source:
            return
        if not self._copies:
            # Both now, so that making the second does not slow the first arm's launch.
            stacks, shared = self._folder.manifest().stacks, plan.spec.cluster.kind != "local"
            for arm in ARMS:
                if arm in stacks and (source := stacks[arm].source):
                    self._copies[arm] = PrivateCopy(self._folder, arm, source, shared=shared)
                    self._copies[arm].restore()
        self._copies[plan.arm].restore()
        working_folder(plan.stack.source, plan.spec.folder).mkdir(parents=True, exist_ok=True)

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
        self._source, self._top, self._shared = source, source.private, shared
        self._source_map, entries = read_frozen(folder.frozen, arm)
        self._entries = {f"{self._top}{path}": entry for path, entry in entries.items()}
        self._folders = {str(self._top)}
        for path, entry in self._entries.items():
            parent = path if entry.kind == "folder" else path.rpartition("/")[0]
            while parent not in self._folders:
                self._folders.add(parent)
                parent = parent.rpartition("/")[0]
        # The state of each file and link just after it was made.
        self._made: dict[str, tuple[int, ...]] = {}
        # An earlier controller may have been killed.
        remove_tree(self._top)
        remove_tree(overlay_scratch(source))
        self._top.parent.mkdir(mode=0o700, exist_ok=True)
        source_map_file(source).write_text(json.dumps(self._source_map))

    def restore(self) -> None:
        """Make whatever is missing. Raises PacelineError if a large file is needed and the user has changed it."""
        for folder in sorted(self._folders):
            Path(folder).mkdir(_FOLDER_MODE, exist_ok=True)
        for path, entry in self._entries.items():
            is_missing = entry.kind != "folder" and path not in self._made
            if is_missing:
                self._make(Path(path), entry)
                self._made[path] = self._state(path)
            if entry.large and (is_missing or self._source.overlays):
                _check_unchanged(entry)

    def _make(self, path: Path, entry: FileEntry) -> None:
        if entry.kind == "link":
            inside = os.path.relpath(f"{self._top}{entry.origin}", path.parent)
            path.symlink_to(entry.origin if is_device(entry.origin) else inside)
        elif entry.large and not needs_copy(entry.origin, self._source.overlays):
            path.symlink_to(behind_overlay(entry.origin, self._source.overlays, overlay_scratch(self._source)))
        else:
            if entry.large:
                _check_unchanged(entry)
            copy_file(entry.origin, path)
            # Another user's file may be readable only through its group.
            path.chmod(entry.mode & 0o777 | stat.S_IRUSR)
            os.utime(path, ns=(entry.modified_ns, entry.modified_ns))

    def discard_changes(self) -> None:
        """Remove all that is new or has been touched, bytecode included."""
        remove_tree(overlay_scratch(self._source))
        untouched = {}
        pending = [str(self._top)]
        while pending:
            folder = Path(pending.pop())
            with suppress(FileNotFoundError):  # The launch removed it.
                folder.chmod(_FOLDER_MODE)
                for child in list(os.scandir(folder)):
                    is_folder = child.is_dir(follow_symlinks=False)
                    if is_folder and child.path in self._folders:
                        pending.append(child.path)
                    elif is_folder:
                        remove_tree(Path(child.path))
                    elif child.path in self._made and self._made[child.path] == self._state(child.path):
                        untouched[child.path] = self._made[child.path]
                    else:
                        Path(child.path).unlink()
        self._made = untouched

    def _state(self, path: str) -> tuple[int, ...]:
        """Identify a file's state. Every change moves its ctime, which no program can set back."""
        if self._shared:
            # NFS goes by what it remembers of a file until that is opened.
            with suppress(OSError):
                os.close(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
        status = os.lstat(path)
        return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _check_unchanged(entry: FileEntry) -> None:
    with suppress(FileNotFoundError):
        status = Path(entry.origin).stat()
        if (status.st_size, status.st_mtime_ns) == (entry.size, entry.modified_ns):
            return
    raise PacelineError(
        f"{entry.origin} has changed since the run started, and was too large to be frozen, so launches would no "
        "longer start alike. Stop what writes to it or move it out of the project, and run this again."
    )
