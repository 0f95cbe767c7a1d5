"""A node's files as a swap needs them, asked for and fetched only as they are needed."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from paceline.records.base import Say
from paceline.records.errors import PacelineError
from paceline.stacks.cache import cache_folder, key_of, make_once
from paceline.stacks.on_nodes.shell import NodeShell, call_on_node
from paceline.stacks.swap import scan
from paceline.stacks.swap.trees import LocalTree

_WORTH_SAYING_BYTES = 10**7


class NodeTree:
    """The first node's own files, with what it is sent of this machine's, in `sent`, laid over them."""

    def __init__(self, shell: NodeShell, python: str, sent: Sequence[Path], say: Say) -> None:
        self._shell, self._python, self._sent, self._say = shell, python, sent, say
        self._here = LocalTree()
        self._folders: dict[str, dict[str, str | None]] = {}
        self._files: dict[str, Path] = {}

    def link(self, path: str) -> str | None:
        if self._is_sent(path):
            return self._here.link(path)
        folder, name = posixpath.split(path)
        return self._links_in(folder).get(name)

    def names(self, folder: str) -> list[str]:
        below = [top.relative_to(folder).parts[0] for top in self._sent if Path(folder) in top.parents]
        sent = self._here.names(folder) if self._is_sent(folder) else below
        return sorted({*sent, *self._links_in(folder)})

    def soname(self, path: str) -> str | None:
        if self._is_sent(path):
            return self._here.soname(path)
        return call_on_node(self._shell, self._python, scan.soname_of, path) if self._exists(path) else None

    def file(self, path: str) -> Path:
        if self._is_sent(path):
            return Path(path)
        if path not in self._files:
            self._files[path] = self._fetch(path)
        return self._files[path]

    def libraries(self, top: str, skip: Sequence[str], max_folders: int | None) -> dict[str, str | None]:
        if self._is_sent(top):
            return self._here.libraries(top, skip, max_folders)
        return call_on_node(self._shell, self._python, scan.sonames_under, top, skip, max_folders)

    def _is_sent(self, path: str) -> bool:
        return any(map(Path(path).is_relative_to, self._sent)) and os.path.lexists(path)

    def _exists(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return name in self._links_in(folder)

    def _links_in(self, folder: str) -> dict[str, str | None]:
        if folder not in self._folders:
            is_missing = folder != "/" and self._links_in(posixpath.dirname(folder)) and not self._exists(folder)
            found = {} if is_missing else call_on_node(self._shell, self._python, scan.links_in, folder)
            self._folders[folder] = found
        return self._folders[folder]

    def _fetch(self, path: str) -> Path:
        """Copy a file into the cache, unless it is there. A command may also name data, which is left alone."""
        state = call_on_node(self._shell, self._python, scan.loader_file_state, path) if self._exists(path) else None
        if not state:
            return cache_folder("swap/fetched") / "none"
        size, modified, *on_this_node = state

        def fetch(new: Path) -> None:
            if size >= _WORTH_SAYING_BYTES:
                self._say(f"Fetching {path} ({size / 1e6:,.0f} MB) from the first node.")
            new.mkdir()
            self._shell.fetch([path], new)
            if not (new / path[1:]).is_file() or (new / path[1:]).stat().st_size != size:
                raise PacelineError(f"{path} changed on the first node while it was read. Run this again.")

        key = key_of(path, size, modified, self._shell.image_id or on_this_node)
        return make_once(cache_folder("swap/fetched") / key, fetch) / path[1:]
