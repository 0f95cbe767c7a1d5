"""The files that a workload sees, wherever they are."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from paceline.stacks.swap.scan import links_in, soname_of, sonames_under


class FileTree(Protocol):
    """Paths in strings are as the workload sees them. No method but `libraries` expects a link on the way."""

    def link(self, path: str) -> str | None:
        """The target of a link, or None for anything else."""

    def names(self, folder: str) -> list[str]:
        """What a folder holds, in order."""

    def soname(self, path: str) -> str | None:
        """A file's soname: empty if it has no readable one, and None if it is no file."""

    def file(self, path: str) -> Path:
        """Where an ELF file, or the loader's cache, can be read on this machine. It need not exist."""

    def libraries(self, top: str, skip: Sequence[str], max_folders: int | None) -> dict[str, str | None]:
        """The files and links under a folder that are named like a library, with their sonames."""


@dataclass(frozen=True)
class LocalTree:
    """This machine's files, or those of an image that lies in `root`."""

    root: Path = Path("/")

    def link(self, path: str) -> str | None:
        return str(self.file(path).readlink()) if os.path.islink(self.file(path)) else None  # noqa: PTH114

    def names(self, folder: str) -> list[str]:
        return list(links_in(self.file(folder)))

    def soname(self, path: str) -> str | None:
        return soname_of(self.file(path))

    def file(self, path: str) -> Path:
        return self.root / path[1:]

    def libraries(self, top: str, skip: Sequence[str], max_folders: int | None) -> dict[str, str | None]:
        # An image's absolute links lead out of its root, so it has an index instead.
        assert self.root == Path("/")
        return sonames_under(top, skip, max_folders)
