"""What a Python has installed, and how that is linked into a virtual environment of the cache.

A copy's files are hard links to the user's. So uv never sees them: it installs beside placeholders that hold only
metadata, and whatever it has not replaced is linked in afterwards. Nothing is written over, or through a link.
"""

import csv
import json
import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path, PurePosixPath

from packaging.version import InvalidVersion, Version

from paceline.spec.values import package_name
from paceline.stacks.cache import key_of
from paceline.stacks.errors import StackError
from paceline.stacks.interpreters import Interpreter, failure_reason, host_stack, run_python
from paceline.stacks.swap.clone import fingerprint, link_or_copy

_ASK_PATH = "import json, sys; print('\\n' + json.dumps(sys.path))"
_SITES = ("site-packages", "dist-packages")
_PLACEHOLDER = "PACELINE_PLACEHOLDER"
# The first line of a script, or the three that pip and uv write where a path does not fit in one.
_SHEBANG = re.compile(
    rb"""#! ?(?P<python>/.*/python[\w.]*)(?P<options> -\w+)?\r?\n"""
    rb"""|#!/bin/sh\n'''exec' ["']?(?P<quoted>/.*/python[\w.]*)["']? "\$0" "\$@"\n' '''\n"""
)


@dataclass(frozen=True)
class Installed:
    """One installed distribution."""

    name: str
    version: str
    # Its .dist-info or .egg-info.
    info: Path

    @property
    def is_from_index(self) -> bool:
        """False for an editable install, or one from a path or URL, whose version does not say what it holds."""
        return not (self.info / "direct_url.json").exists()

    @cached_property
    def files(self) -> list[str]:
        """Its paths from the site folder. Debian's packages list none, so theirs are the top-level names."""
        distribution = PathDistribution(self.info)
        if record := distribution.read_text("RECORD"):
            return [self.info.name, *(row[0] for row in csv.reader(record.splitlines()) if row)]
        modules = (distribution.read_text("top_level.txt") or self.name.replace("-", "_")).split()
        beside = (entry.name for entry in self.info.parent.iterdir() if entry.name.partition(".")[0] in modules)
        return [self.info.name, *beside]

    def runs_on(self, python: Interpreter) -> bool:
        """Tell whether it can be carried to another version of Python, as it is not compiled for its own."""
        tags = re.findall(r"^Tag: \D*3(\d*)-(\w+)-", PathDistribution(self.info).read_text("WHEEL") or "", re.M)
        if tags:
            return any(abi in ("none", "abi3") and int(minor or 0) <= python.version[1] for minor, abi in tags)
        return not any(next((self.info.parent / name).glob("**/*.cpython-*.so"), None) for name in self.files)


@dataclass(frozen=True)
class Installation:
    """A Python with its site folders, in the order in which it imports from them."""

    python: Interpreter
    sites: tuple[Path, ...]

    @cached_property
    def key(self) -> str:
        """A name that changes whenever a package does."""
        return key_of(self.python, [fingerprint(site) for site in self.sites])

    @cached_property
    def packages(self) -> dict[str, Installed]:
        """What it imports, by name."""
        return {each.name: each for site in reversed(self.sites) for each in installed_in(site)}

    @property
    def is_self_contained(self) -> bool:
        """Whether it is a virtual environment that holds all of its packages."""
        folder = Path(self.python.path).parent.parent.resolve()
        return (folder / "pyvenv.cfg").exists() and all(site.is_relative_to(folder) for site in self.sites)

    @property
    def prefixes(self) -> list[Path]:
        """The folders that hold the sites' `bin` and `lib`."""
        return list(dict.fromkeys(site.parent.parent.parent for site in self.sites))


