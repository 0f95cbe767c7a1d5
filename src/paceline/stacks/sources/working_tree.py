"""The user's files at one moment, and which of them are source and which are data."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from paceline.stacks.sources.project import BUNDLED_SOURCES, Project

NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".pxd", ".rs")
CODE = (".py", ".pyi", ".pyc", ".pth", ".ipynb", ".sh", ".bash", ".so", *NATIVE)
_SETTINGS = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini")


class WorkingTree:
    """Lists a project, by absolute paths. `named` are those that the commands name, and `skip` are passed over."""

    def __init__(self, project: Project, named: Iterable[Path] = (), skip: Collection[Path] = ()) -> None:
        self._project = project
        self.named = {str(path) for path in named}
        self.repositories = list(project.repository.with_submodules()) if project.repository else []
        self._tracked = {path for each in self.repositories for path in each.tracked()}
        self.scanner, self.entries = project.scan(self._tracked, skip)
        self._untracked = {path for each in self.repositories for path in each.untracked()} & self.entries.keys()
        # What an arm with a ref must not see.
        self.source = {path for path, entry in self.entries.items() if entry.kind != "folder" and self._is_source(path)}
        modified = {path for each in self.repositories for path in each.modified()}
        self.uncommitted = modified | (self.source & self._untracked)
        # By their paths from the root.
        self.untracked_source = sorted(os.path.relpath(path, project.root) for path in self._untracked & self.source)
        self.untracked_data = sorted(os.path.relpath(path, project.root) for path in self._untracked - self.source)

    def _is_source(self, path: str) -> bool:
        if unpacked := self._project.unpacked:
            name = os.path.relpath(path, self._project.root)
            return any((unpacked / BUNDLED_SOURCES / arm / name).exists() for arm in self._project.bundled)
        if not self.repositories:
            return path.endswith(CODE + _SETTINGS)
        if path in self._untracked:
            return path.endswith(CODE) or (path.endswith(_SETTINGS) and path not in self.named)
        return path in self._tracked
