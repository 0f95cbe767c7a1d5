"""Bounding the disk that runs use. Their results, steps, evidence and reports are always kept."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from paceline.agent.folders import remove_tree
from paceline.records.base import Record
from paceline.records.errors import InputError
from paceline.store.folder import RunFolder
from paceline.store.lock import is_locked

_ABANDONED_SECONDS = 7 * 86400


class Pruned(Record, frozen=True):
    """The runs that were pruned, the bytes that this freed, and the bytes that all runs still use."""

    runs: tuple[Path, ...]
    freed_bytes: int
    left_bytes: int


def prune(folders: Iterable[RunFolder], *, before: datetime | None, max_bytes: int | None, dry_run: bool) -> Pruned:
    """Remove the logs and traces of the runs that started `before`, then of the oldest until all fit `max_bytes`."""
    runs = []
    for folder in {folder.path.resolve(): folder for folder in folders}.values():
        with suppress(InputError):  # Deleted, or damaged, which is for its owner to look at.
            runs.append((folder.manifest().started, str(folder.path), folder))
    left, freed, pruned = sum(_size(folder.path) for *_, folder in runs), 0, []
    for started, _, folder in sorted(runs):
        wanted = (before and started < before) or (max_bytes is not None and left > max_bytes)
        if not wanted or not _is_over(folder) or not (bulk := folder.bulk()):
            continue
        for path in bulk:
            size = _size(path)
            left, freed = left - size, freed + size
            if dry_run:
                continue
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            else:
                path.unlink()
        pruned.append(folder.path)
    return Pruned(runs=tuple(pruned), freed_bytes=freed, left_bytes=left)


def _is_over(folder: RunFolder) -> bool:
    """Whether a run has ended for good. One that could go on may be queued, so it must have been idle for long."""
    # The points of a matrix work in the first one's folder, also after that has its result.
    if folder.whole != folder and is_locked(folder.whole):
        return False
    with suppress(InputError):
        if (result := folder.result()) and not getattr(result, "resumable", False):
            return not is_locked(folder)
    written = max(path.lstat().st_mtime for path in folder.path.iterdir())
    return time.time() - written > _ABANDONED_SECONDS and not is_locked(folder)


def _size(path: Path) -> int:
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    return sum(Path(parent, name).lstat().st_size for parent, _, names in os.walk(path) for name in names)
