"""The libraries in what a spec names: a file, a folder, an archive or a URL."""

import os
from dataclasses import dataclass
from pathlib import Path

from paceline.records.base import Say
from paceline.records.errors import InputError
from paceline.records.swap import Origin
from paceline.spec.stack import Artifact
from paceline.stacks.cache import cache_folder, make_once, sha256_of
from paceline.stacks.swap.archives import is_archive, unpack
from paceline.stacks.swap.download import download
from paceline.stacks.swap.elf import Elf, ElfError, read_elf
from paceline.stacks.swap.scan import MAGIC, library_files

_ACCEPTED = "Give a shared library, or a folder, tarball (gzip, bzip2, xz), zip file or wheel that holds one."


@dataclass(frozen=True)
class Build:
    """One library of an artifact."""

    elf: Elf
    artifact: Artifact
    # The file or folder that the artifact is, and the folder that holds its libraries, if any.
    path: Path
    top: Path | None

    @property
    def name(self) -> str:
        source = self.artifact.source
        return f"{self.elf.file.relative_to(self.top)} in {source}" if self.top else source

    def origin(self) -> Origin:
        return Origin(
            source=self.artifact.source,
            sha256=sha256_of(self.elf.file if self.path.is_dir() else self.path),
            member=str(self.elf.file.relative_to(self.top)) if self.top else None,
            commit=self.artifact.commit,
            ci_run=self.artifact.ci_run,
        )

    def kernels(self) -> dict[str, Path]:
        """Find its GPU kernels in the nearest .kpack above it, which other libraries of a ROCm build share."""
        file = self.elf.file
        if self.top and file.parent != self.top:
            above = [folder for folder in file.parents[1:] if folder.is_relative_to(self.top)]
        else:
            above = [*file.resolve().parents[1:2], *([self.top] if self.top else [])]
            # What lies around a download or an unpacked archive is the cache.
            if self.artifact.is_url or self.top not in (None, self.path):
                above = above[1:]
        kpack = next((folder / ".kpack" for folder in above if (folder / ".kpack").is_dir()), None)
        if not kpack:
            return {}
        files = {str(path.relative_to(kpack)): path for path in sorted(kpack.rglob("*")) if path.is_file()}
        stem = self.elf.soname.removeprefix("lib").split(".")[0]
        if not any(stem in name for name in files):
            return files
        return {name: path for name, path in files.items() if stem in name or path.suffix != ".kpack"}


def open_artifact(artifact: Artifact, *, say: Say) -> list[Build]:
    """Fetch, verify and unpack an artifact as needed, and read the libraries in it."""
    path = download(artifact, say=say) if artifact.is_url else Path(artifact.source)
    if path.is_dir():
        if artifact.sha256:
            raise InputError(f"{path} is a folder, so it has no sha256. Name a file, or leave the hash out.")
        return _builds_in(path, artifact, path)
    if not path.is_file() or not os.access(path, os.R_OK):
        state = "is not a readable file or folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}. Build it first; relative paths start at the spec's folder.")
    digest = sha256_of(path)
    if artifact.sha256 not in (None, digest):
        raise InputError(
            f"{artifact.source} has sha256 {digest}, but the spec expects {artifact.sha256}. "
            "Fetch it again, or correct the hash."
        )
    if is_archive(path):
        top = make_once(cache_folder("swap/unpacked") / digest, lambda new: unpack(path, new, source=artifact.source))
        return _builds_in(top, artifact, path)
    try:
        elf = read_elf(path)
    except ElfError as error:
        raise InputError(f"{artifact.source} {error}. {_ACCEPTED}") from None
    if not elf.is_library:
        raise InputError(f"{artifact.source} is a program, not a library. {_ACCEPTED}")
    return [Build(elf, artifact, path, None)]


def _builds_in(top: Path, artifact: Artifact, path: Path) -> list[Build]:
    # Real files come first, to be preferred to their links.
    files = sorted((Path(file) for file in library_files(top)), key=lambda file: (file.is_symlink(), file))
    builds: dict[Path, Build] = {}
    for file in files:
        if not file.is_file() or file.resolve() in builds or file.parent.name == "stubs":
            continue
        try:
            builds[file.resolve()] = Build(read_elf(file), artifact, path, top)
        except ElfError as error:
            if _is_damaged(file):
                name = file.relative_to(top)
                raise InputError(f"{name} in {artifact.source} {error}. Build or fetch it again.") from None
    if not builds:
        raise InputError(f"{artifact.source} holds no shared library. {_ACCEPTED}")
    return list(builds.values())


def _is_damaged(file: Path) -> bool:
    """Tell a broken library from a linker script or a checksum, which are named like libraries too."""
    if not os.access(file, os.R_OK):
        return True
    with file.open("rb") as opened:
        return opened.read(4) == MAGIC
