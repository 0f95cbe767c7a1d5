"""Finds libraries and reads their sonames. Nodes run this file's text too: standard library only, Python 3.10."""

import mmap
import os
import posixpath
import re
import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

MAGIC = b"\x7fELF"
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_STRTAB, _DT_SONAME = 5, 14


def named_like_library(name: str) -> bool:
    return ".so" in name and bool(re.search(r"\.so(\.|$)", name)) and not name.endswith((".debug", ".py"))


def is_file(path: str | Path) -> bool:
    """Like Path.is_file, but False rather than an error below a folder that cannot be searched."""
    return os.path.isfile(path)  # noqa: PTH113


def library_files(top: str | Path, skip: Iterable[str | Path] = (), max_folders: int | None = None) -> Iterator[str]:
    """Files and links that are named like a library. Links to folders are not followed, nor mounts from /."""
    # What a node was sent is not its own.
    skipped = {*map(str, skip), os.environ.get("PACELINE_NODE_ROOT")}

    def is_searched(folder: str) -> bool:
        return folder not in skipped and not (str(top) == "/" and os.path.ismount(folder))

    for folder, children, names in islice(os.walk(top), max_folders):
        children[:] = sorted(name for name in children if is_searched(posixpath.join(folder, name)))
        yield from (posixpath.join(folder, name) for name in sorted(filter(named_like_library, names)))


def sonames_under(top: str, skip: Iterable[str], max_folders: int | None) -> dict[str, str | None]:
    return {path: soname_of(path) for path in library_files(top, skip, max_folders)}


def soname_of(path: str | Path) -> str | None:
    """A file's soname: empty if it has no readable one, and None if it is no file."""
    return (quick_soname(Path(path)) or "") if is_file(path) else None


def quick_soname(path: Path) -> str | None:
    """Read only a file's soname. None if it declares none, or cannot be read.

    pyelftools takes milliseconds for a file, and an image holds thousands, so this reads the tables directly
    (64-bit, little-endian).
    """
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data[:6] != MAGIC + b"\2\1":
                return None
            start, count = struct.unpack_from("<32xQ16xH", data)
            segments = list(struct.iter_unpack("<I4xQQ8xQ16x", data[start : start + 56 * count]))
            [table] = [data[at : at + size] for kind, at, _, size in segments if kind == _PT_DYNAMIC]
            tags = dict(struct.iter_unpack("<qQ", table))
            name = tags[_DT_STRTAB] + tags[_DT_SONAME]
            [offset] = [
                at + name - address
                for kind, at, address, size in segments
                if kind == _PT_LOAD and address <= name < address + size
            ]
            return data[offset : data.find(b"\0", offset)].decode()
    except (OSError, ValueError, KeyError, struct.error):
        return None


def links_in(folder: str | Path) -> dict[str, str | None]:
    """Map each name in a folder to its link's target, or to None if it is no link. Empty if it cannot be listed."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        return {entry.name: os.readlink(entry) if entry.is_symlink() else None for entry in entries}  # noqa: PTH115
    except OSError:
        return {}


def loader_file_state(path: str) -> list[int] | None:
    """The size, date, inode and ctime of a file that the loader could read: an ELF file or its cache. Else None."""
    if not (is_file(path) and os.access(path, os.R_OK)):
        return None
    with Path(path).open("rb") as file:
        if not file.read(16).startswith((MAGIC, b"glibc-ld.so", b"ld.so-")):
            return None
        status = os.fstat(file.fileno())
    return [status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns]
