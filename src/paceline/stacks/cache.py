"""The cache of what can be made again, such as environments, images and swapped libraries, and its keys."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


def cache_folder(kind: str) -> Path:
    """Return the folder for one kind of entry, such as `images` or `swap/files`, creating it if need be."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paceline"
    folder = Path(os.environ.get("PACELINE_CACHE") or home).absolute() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def make_once(target: Path, make: Callable[[Path], object]) -> Path:
    """Create a file or folder unless it exists. It appears whole or not at all, however many runs ask at once.

    `make` creates it at the path that it is given. Each target has its own lock, so `make` may ask for other targets.
    """
    if target.exists():
        return target
    lock = cache_folder("locks") / key_of(target.parent.name, target.name)
    with locked(lock):
        if not target.exists():
            with scratch_folder(target.parent) as scratch:
                make(scratch / target.name)
                try:
                    (scratch / target.name).rename(target)
                except OSError:
                    # Where there are no locks, another run may have finished the same folder first.
                    if not target.exists():
                        raise
    # Whoever still waits for this lock, or takes a new one, finds the target.
    lock.unlink(missing_ok=True)
    return target


@contextmanager
def locked(path: Path, *, on_wait: Callable[[], object] = lambda: None) -> Iterator[int]:
    """Hold an exclusive lock on a file, and give its descriptor. Lustre can be mounted without locks: then go ahead."""
    with path.open("w") as file:
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Give a temporary folder in `parent`, which has room for large files and lets them be renamed into place."""
    with TemporaryDirectory(dir=parent, prefix="making-") as folder:
        yield Path(folder)


# Run folders store what is derived from these keys and IDs, and --resume compares it, so they must never change.


def key_of(*parts: object) -> str:
    """Name a cache entry after the `repr` of what goes into it."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def content_id(*parts: object) -> str:
    """Derive an ID in the form of an image's, sha256:HEX, from JSON values."""
    return "sha256:" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def hash_of(path: Path) -> str:
    """Derive a content ID from a file's bytes, or from the names, bytes and links in a folder."""
    if not path.is_dir():
        return f"sha256:{sha256_of(path)}"
    entries = []
    for entry in sorted(path.rglob("*")):
        if entry.is_symlink():
            entries.append((str(entry.relative_to(path)), str(entry.readlink())))
        elif entry.is_file():
            entries.append((str(entry.relative_to(path)), f"sha256:{sha256_of(entry, remember=False)}"))
    return content_id(*entries)


def sha256_of(path: Path, *, remember: bool = True) -> str:
    """Hash a file. As it may have tens of gigabytes, it is read again only once it has changed.

    Remembering takes a cache entry, which is not worth it for each file of a tree.
    """
    if not remember:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    stat = path.stat()
    # Linking to a file changes its ctime, and nothing else happens to a swap's files.
    changed = 0 if path.is_relative_to(cache_folder("") / "swap") else stat.st_ctime_ns
    state = key_of(os.fspath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, changed)
    entry = cache_folder("hashes") / f"{state}.hash"
    return make_once(entry, lambda new: new.write_text(sha256_of(path, remember=False))).read_text()
