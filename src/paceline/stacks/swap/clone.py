"""Cloning a Python environment with hard links. A file in a clone may be replaced, but never written to."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from paceline.records.errors import PacelineError
from paceline.stacks.cache import cache_folder, key_of

_MAX_SCRIPT_BYTES = 1 << 20
# Kernels before 5.1 read no more of a script's first line.
_MAX_SHEBANG = 127


def relocation(prefixes: Sequence[str], new: Path) -> Callable[[str], str]:
    """Make a function that moves the paths in a text from an environment, under any of `prefixes`, to `new`."""
    pattern = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, prefixes))})(?![\w.+-])")
    return lambda text: pattern.sub(lambda _: str(new), text)


def fingerprint(environment: Path) -> str:
    """Derive a key that changes whenever a package does. Python adds bytecode as it runs, so that does not count."""
    states = []
    for entry in _entries(environment, skip="__pycache__"):
        if not entry.is_dir(follow_symlinks=False):
            stat = entry.stat(follow_symlinks=False)
            states.append((entry.path, stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return key_of(sorted(states))


def clone(source: Path, folder: Path, relocate: Callable[[str], str]) -> None:
    """Recreate `source` in `folder`, passing the paths in its scripts and links through `relocate`."""
    folder.mkdir(parents=True)
    top, scripts = f"{source}/", f"{source}/bin/"
    for entry in _entries(source):
        new = f"{folder}/{entry.path.removeprefix(top)}"
        if entry.is_symlink():
            Path(new).symlink_to(_link_target(Path(entry.path), source, relocate))
        elif entry.is_dir():
            Path(new).mkdir()
        elif entry.is_file():
            names_paths = entry.path.startswith(scripts) or entry.name.endswith((".pth", "_finder.py"))
            if not (names_paths and _rewrite(Path(entry.path), Path(new), relocate)):
                link_or_copy(entry.path, new)


def link_or_copy(source: str | Path, new: str | Path) -> None:
    try:
        os.link(source, new)
    except OSError:
        # The file is on another file system, or another user's.
        shutil.copy2(source, new)


def _entries(top: Path, *, skip: str = "") -> Iterator[os.DirEntry[str]]:
    """Walk a tree, each folder before what it holds, leaving out the cache."""
    pending, cache = [str(top)], str(cache_folder("").resolve())
    while pending:
        try:
            entries = list(os.scandir(pending.pop()))
        except PermissionError as error:
            raise PacelineError(f"Cannot clone {top}, as {error.filename} is not readable.") from None
        for entry in entries:
            if entry.name != skip and entry.path != cache:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def _link_target(link: Path, source: Path, relocate: Callable[[str], str]) -> str:
    target = link.readlink()
    if target.is_absolute():
        inside = target.is_relative_to(source)
        return os.path.relpath(target, link.parent) if inside else relocate(str(target))
    reached = os.path.normpath(link.parent / target)
    return str(target) if Path(reached).is_relative_to(source) else reached


def _rewrite(source: Path, new: Path, relocate: Callable[[str], str]) -> bool:
    """Write a relocated copy of a console script or .pth file. False if it names no path that moves."""
    if source.stat().st_size > _MAX_SCRIPT_BYTES or b"\0" in (data := source.read_bytes()):
        return False
    first, newline, rest = os.fsdecode(data).partition("\n")
    moved = relocate(first)
    if moved != first and (python := re.fullmatch(r"#! ?(/.*/python[\w.]*)( -\w+)?", moved)):
        needs_shell = " " in python[1] or len(moved) > _MAX_SHEBANG
        # The shell runs the second line; to Python it starts a string.
        through_shell = f"#!/bin/sh\n'''exec' {shlex.quote(python[1])}{python[2] or ''} \"$0\" \"$@\"\n' '''"
        moved = through_shell if needs_shell else moved
    if (changed := os.fsencode(moved + newline + relocate(rest))) == data:
        return False
    new.write_bytes(changed)
    shutil.copymode(source, new)
    return True
