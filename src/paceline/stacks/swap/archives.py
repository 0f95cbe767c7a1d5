"""Taking the libraries and GPU kernels out of a tarball, zip file or wheel."""

import lzma
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from paceline.records.errors import InputError
from paceline.stacks.swap.download import MAX_BYTES
from paceline.stacks.swap.scan import named_like_library

_FORMAT_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_UNPACK_ERRORS = (*_FORMAT_ERRORS, KeyError, EOFError, RuntimeError, OSError)


class _Member(NamedTuple):
    name: str
    size: int
    # Where a link leads, from the top of the archive.
    target: str | None
    # None for all but a plain file.
    open: Callable[[], IO[bytes] | Any] | None


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(262)
    return head.startswith((b"PK", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) or head.endswith(b"ustar")


def unpack(archive: Path, folder: Path, *, source: str) -> None:
    """Extract libraries and kernels. Links are checked but never made, as libraries are known by their soname."""
    folder.mkdir()
    total = 0
    try:
        for member in _members(archive):
            if _escapes(member.name) or _escapes(member.target or ""):
                link = f", a link to {member.target}" if member.target else ""
                raise InputError(
                    f"{source} holds a path that escapes it: {member.name}{link}. "
                    "Pack it again, with relative paths that stay inside."
                )
            if (total := total + member.size) > MAX_BYTES:
                raise InputError(f"{source} unpacks to more than 32 GiB, the limit. Give the library alone.")
            path = PurePosixPath(posixpath.normpath(member.name))
            if member.open and (named_like_library(path.name) or ".kpack" in path.parts):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with member.open() as packed, (folder / path).open("wb") as file:
                    shutil.copyfileobj(packed, file, 1 << 20)
    except _UNPACK_ERRORS as error:
        cause = (str(error) or "it ends too early").splitlines()[0].rstrip(":")
        raise InputError(f"Cannot unpack {source}: {cause}. If it is damaged, fetch or pack it again.") from None


def _escapes(name: str) -> bool:
    return posixpath.normpath(name).split("/")[0] == ".." or name.startswith("/")


def _members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as file:
        zipped = file.read(2) == b"PK"
    if zipped:
        with zipfile.ZipFile(archive) as packed:
            for info in packed.infolist():
                plain = not info.is_dir() and not stat.S_ISLNK(info.external_attr >> 16)
                yield _Member(info.filename, info.file_size, None, partial(packed.open, info) if plain else None)
        return
    with tarfile.open(archive) as tar:
        for entry in tar:
            start = posixpath.dirname(entry.name) if entry.issym() else ""
            target = posixpath.join(start, entry.linkname) if entry.linkname else None
            plain = entry.isfile() or (entry.islnk() and ".kpack" in entry.name)
            yield _Member(entry.name, entry.size, target, partial(tar.extractfile, entry) if plain else None)
