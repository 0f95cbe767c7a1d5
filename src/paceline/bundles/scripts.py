"""Finding a workload's own files: those that the spec names, and those that they name or import in turn."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from paceline.agent.masking import Masker
from paceline.containers.mounts import parse_mounts
from paceline.records.errors import InputError
from paceline.spec.model import Spec
from paceline.stacks.sources.inventory import may_hold_credentials, may_hold_secret

# For a file or a folder that is found rather than asked for. More than that is data.
MAX_BYTES, MAX_FILES = 64 << 20, 10_000

_SOURCES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".gin")
_MAX_SOURCE_BYTES = 1 << 20
_WORD = re.compile(r"[\w./+-]+")
_IMPORT = re.compile(r"(?:\bfrom|\bimport|(?<!\S)-m)[ \t]+([\w., \t]+)")


class WorkloadFiles:
    """Gathers the files that a workload needs, and notes on those that are left out."""

    def __init__(self, folder: Path) -> None:
        self.folder = _normalised(folder)
        self.files: set[Path] = set()
        # Files and whole folders that a spec may name by their absolute paths.
        self.named: set[Path] = set()
        # The files that --include gave, and the files and folders that the spec itself names.
        self.asked: set[Path] = set()
        self.named_by_spec: set[Path] = set()
        self.notes: list[str] = []
        self._roots = [self.folder]
        self._unread: list[Path] = []
        self._tried_imports: set[Path] = set()

    def include(self, path: Path) -> None:
        """Add a file or a folder that the user asked for, whatever its size."""
        if not (path := _normalised(path)).exists():
            raise InputError(f"--include {path} does not exist. Give a file or a folder.")
        self.named.add(path)
        for file in self._without_credentials(_walk(path)) if path.is_dir() else [path]:
            self.asked.add(file)
            self._add(file)

    def add_all(self, files: Iterable[Path]) -> None:
        """Add source files, and those that they name or import in turn."""
        for file in files:
            self._add(file)
        self._follow_unread()

    def _follow_unread(self) -> None:
        while self._unread:
            self._follow_references(self._unread.pop())

    def add_data(self, files: Iterable[Path], mask: Masker) -> None:
        """Add files that nothing names, if together they are within the limits, and without any that has a secret."""
        files = [file for file in files if file.is_file() and not file.is_symlink() and file not in self.files]
        if _within_limits(files) is None:
            self.notes.append(f"Untracked files such as {files[0]} are too large for the bundle. --include adds them.")
            return
        for file in self._without_credentials(files):
            if may_hold_secret(file, mask):
                self.notes.append(f"{file} is left out, as it seems to hold a key, a login or a secret.")
            else:
                self.files.add(file)

    def search(self, spec: Spec) -> None:
        """Add the files that a spec names, and those that they name or import in turn."""
        stacks = spec.baseline, spec.candidate
        parts = spec.workload, *stacks
        commands = (spec.workload.command, *(stack.command for stack in stacks))
        texts = [text for command in commands for text in (" ".join(command), *command)]
        texts += [*spec.cluster.setup, spec.workload.function or ""]
        texts += _strings_in([[part.options, part.env, part.xla_flags] for part in parts])
        texts += _strings_in(spec.workload.per_gpu)
        in_container = any(stack.image for stack in stacks)
        for entry in ":".join(part.env.get("PYTHONPATH") or "" for part in parts).split(":"):
            root = _normalised(self.folder / entry)
            if root.is_dir() and (root.is_relative_to(self.folder) or not in_container):
                self._roots.append(root)
                if root != self.folder and not _is_installed(root):
                    self.named.add(root)
        for mount in (mount for stack in stacks for mount in parse_mounts(stack.mounts, self.folder)):
            self.named_by_spec.add(mount.source)
            self._add_found(mount.source, allow_outside=False)
        for text in texts:
            self._follow_imports(text, self.folder)
            for word in {text, text.partition("=")[2], *re.split("[=:,]", text), *_WORD.findall(text)} - {"", "/"}:
                found = os.path.exists(path := _normalised(self.folder / word)) and path not in self._roots  # noqa: PTH110
                # In a container, other absolute paths are the image's.
                if found and (path.is_relative_to(self.folder) or not in_container):
                    self.named_by_spec.add(path)
                    self._add_found(path, allow_outside=word.startswith("..") or path.suffix in _SOURCES)
        self._follow_unread()

    def _add_found(self, path: Path, *, allow_outside: bool) -> None:
        """Add a path that was found, or note that it is left out. `allow_outside` admits it from any folder."""
        if self.folder.is_relative_to(path) or any(map(path.is_relative_to, self.named - set(self._roots))):
            return
        files = None
        if (allow_outside or path.is_relative_to(self.folder)) and not _is_installed(path):
            files = _within_limits([path] if path.is_file() else _walk(path))
        if files is None:
            self.notes.append(f"{path} is not in the bundle. --include adds it.")
        elif files := list(self._without_credentials(files)):
            self.named.add(path)
            for file in files:
                self._add(file)

    def _without_credentials(self, files: Iterable[Path]) -> Iterator[Path]:
        for file in files:
            if may_hold_credentials(file) and file not in self.files:
                self.notes.append(f"{file} is left out, as its name suggests a secret. --include adds it.")
            else:
                yield file

    def _add(self, file: Path) -> None:
        if file not in self.files:
            self.files.add(file)
            self._unread.append(file)

    def _follow_references(self, file: Path) -> None:
        """Add what a source file or a script imports or names."""
        if file.stat().st_size > _MAX_SOURCE_BYTES:
            return
        text = file.read_text(errors="replace")
        if file.suffix not in _SOURCES and not text.startswith("#!"):
            return
        self._follow_imports(text, file.parent)
        # The slash of "$HERE/train.py" does not start a path.
        for word in {word.lstrip("/") for word in _WORD.findall(text)}:
            for path in {_normalised(start / word) for start in (file.parent, self.folder)} - self.files:
                if os.path.isfile(path):  # noqa: PTH113 - a word may be too long for a name.
                    self._add_found(path, allow_outside=True)

    def _follow_imports(self, text: str, beside: Path) -> None:
        names = {name for found in _IMPORT.findall(text) for name in re.findall(r"(?:^|,)[ \t.]*(\w{1,200})", found)}
        for path in {root / name for root in (beside, *self._roots) for name in names} - self._tried_imports:
            self._tried_imports.add(path)
            files = [module] if (module := path.with_suffix(".py")).is_file() else []
            files += [file for file in _walk(path) if file.suffix == ".py"]
            if not _is_installed(path):
                for file in files:
                    self._add(file)


def _normalised(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _is_installed(path: Path) -> bool:
    """Whether a path is in a Python environment, whose files are pinned by their versions instead."""
    return any(
        folder.name in ("site-packages", "dist-packages") or (folder / "pyvenv.cfg").exists()
        for folder in (path, *path.parents)
    )


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, except those of git, caches, Python environments and runs."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if name not in (".git", "__pycache__", "paceline-runs")
            and not any(Path(parent, name, mark).exists() for mark in ("pyvenv.cfg", "run.json"))
        ]
        yield from (file for name in names if (file := Path(parent, name)).is_file())


def _within_limits(files: Iterable[Path]) -> list[Path] | None:
    """List the files, or return None if they are too many or too large."""
    found, total = [], 0
    for file in files:
        found.append(file)
        if (total := total + file.stat().st_size) > MAX_BYTES or len(found) > MAX_FILES:
            return None
    return found


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | Sequence):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
