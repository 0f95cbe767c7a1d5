"""A bundle as a file: a zip archive with an index, which docs/bundles.md describes."""

import errno
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt

from paceline.records.base import Arm, Record
from paceline.records.errors import InputError
from paceline.stacks.cache import sha256_of
from paceline.stacks.sources.project import BundledSource

FORMAT = 1
INDEX = "bundle.json"
# In a bundled spec, the folder that the bundle is unpacked in.
BUNDLE_ROOT = "<bundle>"
MAX_INDEX_BYTES = 64 << 20

_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, RuntimeError)


class BundledFile(Record, frozen=True):
    sha256: str
    size: NonNegativeInt
    executable: bool = False


class PinnedEnvironment(Record, frozen=True):
    """The Python that an arm without an image ran on."""

    python: str
    versions: dict[str, str]
    # What builds it again.
    requirements: tuple[str, ...]


class PinnedRun(Record, frozen=True):
    """One workload's run, as a spec in which everything is pinned."""

    spec: dict[str, JsonValue]
    environments: dict[Arm, PinnedEnvironment] = {}
    # What it found, and on what.
    headline: str


class Bundle(Record, frozen=True):
    """A bundle's index: its runs, and the files and images that they need."""

    format: int = FORMAT
    paceline: str
    kind: Literal["gate", "run"]
    suite: bool = False
    started: datetime
    runs: tuple[PinnedRun, ...] = Field(min_length=1)
    # For each runtime, the file that holds its local images.
    images: dict[Literal["docker", "podman"], str] = {}
    # Only of a run with private folders.
    sources: dict[Arm, BundledSource] = {}
    # What is not pinned.
    notes: tuple[str, ...] = ()
    # Of files with the same bytes, the archive holds the first.
    files: dict[str, BundledFile] = {}


def write_bundle(path: Path, bundle: Bundle, files: Mapping[str, Path]) -> Bundle:
    """Write the archive, whole or not at all, and return the index with its files."""
    bundle = bundle.model_copy(update={"files": {name: _describe(files[name]) for name in sorted(files)}})
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.writestr(INDEX, bundle.model_dump_json(indent=1))
            for name in _first_names(bundle).values():
                archive.write(files[name], name)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return bundle


def read_index(path: Path) -> Bundle:
    """Read a bundle's index, and refuse a bundle with a path that escapes it."""
    with _opened(path) as archive:
        if INDEX not in archive.namelist():
            raise InputError(f"{path} has no {INDEX}. If it is a CI artifact, unzip it and give the bundle inside.")
        if archive.getinfo(INDEX).file_size > MAX_INDEX_BYTES:
            raise InputError(f"{path} has an index of more than 64 MiB, the limit. Bundle fewer files.")
        data = json.loads(archive.read(INDEX))
        if data["format"] > FORMAT:
            raise InputError(f"{path} has format {data['format']}, and this Paceline reads up to {FORMAT}. Upgrade it.")
        bundle = Bundle.model_validate(data)
        links = (link for source in bundle.sources.values() for link in source.links)
        roots = (source.root for source in bundle.sources.values())
        for name in (*archive.namelist(), *bundle.files, *bundle.images.values(), *links, *roots):
            if name.startswith("/") or ".." in name.split("/") or "\\" in name:
                raise InputError(f"{path} holds a path that escapes it: {name!r}. Make it again with paceline bundle.")
        return bundle


def unpack(path: Path, bundle: Bundle, folder: Path) -> None:
    """Unpack a bundle into `folder`. Only plain files are made, and each is checked against the index."""
    needed, free = sum(file.size for file in bundle.files.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(f"{path} unpacks to {needed:,} bytes, and {folder} has {free:,} free. Give another --out.")
    first = _first_names(bundle)
    with _opened(path) as archive:
        for name, file in bundle.files.items():
            member, target = archive.getinfo(first[file.sha256]), folder / name
            if member.file_size != file.size:
                raise ValueError(name)
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as packed, target.open("xb") as unpacked:
                shutil.copyfileobj(packed, unpacked, 1 << 20)
            if sha256_of(target, remember=False) != file.sha256:
                raise ValueError(name)
            if file.executable:
                target.chmod(0o755)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open the archive, and turn the errors of a damaged one into an InputError."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the file that paceline bundle wrote.") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            yield archive
    except (*_DAMAGE_ERRORS, OSError) as error:
        # A damaged header can ask for a seek before the start. Other errors of the system are not the bundle's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EEXIST, errno.ENOTDIR):
            raise
        raise InputError(f"{path} is damaged, or is not a bundle. Copy it again, or make it again.") from None


def _describe(path: Path) -> BundledFile:
    digest, status = sha256_of(path, remember=False), path.stat()
    return BundledFile(sha256=digest, size=status.st_size, executable=bool(status.st_mode & 0o100))


def _first_names(bundle: Bundle) -> dict[str, str]:
    """For each hash, the name under which the archive holds those bytes."""
    return {file.sha256: name for name, file in reversed(bundle.files.items())}
