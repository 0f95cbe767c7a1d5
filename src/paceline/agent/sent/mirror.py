"""The node's copies of the controller's files: what the controller has at /a/b is at a/b under one root.

The controller plans and judges in its own paths. They are led into the copies on the way in, and the root is taken off
all that the agent reports.
"""

import json
import os
import re
import shutil
import stat
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from ..folders import RestorableFolder
from .messages import ListedFile, OpenRequest, PlaceRequest, TreeKind
from .store import FileStore

NODE_ROOT = "PACELINE_NODE_ROOT"
_LARGE_BYTES = 1 << 20
Value = TypeVar("Value")


class Mirror:
    """One run's folder on this node."""

    def __init__(self, request: OpenRequest, node: int, agent_folder: Path) -> None:
        scratch = Path(request["scratch"]).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        if os.statvfs(scratch).f_flag & os.ST_NOEXEC:
            raise OSError(0, "Set cluster.scratch to a folder that is not mounted noexec, as this is", str(scratch))
        self.store = FileStore(scratch)
        # The same on all nodes, as paths can enter a compiled program, unless the nodes share this folder.
        self.root = f"{scratch}/paceline-{request['run']}"
        try:
            Path(self.root).mkdir(0o700, exist_ok=request["keep"])
        except FileExistsError:
            self.root += f"-{node}"
            Path(self.root).mkdir(0o700)
        # A project in /tmp has these below it.
        self._never_led = (self.root, str(agent_folder))
        self._tops: dict[str, TreeKind] = {request["work"]: "private", **request["placed"]}
        self._private: dict[str, RestorableFolder] = {}
        self._compile_tops()
        Path(self.root + request["work"]).mkdir(parents=True, exist_ok=True)

    def lead(self, value: Value) -> Value:
        """Lead the paths in a text, or in all the texts of a message, into the copies."""
        if isinstance(value, str):
            return cast(Value, self._paths.sub(self._lead_path, value))
        if isinstance(value, list):
            return cast(Value, [self.lead(each) for each in value])
        if isinstance(value, dict):
            return cast(Value, {key: self.lead(each) for key, each in value.items()})
        return value

    def _lead_path(self, found: re.Match[str]) -> str:
        path = found[0]
        # Such as data that the node has in a folder with the project's name.
        is_nodes_own = os.path.lexists(path) and not os.path.lexists(self.root + path)
        if path.startswith(self._never_led) or (is_nodes_own and not path.startswith(self._only_copies)):
            return path
        return self.root + path

    def _compile_tops(self) -> None:
        self._only_copies = tuple(top for top, kind in self._tops.items() if kind != "plain")
        spellings = {spelling for top in self._tops for spelling in (top, json.dumps(top)[1:-1])}
        tops = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        self._paths = re.compile(rf"""(?<![\w./~$}}-])(?:{tops})(?![\w.+-])(?:/[^\s:,;'"=\0]*)?""")

    def place(self, request: PlaceRequest) -> str:
        """Make a tree, or say which of its files are needed first."""
        top = self.root + request["top"]
        if folder := self._private.get(top):
            folder.discard_changes()
            folder.restore()
            return ""
        if self.store.error or not self.store.has(request["listing"]):
            raise OSError(0, self.store.error or "The list of its files did not arrive")
        packed = Path(self.store.path(request["listing"])).read_bytes()
        rows = [ListedFile(*row) for row in json.loads(zlib.decompress(packed))]
        needed = {
            row.origin: row.size for row in rows if row.kind == "file" and not self.store.has(row.origin, row.size)
        }
        if needed:
            self.store.check_room(sum(needed.values()))
            return "".join("1" if row.kind == "file" and row.origin in needed else "0" for row in rows)
        self._tops[request["top"]] = request["tree"]
        self._compile_tops()
        self._make_tree(top, rows, request["tree"])
        return ""

    def _make_tree(self, top: str, rows: list[ListedFile], kind: TreeKind) -> None:
        files = {top + row.path: row for row in rows if row.kind != "folder"}
        folders = [top + row.path for row in rows if row.kind == "folder"]
        Path(top).parent.mkdir(parents=True, exist_ok=True)

        def make(path: str) -> None:
            self._make(Path(path), files[path], kind)

        if kind == "private":
            self._private[top] = RestorableFolder(Path(top), folders, files, make, shared=False)
            self._private[top].restore()
            return
        for folder in folders:
            Path(folder).mkdir(parents=True, exist_ok=True)
        # Links and scripts come last, as where they lead depends on what is there.
        for path in sorted(files, key=lambda path: files[path].kind == "link" or _names_paths(path)):
            Path(path).unlink(missing_ok=True)
            make(path)

    def _make(self, path: Path, row: ListedFile, kind: TreeKind) -> None:
        if row.kind == "link":
            path.symlink_to(self.lead(row.origin))
            return
        stored, mode = Path(self.store.path(row.origin)), row.mode & 0o777 | stat.S_IRUSR
        if row.size < _LARGE_BYTES and _names_paths(str(path)) and b"\0" not in (script := stored.read_bytes()):
            path.write_bytes(os.fsencode(self.lead(os.fsdecode(script))))
        else:
            if _may_link(stored, row, kind):
                with suppress(OSError):  # Some file systems have no hard links.
                    os.link(stored, path)
                    return
            shutil.copyfile(stored, path)
        path.chmod(mode)
        os.utime(path, ns=(row.modified_ns, row.modified_ns))

    def borrow(self, folder: str) -> None:
        """Put a link to the node's own folder in the place of its copy, for relative paths that lead there."""
        link = Path(self.root + folder)
        if not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)


def _names_paths(path: str) -> bool:
    """Tell whether a file is one in which an environment spells out its own place."""
    return path.endswith((".pth", "_finder.py")) or path.rpartition("/")[0].endswith("/bin")


def _may_link(stored: Path, row: ListedFile, kind: TreeKind) -> bool:
    if kind == "private" or (kind == "plain" and row.size < _LARGE_BYTES) or not row.size:
        return False
    status = stored.stat()
    # Bytecode is valid only for its source's date. A large file's date is not worth a copy.
    has_date = status.st_mtime_ns == row.modified_ns or row.size >= _LARGE_BYTES
    return has_date and stat.S_IMODE(status.st_mode) == row.mode & 0o777 | stat.S_IRUSR
