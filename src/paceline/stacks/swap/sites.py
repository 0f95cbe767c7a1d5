"""Where a stack keeps its libraries: in an image, or among the files of this machine or a node."""

import json
import os
import posixpath
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from paceline.records.errors import InputError
from paceline.stacks.cache import cache_folder, key_of, make_once
from paceline.stacks.swap.elf import Elf
from paceline.stacks.swap.loader import ORIGIN, Loader
from paceline.stacks.swap.scan import library_files

# These hold a whole system, not one Python environment.
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
# A spec may lie in someone's home folder.
_MAX_FOLDERS = 20_000
_MAX_PATH = 4096
ASK_PYTHON = "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.path[1:]]))"


class Site(Protocol):
    """A place in which to look for a stack's copies of a library."""

    loader: Loader

    @property
    def searched(self) -> str:
        """Where copies were looked for, in words."""

    @property
    def files(self) -> list[str]:
        """Every file and link that is named like a library."""

    @property
    def inherited(self) -> list[str]:
        """The RPATH of the workload's program, which its libraries search too."""

    def copies(self, soname: str) -> list[str]:
        """The files to replace. One that a bare name would find comes first."""

    def can_add_links(self, folder: str) -> bool:
        """Whether the swapped stack gets a folder of its own there, to which links can be added."""

    def link_folders(self, path: str, elf: Elf) -> list[str]:
        """The real folders in which this copy's replacement would find a new link, in its order."""


class ImageSite:
    """The files of an image, whose sonames are indexed once."""

    searched = "the image"

    def __init__(self, loader: Loader, image_id: str) -> None:
        def index(path: Path) -> None:
            root = loader.file("/")
            found = library_files(root, skip=[root / name for name in ("proc", "sys", "dev")])
            files = [f"/{Path(file).relative_to(root)}" for file in found]
            path.write_text(json.dumps({file: loader.soname(file) for file in files}))

        known = json.loads(make_once(cache_folder("swap/indexes") / key_of(image_id), index).read_text())
        loader.sonames.update(known)
        self.loader = loader
        self.inherited: list[str] = []
        self.files = list(known)

    def copies(self, soname: str) -> list[str]:
        return _without_stubs(map(self.loader.real, self.loader.matching(soname, self.files)))

    def can_add_links(self, folder: str) -> bool:
        return True

    def link_folders(self, path: str, elf: Elf) -> list[str]:
        return list(map(self.loader.real, self.loader.folders(path, elf)))


class Python(NamedTuple):
    executable: Path
    # As the interpreter spells it, and without links. A system's Python has no environment to clone.
    prefix: str
    environment: Path | None
    path: list[str]


