"""Gets a Python environment of this machine to work on the nodes."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.agent.sent.messages import BorrowRequest, CompareRequest, PythonRequest
from paceline.agent.sent.pythons import ASK_ABI, fingerprint_folders
from paceline.launch.nodes import BadNodes, Nodes
from paceline.launch.sending.listing import Listing, list_paths, list_tree, walk
from paceline.launch.sending.sender import TRANSFER_SECONDS, Sender
from paceline.records.stack import PreparedStack
from paceline.records.swap import SearchPath
from paceline.stacks.interpreters import run_captured

_ASK_FOLDERS = "import sys, sysconfig; print(sys.base_prefix); print(sysconfig.get_path('stdlib'))"
_FINDERS, _PATH_LINE = "__editable__*_finder.py", r"^(?P<path>/.*\S)"
_SYSTEM_PREFIXES = ("/usr", "/usr/local")


def environment_of(stack: PreparedStack) -> Path | None:
    """Return the virtual environment of this machine that a stack runs in, if it does."""
    return None if stack.image or stack.on_nodes else environment_with(Path(stack.python))


def environment_with(program: Path) -> Path | None:
    folder = program.parent.parent
    return folder if (folder / "pyvenv.cfg").is_file() else None


def editable_roots(environment: Path) -> list[Path]:
    """List the folders and files outside an environment that its editable installs import."""
    paths = [*_find(environment, "*.pth", _PATH_LINE), *_find(environment, _FINDERS, r"'(?P<path>/[^']+)'")]
    found = (each for path in paths for each in (Path(path), Path(f"{path}.py")) if each.exists())
    return sorted({path for path in found if not path.is_relative_to(environment)})


def editable_search_path(environment: Path) -> list[Path]:
    """List the folders that, on Python's path, would stand in for an environment's editable installs."""
    # A finder names a package's own folder, whose modules would hide others, such as `random`.
    above_packages = _find(environment, _FINDERS, r"'(?P<name>\w+)': '(?P<path>/[^']+)/(?P=name)'")
    return sorted(set(map(Path, [*_find(environment, "*.pth", _PATH_LINE), *above_packages])))


def _find(environment: Path, files: str, pattern: str) -> Iterator[str]:
    """Yield the group `path` of each match in these files of an environment's site folder."""
    for file in environment.glob(f"lib/*/site-packages/{files}"):
        yield from (found["path"] for found in re.finditer(pattern, file.read_text(errors="replace"), re.M))


def interpreter_of(environment: Path) -> tuple[str, Path]:
    """Return the ABI and the real path of the interpreter that an environment is based on."""
    abi, _, python = run_captured([environment / "bin/python", "-I", "-S", "-c", ASK_ABI]).stdout.strip().partition(" ")
    return abi, Path(python)


class EnvironmentSender:
    """Sends environments, unless all nodes have the very same files, as in a shared home folder."""

    def __init__(self, nodes: Nodes, sender: Sender, *, project: Path, list_root: Callable[[Path], Listing]) -> None:
        self._nodes, self._sender, self._project, self._list_root = nodes, sender, project, list_root
        self._all = range(len(nodes.machines))

    def send(self, environment: Path, *, exact: bool) -> None:
        """Make an environment run on every node. If `exact`, no other interpreter may stand in for its own."""
        roots = [root for root in editable_roots(environment) if not root.is_relative_to(self._project)]
        is_sent = any(environment.is_relative_to(top) for top, kind in self._sender.placed.items() if kind == "fixed")
        if not is_sent and self._is_shared([str(folder) for folder in (environment, *roots)]):
            request = BorrowRequest(kind="borrow", folder=str(environment))
            self._nodes.require(f"use {environment}", dict.fromkeys(self._all, request), seconds=TRANSFER_SECONDS)
            return
        for root in roots:
            self._sender.place(self._list_root(root), "plain")
        if not is_sent:
            self._sender.place(list_tree(environment), "fixed")
        self._find_interpreter(environment, exact=exact)

    def _is_shared(self, folders: list[str]) -> bool:
        request = CompareRequest(kind="compare", folders=folders)
        replies = self._nodes.require("list its files", dict.fromkeys(self._all, request), seconds=TRANSFER_SECONDS)
        return set(replies.values()) == {fingerprint_folders(folders)}

    def _find_interpreter(self, environment: Path, *, exact: bool) -> None:
        """Base the nodes' copies on a Python of theirs of the same version, or else on a copy of this machine's."""
        abi, python = interpreter_of(environment)
        own = [str(python), python.name, "python3", "python"]
        lacking = list(self._all) if exact else self._base_on(environment, abi, own, list(self._all))
        if not lacking:
            return
        for listing in _interpreter_files(python):
            self._sender.place(listing, "fixed", lacking)
        if lacking := self._base_on(environment, abi, [str(python)], lacking):
            hosts = [self._nodes.machines[node].host for node in lacking]
            raise BadNodes(
                f"{environment} is built for {python} ({abi}). {', '.join(hosts)} has no Python like it, and cannot "
                "run a copy. Install that version there, name a Python of theirs as baseline.python, or use an image.",
                hosts,
            )

    def _base_on(self, environment: Path, abi: str, candidates: list[str], nodes: list[int]) -> list[int]:
        """Return the nodes on which none of the candidates will do."""
        request = PythonRequest(kind="python", environment=str(environment), abi=abi, candidates=candidates)
        replies = self._nodes.require(f"use {environment}", dict.fromkeys(nodes, request), seconds=TRANSFER_SECONDS)
        return [node for node in nodes if not replies[node]]


def _interpreter_files(python: Path) -> Iterator[Listing]:
    """List an interpreter, its standard library, and the libraries that came with it."""
    prefix, library = map(Path, run_captured([python, "-I", "-S", "-c", _ASK_FOLDERS]).stdout.splitlines())
    paths = list(walk(library, without=("site-packages", "test")))
    if str(prefix) in _SYSTEM_PREFIXES:
        yield list_paths(library, paths)
    else:
        yield list_paths(library.parent, [*paths, *map(str, library.parent.glob("*.so*"))])
    yield list_tree(python, origins={str(python): str(_movable(python, library.parent))})


def _movable(python: Path, libraries: Path) -> Path:
    """Return an interpreter's file, or a copy that can be moved if it finds libpython by an absolute path."""
    # Only this pays for importing the ELF reader.
    from paceline.stacks.swap.elf import read_elf
    from paceline.stacks.swap.patch import Patch

    elf = read_elf(python)
    if not (elf.search_path and elf.search_path.text.startswith("/")):
        return python
    beside = f"$ORIGIN/{os.path.relpath(libraries, python.parent)}"
    return Patch(elf, SearchPath(tag="RPATH", text=f"{beside}:{elf.search_path.text}"), {}).file()