def installation_of(python: Interpreter) -> Installation:
    """Ask a Python where its packages are."""
    done = run_python(host_stack(python.path), _ASK_PATH, env={"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "1"})
    if done.returncode:
        raise StackError(f"{python} does not start: {failure_reason(done)}. Repair it, or name another.", key="python")
    path = map(Path, json.loads(done.stdout.splitlines()[-1]))
    sites = dict.fromkeys(entry.resolve() for entry in path if entry.name in _SITES and entry.is_dir())
    return Installation(python, tuple(sites))


def installed_in(site: Path) -> Iterator[Installed]:
    for info in sorted([*site.glob("*.egg-info"), *site.glob("*.dist-info")]):
        with suppress(OSError, ValueError):
            metadata = PathDistribution(info).metadata
            if "Name" in metadata and "Version" in metadata:
                yield Installed(package_name(metadata["Name"]), metadata["Version"], info)


def write_placeholders(packages: Iterable[Installed], site: Path) -> None:
    """Make uv take these packages for installed in `site`."""
    for package in packages:
        try:
            info = site / f"{package.name.replace('-', '_')}-{Version(package.version)}.dist-info"
        except InvalidVersion:
            continue
        distribution = PathDistribution(package.info)
        fields = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {package.version}"]
        fields += (f"Provides-Extra: {extra}" for extra in distribution.metadata.get_all("Provides-Extra") or ())
        fields += (f"Requires-Dist: {requirement}" for requirement in distribution.requires or ())
        info.mkdir()
        (info / "METADATA").write_text("\n".join(fields) + "\n")
        (info / _PLACEHOLDER).touch()
        (info / "RECORD").write_text(
            "".join(f"{info.name}/{name},,\n" for name in ("METADATA", "RECORD", _PLACEHOLDER))
        )


def remove_placeholders(site: Path) -> None:
    for mark in list(site.glob(f"*.dist-info/{_PLACEHOLDER}")):
        shutil.rmtree(mark.parent)


def link_packages(source: Installation, target: Path, *, without: Collection[str]) -> None:
    """Link packages into the site folder `target`, but for those that it has already and those named in `without`."""
    hidden = {*without, *(each.name for each in installed_in(target))}
    for site in source.sites:
        packages = list(installed_in(site))
        replaced = _claimed(each for each in packages if each.name in hidden)
        kept = _claimed(each for each in packages if each.name not in hidden)
        _Merge(site, target, replaced, kept, source.sites).link_folder("")
        hidden |= {each.name for each in packages}


def _claimed(packages: Iterable[Installed]) -> set[str]:
    """List the files of some packages, and every folder above one."""
    paths: set[str] = set()
    for package in packages:
        for file in package.files:
            path = os.path.normpath(file)
            while path and path not in paths:
                paths.add(path)
                path = path.rpartition("/")[0]
    return paths


@dataclass(frozen=True)
class _Merge:
    """The linking of one site folder into another, in which whatever is there already wins."""

    source: Path
    target: Path
    # A folder that only replaced packages claim goes whole: with bytecode left in it, it could still be imported.
    replaced: set[str]
    kept: set[str]
    all_sites: tuple[Path, ...]

    def link_folder(self, folder: str) -> None:
        for entry in list(os.scandir(self.source / folder)):
            path = f"{folder}/{entry.name}" if folder else entry.name
            new = self.target / path
            if path in self.replaced and path not in self.kept:
                continue
            if os.path.lexists(new):
                if entry.is_dir() and self._is_shared(path):
                    self.link_folder(path)
            elif entry.is_symlink() and not (entry.is_dir() and path in self.replaced):
                new.symlink_to(os.path.realpath(entry))
            elif entry.is_dir():
                new.mkdir()
                self.link_folder(path)
            elif not folder and entry.name.endswith(".pth"):
                new.write_bytes(b"".join(map(self._moved_line, Path(entry).read_bytes().splitlines(keepends=True))))
            elif entry.is_file():
                link_or_copy(entry.path, new)

    def _is_shared(self, path: str) -> bool:
        """Tell whether a folder that both sites have is a namespace, and not two versions of one package."""
        new = self.target / path
        if new.is_symlink() or not new.is_dir():
            return False
        return path in self.kept or not any((top / path / "__init__.py").exists() for top in (self.source, self.target))

    def _moved_line(self, line: bytes) -> bytes:
        """Make a line of a .pth file lead where it did, unless that is to a site folder that is being copied."""
        text = os.fsdecode(line).strip()
        if text.startswith(("import ", "import\t")):
            return b"" if "addsitedir" in text and any(str(site) in text for site in self.all_sites) else line
        place = (self.source / text).resolve()
        if text.startswith("#") or (place.is_relative_to(self.source) and not text.startswith("/")):
            return line
        if place in self.all_sites:
            return b""
        return line if text.startswith("/") else os.fsencode(place) + b"\n"


def link_programs(source: Installation, environment: Path, *, without: Collection[str]) -> None:
    """Give an environment the scripts, programs and libraries that lie beside the source's packages.

    Scripts of the packages named in `without` are left out, and the others run on the environment's own Python.
    """
    gone = (PurePosixPath(file) for name in without if name in source.packages for file in source.packages[name].files)
    stale = {file.name for file in gone if file.parent.name == "bin"}
    scripts = environment / "bin"
    for prefix in source.prefixes:
        for program in _children(prefix / "bin"):
            new = scripts / program.name
            if program.name in stale or os.path.lexists(new) or not program.is_file():
                continue
            old = Path(source.python.path)
            if not move_script(program, new, old=old, python=scripts / "python") and program.parent.samefile(
                old.parent
            ):
                new.symlink_to(program)
        # Compiled modules find conda's libraries by relative paths, and packages their data under sys.prefix.
        for entry in (*_children(prefix / "lib"), *filter(Path.is_dir, _children(prefix))):
            new = environment / entry.relative_to(prefix)
            if not (entry.name.startswith((".", "python", "conda-meta")) or os.path.lexists(new)):
                new.symlink_to(entry)


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def move_script(script: Path, new: Path, *, old: Path, python: Path) -> bool:
    """Write a script of the interpreter `old` again for `python`. False if the file is no such script."""
    try:
        with script.open("rb") as file:
            found = _SHEBANG.match(file.read(8192))
    except PermissionError:
        return False
    if not found or os.path.realpath(os.fsdecode(found["python"] or found["quoted"])) != os.path.realpath(old):
        return False
    # The shell runs the second line, and to Python it starts a string. Unlike a first line, it takes any path.
    start = shlex.quote(str(python)) + os.fsdecode(found["options"] or b"")
    header = f"#!/bin/sh\n'''exec' {start} \"$0\" \"$@\"\n' '''\n"
    if re.fullmatch(r"[\w/.+-]{1,100}( -\w+)?", start):
        header = f"#!{start}\n"
    new.write_bytes(os.fsencode(header) + script.read_bytes()[found.end() :])
    shutil.copymode(script, new)
    return True
