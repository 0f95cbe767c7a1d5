"""Lists a file or folder for sending, with each file named by its content."""

import hashlib
import json
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.agent.sent.messages import ListedFile
from paceline.clusters.base import SentFile
from paceline.stacks.cache import sha256_of

_REMEMBERED_BYTES = 1 << 20
# Hexadecimal digits of a SHA-256.
_NAME_LENGTH = 32


@dataclass(frozen=True)
class Listing:
    top: Path
    # The rows, as the nodes read them.
    packed: bytes
    # For each row, the file to send if a node lacks it.
    files: tuple[SentFile | None, ...]

    @property
    def name(self) -> str:
        return hashlib.sha256(self.packed).hexdigest()[:_NAME_LENGTH]


def list_tree(top: Path, *, origins: Mapping[str, str] | None = None) -> Listing:
    """List a file, or all that a folder holds. Files that are copies of `origins` are read there."""
    return list_paths(top, walk(top), origins=origins)


def walk(top: Path, *, without: Iterable[str] = ()) -> Iterator[str]:
    """Yield a path and all that is under it, but for folders with these names. Only the top is followed if a link."""
    yield str(top)
    for parent, folders, names in os.walk(top):
        folders[:] = set(folders).difference(without)
        yield from (f"{parent}/{name}" for name in (*folders, *names))


def list_paths(top: Path, paths: Iterable[str], *, origins: Mapping[str, str] | None = None) -> Listing:
    """List these paths, which are at or under `top`. A link that leads out of it gets an absolute target."""
    rows: list[ListedFile] = []
    files: list[SentFile | None] = []
    for path in sorted(paths):
        rest, file = path.removeprefix(str(top)), None
        status = os.lstat(path) if rest else top.stat()
        if stat.S_ISDIR(status.st_mode):
            rows.append(ListedFile(rest, "folder", "", 0, 0, 0))
        elif stat.S_ISLNK(status.st_mode):
            rows.append(ListedFile(rest, "link", _target(Path(path), top), 0, 0, 0))
        elif stat.S_ISREG(status.st_mode):
            file = _sent_file((origins or {}).get(path, path))
            rows.append(ListedFile(rest, "file", file.name, file.size, status.st_mtime_ns, status.st_mode))
        else:
            continue
        files.append(file)
    return Listing(top, zlib.compress(json.dumps(rows).encode(), 1), tuple(files))


def _target(link: Path, top: Path) -> str:
    target = link.readlink()
    reached = Path(os.path.normpath(link.parent / target))
    return str(target if reached.is_relative_to(top) else reached)


def _sent_file(path: str) -> SentFile:
    # Before it is read, so that a change in between is noticed when it is sent.
    status = Path(path).stat()
    name = sha256_of(Path(path), remember=status.st_size >= _REMEMBERED_BYTES)[:_NAME_LENGTH]
    return SentFile(name, path, status.st_size, status.st_mtime_ns, status.st_mode)
