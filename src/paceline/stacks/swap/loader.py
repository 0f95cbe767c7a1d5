"""Where glibc's loader would find each library, worked out without running anything (see ld.so(8))."""

import os
import posixpath
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from paceline.stacks.swap.elf import Elf, ElfError, read_elf
from paceline.stacks.swap.scan import is_file
from paceline.stacks.swap.trees import FileTree

ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")
_DEFAULT_FOLDERS = tuple(
    f"{prefix}/{folder}"
    for folder in ("lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "lib64", "lib")
    for prefix in ("", "/usr")
)
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_MAX_LINKS = 40


@dataclass
class Dependencies:
    """All that a library or program needs, directly or not, by the name it is asked for."""

    paths: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, Elf] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)


@dataclass
class Loader:
    """A model of the loader. Paths in strings are as the workload sees them, in `tree`."""

    tree: FileTree
    env: Mapping[str, str]
    working_folder: str
    # What `soname` has found, by path. An image's are filled in from its index.
    sonames: dict[str, str | None] = field(default_factory=dict)
    _read: dict[str, Elf | None] = field(default_factory=dict)

    def real(self, path: str) -> str:
        """Resolve the links in a path."""
        done, pending, links = "/", path.split("/")[::-1], 0
        while pending:
            step = posixpath.normpath(posixpath.join(done, pending.pop()))
            if links < _MAX_LINKS and (target := self.tree.link(step)):
                done, links = "/" if target.startswith("/") else done, links + 1
                pending += target.split("/")[::-1]
            else:
                done = step
        return done

    def file(self, path: str) -> Path:
        return self.tree.file(self.real(path))

    def elf(self, path: str) -> Elf | None:
        if (real := self.real(path)) not in self._read:
            try:
                self._read[real] = read_elf(self.file(real)) if is_file(self.file(real)) else None
            except ElfError:
                self._read[real] = None
        return self._read[real]

    def soname(self, path: str) -> str | None:
        """A file's soname: empty if it has no readable one, and None if it is no file."""
        if path not in self.sonames:
            self.sonames[path] = self.tree.soname(self.real(path))
        return self.sonames[path]

    def library_files(self, top: str, *, skip: Iterable[Path] = (), max_folders: int | None = None) -> list[str]:
        """List the files and links under a folder that are named like a library, and note their sonames."""
        found = self.tree.libraries(top, list(map(str, skip)), max_folders)
        self.sonames.update(found)
        return list(found)

    def matching(self, soname: str, files: Iterable[str]) -> list[str]:
        """Select the files with this soname, or only named after it, as an unreadable copy must not go unnoticed."""
        named = re.compile(rf".*/{re.escape(soname)}(\.\d+)*")
        return [
            path for path in files if self.soname(path) == soname or (self.soname(path) == "" and named.fullmatch(path))
        ]

    @property
    def library_path(self) -> list[str]:
        text = self.env.get("LD_LIBRARY_PATH")
        return [posixpath.join(self.working_folder, entry) for entry in re.split("[:;]", text)] if text else []

    def own_folders(self, path: str, elf: Elf) -> list[str]:
        """Expand a file's RPATH or RUNPATH. An empty entry is the working folder."""
        entries = elf.search_path.text.split(":") if elf.search_path and elf.search_path.text else []
        origin = posixpath.dirname(path)
        return [posixpath.join(self.working_folder, ORIGIN.sub(lambda _: origin, entry)) for entry in entries]

    def folders(self, path: str, elf: Elf, inherited: Iterable[str] = ()) -> list[str]:
        """List the folders searched before the system's. `inherited` are the RPATHs of whatever loaded the file."""
        if elf.search_path and elf.search_path.tag == "RUNPATH":
            return [*self.library_path, *self.own_folders(path, elf)]
        return [*self.own_folders(path, elf), *inherited, *self.library_path]

    def system_paths(self, name: str) -> list[str]:
        """List where the system may have a library. ld.so.conf counts only through the cache, which has no new link."""
        return [*self._cache.get(name, ()), *(f"{folder}/{name}" for folder in _DEFAULT_FOLDERS)]

    def load(
        self, path: str, elf: Elf, *, inherited: Iterable[str] = (), changes: Mapping[str, Elf] = {}
    ) -> Dependencies:
        """Find all that a file needs. `changes` are libraries that will be at these real paths."""
        loaded = Dependencies()
        queue = [(path, elf, list(inherited))]
        for parent_path, parent, rpaths in queue:
            folders = self.folders(parent_path, parent, rpaths)
            if parent.search_path and parent.search_path.tag == "RPATH":
                rpaths = [*self.own_folders(parent_path, parent), *rpaths]
            for name in parent.needed:
                if name in loaded.paths or name == elf.soname:
                    continue
                places = [*(f"{folder}/{name}" for folder in folders), *self.system_paths(name)]
                for place in [posixpath.join(self.working_folder, name)] if "/" in name else places:
                    found = changes.get(self.real(place)) or self.elf(place)
                    if found and found.machine == elf.machine:
                        loaded.paths[name], loaded.libraries[name] = place, found
                        queue.append((place, found, rpaths))
                        break
                else:
                    loaded.missing.add(name)
        loaded.missing -= loaded.paths.keys()
        return loaded

    @cached_property
    def _cache(self) -> dict[str, list[str]]:
        file = self.file("/etc/ld.so.cache")
        data = file.read_bytes() if file.is_file() else b""
        if _CACHE_MAGIC not in data:
            return {}
        # A table in an older format may come first. Offsets count from the newer one's header.
        data = data[data.index(_CACHE_MAGIC) :]
        [count] = struct.unpack_from("<I", data, len(_CACHE_MAGIC))
        paths: dict[str, list[str]] = {}
        for offsets in struct.iter_unpack("<4xII12x", data[48 : 48 + 24 * count]):
            name, path = (os.fsdecode(data[at : data.index(b"\0", at)]) for at in offsets)
            paths.setdefault(name, []).append(path)
        return paths
