"""Lists what a folder holds, without what no launch needs: git's own files, bytecode, environments and runs."""

import os
import stat
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from paceline.records.errors import InputError

_NEVER = frozenset({".git", "__pycache__", ".mypy_cache", ".ruff_cache"})
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
# What Paceline writes into the folder of a run or a search, which may also hold files of the user's.
_RUN_MARKS = frozenset({"launches", "workloads", "runs"})
_RUN_FILES = _RUN_MARKS | {
    *(".lock", ".work", ".sources", ".images", "bundle", "bundle.zip", "checkouts", "uncommitted", "profile.yaml"),
    *("run.json", "result.json", "job.json", "job.log", "bisect.json", "tune.json", "sources.json"),
    *("report.html", "junit.xml", "summary.md", "perf.csv", "results.csv", ".controller", "request.txt"),
}


class FileEntry(NamedTuple):
    """A file, link or folder of an arm."""

    kind: Literal["file", "link", "folder"]
    # Where a file's bytes are, or the absolute path that a link leads to.
    origin: str = ""
    size: int = 0
    modified_ns: int = 0
    mode: int = 0
    # True if `origin` is the user's own file, which is too large to be frozen by a copy.
    large: bool = False


# By absolute path, as the user has it.
Entries = dict[str, FileEntry]


def printable(text: str) -> str:
    """Replace the bytes of file names that are not UTF-8, which no record can hold."""
    return os.fsencode(text).decode(errors="replace")


def file_entry(path: str | Path) -> FileEntry:
    status = os.stat(path)  # noqa: PTH116 - for speed.
    return FileEntry("file", str(path), status.st_size, status.st_mtime_ns, stat.S_IMODE(status.st_mode))


class Scanner:
    """Lists folders, up to a limit on all of them together. It passes over none of the paths in `tracked`."""

    def __init__(
        self,
        *,
        limit: int,
        remedy: str,
        tracked: Collection[str] = (),
        skip: Collection[Path] = (),
        what: str = "Each launch works in",
    ) -> None:
        self._what = what
        self._limit, self._remedy, self._skip = limit, remedy, {str(path) for path in skip}
        self._keep = set(tracked)
        self._keep |= {
            str(parent) for folder in set(map(os.path.dirname, tracked)) for parent in Path(folder, "_").parents
        }
        self._count = 0
        self.environments: list[Path] = []
        self.skipped: list[Path] = []
        self.unreadable: list[str] = []

    def scan(self, start: Path, *, hidden: bool = True) -> Entries:
        """List a file, or a folder and all that is in it. Without `hidden`, leave out its own names with a dot."""
        # This is False too for a name that is too long, or behind a closed folder.
        if not os.access(start, os.R_OK):
            return {}
        if not start.is_dir():
            return {str(start): file_entry(start)} if start.is_file() else {}
        entries: Entries = {}
        pending = [str(start)]
        while pending:
            folder = pending.pop()
            for child in self._children(folder, entries, hidden=hidden or folder != str(start)):
                try:
                    if child.is_symlink():
                        entries[child.path] = FileEntry("link", os.readlink(child.path))  # noqa: PTH115
                    elif child.is_dir():
                        pending.append(child.path)
                    elif child.is_file() and os.access(child.path, os.R_OK):
                        entries[child.path] = file_entry(child.path)
                    elif child.is_file():
                        self.unreadable.append(child.path)
                except OSError:  # It has just been removed.
                    continue
            if self._count > self._limit:
                raise InputError(self._too_many(start, entries))
        return entries

    def _children(self, folder: str, entries: Entries, *, hidden: bool) -> list[os.DirEntry[str]]:
        """Enter a folder in `entries` and return what to list of it, unless it is passed over as a whole."""
        try:
            with os.scandir(folder) as listing:
                children = [child for child in listing if child.name not in _NEVER]
        except OSError:
            self.unreadable.append(folder)
            return []
        names = {child.name for child in children}
        if folder not in self._keep and (names & _ENVIRONMENT_MARKS or folder.endswith("/site-packages")):
            self.environments.append(Path(folder))
            return []
        entries[folder] = FileEntry("folder")
        is_run = ".lock" in names and bool(names & _RUN_MARKS)
        kept = []
        for child in children:
            own = child.name == "paceline-runs" or child.path in self._skip or (is_run and child.name in _RUN_FILES)
            if child.path not in self._keep and (own or (not hidden and child.name.startswith("."))):
                self.skipped.append(Path(child.path))
            else:
                kept.append(child)
        self._count += len(kept)
        return kept

    def _too_many(self, start: Path, entries: Entries) -> str:
        counts = Counter(Path(path).relative_to(start).parts[:1] for path in entries)
        (name, files), *_ = counts.most_common(1)
        most = f" Most are in {start.joinpath(*name)}." if 2 * files > len(entries) else ""
        rule = f"{self._what} a private copy of {start}, which takes more than {self._limit:,} files, the limit."
        return f"{rule}{most} {self._remedy}"
