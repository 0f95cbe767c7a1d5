"""Decides which files each arm has: its own source, and the data that both arms get."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from paceline.agent.sources import place_in
from paceline.records.base import Arm
from paceline.records.phrases import first_few
from paceline.stacks.cache import sha256_of
from paceline.stacks.sources.copying import copy_file
from paceline.stacks.sources.git import LFS_POINTER_BYTES, Repository, write_git_folder
from paceline.stacks.sources.project import BUNDLED_SOURCES, MAX_REPOSITORY_FILES, Project
from paceline.stacks.sources.scan import Entries, FileEntry, Scanner, file_entry
from paceline.stacks.sources.working_tree import CODE, WorkingTree

# Up to these sizes files are frozen by a copy: each source file, and all data together, the smallest first.
_SOURCE_BYTES, _DATA_BYTES = 16 << 20, 64 << 20
_LINK = "link:"


@dataclass
class ArmFiles:
    entries: Entries
    # For each file of its own source, the SHA-256 or the link's target, by its path from the root.
    source: dict[str, str]
    notes: list[str] = field(default_factory=list)


def link_target(identity: str) -> str | None:
    """Return the target of a link among `ArmFiles.source`, or None for a file."""
    return identity.removeprefix(_LINK) if identity.startswith(_LINK) else None


class Freezer:
    """Makes each arm's files from the working tree's, with copies in `store`."""

    def __init__(self, project: Project, tree: WorkingTree, store: Path) -> None:
        self._project, self._tree, self._root, self._store = project, tree, project.root, store
        self._room, self._followed = _DATA_BYTES, dict[str, Entries]()
        self._entries = self._freeze(tree.entries)
        self._source = self._identify({path: self._entries[path] for path in tree.source & self._entries.keys()})

    def files_of(self, arm: Arm) -> ArmFiles:
        """Make an arm's files, with all that its links and its command's relative paths lead to outside the root."""
        checkout = self._store / arm
        if self._project.unpacked:
            files = self._with_data(self._bundled(arm, checkout))
        elif commit := self._project.commits.get(arm):
            files = self._with_data(self._checked_out(commit, checkout))
        else:
            for repository in self._tree.repositories:
                repository.lend(checkout / repository.root.relative_to(self._root))
            files = ArmFiles(dict(self._entries), self._source)
        for parent, folders, _ in os.walk(checkout):
            if ".git" in folders:
                folders.remove(".git")
                files.entries |= self._moved(_scan(Path(parent, ".git")), checkout)
        self._follow(files.entries)
        for environment in self._tree.scanner.environments:
            files.entries |= self._launchers(environment)
        return files

    def _checked_out(self, commit: str, checkout: Path) -> ArmFiles:
        assert self._project.repository
        filled = dict(self._project.repository.check_out(commit, checkout))
        entries, absent = _scan(checkout), []
        for path, entry in entries.items():
            if entry.kind == "file" and entry.size <= LFS_POINTER_BYTES:
                repository = filled[next(parent for parent in Path(path).parents if parent in filled)]
                if stored := _lfs_file(repository, entry):
                    if stored.is_file():
                        entries[path] = file_entry(stored)._replace(mode=entry.mode, large=True)
                    else:
                        absent.append(os.path.relpath(path, checkout))
        files = self._as_source(self._moved(entries, checkout))
        if absent:
            remedy = f"`git lfs fetch origin {commit[:12]}` downloads them."
            files.notes.append(f"These LFS files of {commit[:12]} are only pointers: {first_few(absent, 4)}. {remedy}")
        if empty := [str(folder.relative_to(checkout)) for folder, origin in filled.items() if not origin]:
            remedy = "`git submodule update --init --recursive` fetches them."
            files.notes.append(f"These submodules of {commit[:12]} are empty: {first_few(empty, 4)}. {remedy}")
        return files

    def _bundled(self, arm: Arm, checkout: Path) -> ArmFiles:
        assert self._project.unpacked
        bundled, folder = self._project.bundled[arm], self._project.unpacked / BUNDLED_SOURCES / arm
        if bundled.commit:
            write_git_folder(checkout, bundled.commit)
        links = {str(self._root / path): FileEntry("link", target) for path, target in bundled.links.items()}
        return self._as_source(self._moved(_scan(folder), folder) | links)

    def _as_source(self, entries: Entries) -> ArmFiles:
        source = self._identify({path: entry for path, entry in entries.items() if entry.kind != "folder"})
        for name, identity in source.items():
            # The same file has the same date in both arms, or one alone would find a cache older than its source.
            path = str(self._root / name)
            if self._source.get(name) == identity and not link_target(identity):
                entries[path] = self._entries[path]._replace(mode=entries[path].mode)
        return ArmFiles(entries, source)

    def _with_data(self, files: ArmFiles) -> ArmFiles:
        """Add the working tree's ignored files, untracked data and empty folders, where the ref has nothing."""
        parents = set(map(os.path.dirname, self._entries))
        for path, entry in self._entries.items():
            is_source = path in self._tree.source or path.endswith(".pyc")
            if not is_source and path not in parents and path not in files.entries:
                add_entry(files.entries, path, entry)
        return files

    def _identify(self, entries: Entries) -> dict[str, str]:
        identities = {}
        for path, entry in entries.items():
            if entry.kind == "link":
                identity = _LINK + os.path.relpath(self._target(path, entry), os.path.dirname(path))  # noqa: PTH120
            else:
                identity = sha256_of(Path(entry.origin), remember=entry.large)
            identities[os.path.relpath(path, self._root)] = identity
        return identities

    def _moved(self, entries: Entries, folder: Path) -> Entries:
        """Give the entries of a checkout the paths that they have in the user's tree."""
        return {str(self._root / Path(path).relative_to(folder)): entry for path, entry in entries.items()}

    def _target(self, link: str, entry: FileEntry) -> str:
        """Return the absolute path that a link leads to. Inside the root, later links are the arm's own to follow."""
        target = os.path.normpath(Path(link).parent / entry.origin)
        return place_in(target, str(self._root)) or os.path.realpath(target)

    def _follow(self, entries: Entries) -> None:
        """Make each link's target absolute, and add whatever is outside the root that a link or a command leads to."""
        links = [path for path, entry in entries.items() if entry.kind == "link"]
        # A folder above the root is everything.
        targets = [path for path in self._tree.named if not self._root.is_relative_to(path)]
        while links or targets:
            for link in links:
                entries[link] = FileEntry("link", self._target(link, entries[link]))
                targets.append(entries[link].origin)
            links = []
            target = targets.pop()
            if target in entries or Path(target).is_relative_to(self._root) or is_device(target):
                continue
            for path, entry in self._outside(target).items():
                is_new = path not in entries and not Path(path).is_relative_to(self._root)
                if is_new and add_entry(entries, path, entry) and entry.kind == "link":
                    links.append(path)

    def _outside(self, target: str) -> Entries:
        if target not in self._followed:
            found = self._tree.scanner.scan(Path(os.path.realpath(target)))
            if (real := os.path.realpath(target)) != target:
                found[target] = FileEntry("link", real)
            # Where nothing is yet, a launch may write.
            if os.path.isdir(parent := os.path.dirname(real)):  # noqa: PTH112, PTH120 - it may be too long a name.
                found[parent] = FileEntry("folder")
            self._followed[target] = self._freeze(found)
        return self._followed[target]

    def _freeze(self, found: Entries) -> Entries:
        """Copy the files that are small enough, so that later edits change nothing, and mark the rest as large."""
        frozen = {path: entry for path, entry in found.items() if entry.kind != "file"}
        files = [(entry.size, path) for path, entry in found.items() if entry.kind == "file"]
        for size, path in sorted(files):
            is_small_source = size <= _SOURCE_BYTES and (path in self._tree.source or path.endswith(CODE))
            if not is_small_source and size > self._room:
                frozen[path] = found[path]._replace(large=True)
                continue
            if not is_small_source:
                self._room -= size
            copy = self._store / f"files{path}"
            copy.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # It has just been removed.
                copy_file(path, copy)
                frozen[path] = found[path]._replace(origin=str(copy))
        return frozen

    def _launchers(self, environment: Path) -> Entries:
        """Stand in for a Python environment, with a script for each of its programs that starts the real one."""
        entries: Entries = {}
        for program in filter(Path.is_file, environment.glob("bin/*")):
            script = self._store / f"launchers{program}"
            script.parent.mkdir(parents=True, exist_ok=True)
            if program.name.startswith("activate"):
                copy_file(str(program), script)
            else:
                script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(str(program))} "$@"\n'))
            entries[str(program)] = file_entry(script)._replace(mode=0o755)
        return entries


def is_device(path: str) -> bool:
    """Tell whether a link to this path stays as it is, as one to /dev/null does."""
    return bool(re.match(r"/(dev(?!/shm)|proc|sys)/", path))


def add_entry(entries: Entries, path: str, entry: FileEntry) -> bool:
    """Add an entry, unless a file or a link is in the place of one of its folders."""
    parents = [str(parent) for parent in Path(path).parents]
    if any(parent in entries and entries[parent].kind != "folder" for parent in parents):
        return False
    entries[path] = entry
    return True


def _scan(folder: Path) -> Entries:
    """List a folder of Paceline's own, in which nothing is taken for an environment or a run."""
    tracked = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]  # noqa: PTH118
    return Scanner(limit=MAX_REPOSITORY_FILES, remedy="Gate a smaller commit.", tracked=tracked).scan(folder)


def _lfs_file(repository: Repository | None, entry: FileEntry) -> Path | None:
    return repository.lfs_file(Path(entry.origin).read_bytes()) if repository else None
