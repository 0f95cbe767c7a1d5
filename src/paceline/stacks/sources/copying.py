"""Gives a launch the user's large files as cheaply as is safe: behind an overlay, as reflinks, or as copies."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from paceline.records.errors import InputError
from paceline.stacks.sources.scan import FileEntry

_FICLONE = 0x40049409
_REFLINK_BYTES = 4096
_OVERLAY_SCRIPT = Path(__file__).with_name("overlay.py")
_SEES_ALL = "import os, sys; sys.exit(not all(map(os.path.isfile, sys.stdin.read().split('\\0'))))"


def copy_file(origin: str, target: Path) -> None:
    """Copy a file's bytes. Where the file system has reflinks, the two share their blocks until one is written."""
    if Path(origin).stat().st_size < _REFLINK_BYTES or not _reflink(origin, target):
        shutil.copyfile(origin, target)


def _reflink(origin: str, target: Path) -> bool:
    with open(origin, "rb") as source, target.open("wb") as copy, suppress(OSError):  # noqa: PTH123
        fcntl.ioctl(copy, _FICLONE, source.fileno())
        return True
    return False


def overlay_folders(files: Collection[FileEntry], scratch: Path) -> tuple[Path, ...]:
    """Choose a folder on each file system that holds these files. Returns none if a trial mount of them fails."""
    by_device = defaultdict(list)
    for file in map(Path, (entry.origin for entry in files)):
        by_device[file.stat().st_dev].append(file.parent)
    folders = tuple(Path(os.path.commonpath(parents)) for parents in by_device.values())
    if not folders:
        return ()
    paths = "\0".join(str(behind_overlay(entry.origin, folders, scratch)) for entry in files)
    argv = overlay_command(folders, scratch, [sys.executable, "-I", "-S", "-c", _SEES_ALL])
    return () if subprocess.run(argv, input=os.fsencode(paths), capture_output=True).returncode else folders


def needs_copy(file: str, folders: Sequence[Path]) -> bool:
    """Tell whether a large file must be copied, given the folders that have overlays.

    In a user namespace, an overlay cannot write to a file if it or a folder of it has another user or group.
    """
    if not folders:
        return True
    if not os.geteuid() or not os.access(file, os.W_OK):
        return False
    folder = _folder_of(file, folders)
    statuses = (path.stat() for path in (Path(file), *Path(file).parents) if folder in path.parents)
    return any((status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()) for status in statuses)


def _folder_of(file: str, folders: Sequence[Path]) -> Path:
    return max((folder for folder in folders if Path(file).is_relative_to(folder)), key=lambda each: len(each.parts))


def behind_overlay(file: str, folders: Sequence[Path], scratch: Path) -> Path:
    """Return the path at which a command from `overlay_command` sees a file, and may write to it."""
    folder = _folder_of(file, folders)
    return scratch / str(folders.index(folder)) / "view" / Path(file).relative_to(folder)


def overlay_command(folders: Sequence[Path], scratch: Path, argv: Sequence[str]) -> list[str]:
    """Wrap a command so that it sees each folder under `scratch`, where its writes go too. Nothing else sees that."""
    return [sys.executable, "-I", "-S", str(_OVERLAY_SCRIPT), str(scratch), json.dumps([*map(str, folders)]), *argv]


def bytes_to_copy(files: Collection[FileEntry], folder: Path) -> int:
    """Return how much room copies of these files take in a folder. Raises InputError if it has too little."""
    trial = folder / "reflink"
    samples = {Path(entry.origin).stat().st_dev: entry.origin for entry in files}
    shared = {device for device, origin in samples.items() if _reflink(origin, trial)}
    trial.unlink(missing_ok=True)
    needed = sum(entry.size for entry in files if Path(entry.origin).stat().st_dev not in shared)
    if needed > (free := shutil.disk_usage(folder).free):
        largest = max(files, key=lambda entry: entry.size)
        raise InputError(
            f"The arms' private copies of large files, such as {largest.origin}, need {needed / 1e9:,.1f} GB, and "
            f"{folder.parent} has {free / 1e9:,.1f} GB free. Give --out a folder with room, or move the data out of "
            "the project and name it by its absolute path."
        )
    return needed