@dataclass
class HostSite:
    """The files that a workload may load if no container is started for it: this machine's, or a node's."""

    loader: Loader
    interpreter: str
    command: Sequence[str]
    # Files and folders that the spec points at.
    hints: Sequence[str]
    # The artifacts, which are no copies of the stack's, wherever they lie.
    artifacts: Sequence[Path]
    # Given for a node, whose environment cannot be cloned.
    node_python: Python | None = None

    @property
    def searched(self) -> str:
        if "/" in self.hints:
            return "the image"
        return (
            f"the command's libraries, the environment of {self.interpreter}, LD_LIBRARY_PATH, "
            f"the system's libraries or {self.loader.working_folder}{' on the first node' if self.node_python else ''}"
        )

    @cached_property
    def python(self) -> Python:
        if self.node_python:
            return self.node_python
        env, folder = self.loader.env, self.loader.working_folder
        try:
            command = [self.interpreter, "-B", "-c", ASK_PYTHON]
            answer = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=True)
            executable, prefix, path = json.loads(answer.stdout.splitlines()[-1])
        except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
            raise InputError(f"{self.interpreter} does not run as Python. Name one that does.") from None
        real = Path(prefix).resolve()
        return Python(Path(executable), prefix, None if str(real) in _SYSTEM_PREFIXES else real, path)

    @cached_property
    def programs(self) -> dict[str, Elf]:
        """The ELF programs in the command. Any word may be one, after mpirun, env or numactl."""
        found = [self.loader.real(path) for word in self.command if (path := self._which(word))]
        return {path: elf for path in found if (elf := self.loader.elf(path))}

    def _which(self, word: str) -> str | None:
        if "\0" in word or len(word) > _MAX_PATH:
            return None
        folders = [""] if "/" in word else os.get_exec_path(self.loader.env)
        paths = (posixpath.join(self.loader.working_folder, folder, word) for folder in folders)
        return next((path for path in paths if self.loader.soname(path) is not None), None)

    @cached_property
    def inherited(self) -> list[str]:
        return [
            folder
            for path, elf in self.programs.items()
            if elf.search_path and elf.search_path.tag == "RPATH"
            for folder in self.loader.own_folders(path, elf)
        ]

    @cached_property
    def linked(self) -> list[str]:
        return [at for path, elf in self.programs.items() for at in self.loader.load(path, elf).paths.values()]

    @cached_property
    def files(self) -> list[str]:
        environment = self.python.environment
        folders = [self.loader.real(posixpath.join(self.loader.working_folder, entry)) for entry in self.python.path]
        search = self.loader.library_files
        return [
            *(file for folder in self.loader.library_path for file in search(folder, max_folders=1)),
            *(search(str(environment), skip=[cache_folder("swap")]) if environment else ()),
            *self._library_files_in(folder for folder in folders if not self.can_add_links(folder)),
        ]

    def copies(self, soname: str) -> list[str]:
        """The files to replace, from the first kind of place that has some: a wheel's copy hides the system's."""
        if linked := self.loader.matching(soname, self.linked):
            return _without_stubs(map(self.loader.real, linked))
        found = (
            self.loader.matching(soname, self.files)
            or self.loader.matching(soname, self.loader.system_paths(soname))
            or self.loader.matching(soname, self._hinted)
        )
        return _without_stubs(map(self._file_to_replace, found))

    def can_add_links(self, folder: str) -> bool:
        environment = self.python.environment
        return environment is not None and Path(folder).is_relative_to(environment)

    def link_folders(self, path: str, elf: Elf) -> list[str]:
        """The copy's $ORIGIN folders alone, as in a clone an absolute entry still leads to the user's own."""
        entries = elf.search_path.text.split(":") if elf.search_path and self.can_add_links(path) else []
        folders = zip(entries, self.loader.own_folders(path, elf), strict=False)
        return [self.loader.real(folder) for entry, folder in folders if ORIGIN.match(entry)]

    def _file_to_replace(self, path: str) -> str:
        """Resolve a path, but keep a link that leaves the environment: it stands for the file that it leads to."""
        path = posixpath.join(self.loader.real(posixpath.dirname(path)), posixpath.basename(path))
        real = self.loader.real(path)
        return path if self.can_add_links(path) and not self.can_add_links(real) else real

    @cached_property
    def _hinted(self) -> list[str]:
        paths = [self.loader.real(posixpath.join(self.loader.working_folder, hint)) for hint in self.hints]
        files = [path for path in paths if self.loader.soname(path) is not None and Path(path) not in self.artifacts]
        return [*files, *self._library_files_in(paths)]

    def _library_files_in(self, folders: Iterable[str]) -> list[str]:
        skip = [cache_folder(""), *self.artifacts, *map(Path, ("/proc", "/sys", "/dev"))]
        files = (
            file
            for top in folders
            for file in self.loader.library_files(top, skip=skip, max_folders=None if top == "/" else _MAX_FOLDERS)
        )
        return [file for file in files if not any(map(Path(file).resolve().is_relative_to, self.artifacts))]


def _without_stubs(paths: Iterable[str]) -> list[str]:
    """Drop repeats, and the empty libraries that CUDA keeps for the linker in folders called stubs."""
    return [path for path in dict.fromkeys(paths) if Path(path).parent.name != "stubs"]
