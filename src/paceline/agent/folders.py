"""Folders that are put back as they were after a launch has worked in them, or removed whatever it did."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

_FOLDER_MODE = 0o755


def remove_tree(path: Path) -> None:
    """Remove a folder as far as can be done, even if parts of it were made read-only. Links are not followed."""
    shutil.rmtree(path, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        with suppress(OSError):
            path.chmod(0o700)
            for child in path.iterdir():
                remove_tree(child)
        shutil.rmtree(path, ignore_errors=True)


class RestorableFolder:
    """A folder in which only what has been touched is made again.

    `make` creates each of `files`, which may be links. `shared` says that other machines write to the folder.
    """

    def __init__(
        self, top: Path, folders: Collection[str], files: Collection[str], make: Callable[[str], None], *, shared: bool
    ) -> None:
        self._top, self._files, self._make, self._shared = top, files, make, shared
        self._folders = {str(top)}
        for folder in (*folders, *(path.rpartition("/")[0] for path in files)):
            while folder not in self._folders:
                self._folders.add(folder)
                folder = folder.rpartition("/")[0]
        # The state of each file just after it was made.
        self._made: dict[str, tuple[int, ...]] = {}
        # An earlier process may have been killed.
        remove_tree(top)

    def restore(self) -> None:
        """Make whatever is missing."""
        for folder in sorted(self._folders):
            Path(folder).mkdir(_FOLDER_MODE, exist_ok=True)
        for path in self._files:
            if path not in self._made:
                self._make(path)
                self._made[path] = self._state(path)

    def discard_changes(self) -> None:
        """Remove all that is new or has been touched, bytecode included."""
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
