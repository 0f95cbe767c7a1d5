"""Making the file that takes a copy's place. The user's file is only ever read."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.records.errors import PacelineError
from paceline.records.swap import SearchPath
from paceline.stacks.cache import cache_folder, key_of, make_once, sha256_of
from paceline.stacks.swap.elf import Elf, read_elf


@dataclass(frozen=True)
class Patch:
    """A library, with the search path and the renamed dependencies that patchelf is to give it."""

    elf: Elf
    search_path: SearchPath | None
    renamed: Mapping[str, str]

    def file(self) -> Path:
        key = key_of(sha256_of(self.elf.file), self.search_path, sorted(self.renamed.items()))
        return make_once(cache_folder("swap/files") / key, self._make)

    def _make(self, path: Path) -> None:
        _copy(self.elf.file, path)
        needed = tuple(self.renamed.get(name, name) for name in self.elf.needed)
        if self.elf.search_path != self.search_path:
            self._patchelf(path, _search_path_options(self.search_path))
        if self.renamed:
            self._patchelf(path, [word for pair in self.renamed.items() for word in ("--replace-needed", *pair)])
        made = read_elf(path)
        if (made.search_path, made.needed, made.build_id) != (self.search_path, needed, self.elf.build_id):
            raise PacelineError(f"patchelf did not change {self.elf.file} as asked. Try a newer patchelf.")

    def _patchelf(self, path: Path, options: list[str]) -> None:
        folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if not (patchelf := shutil.which("patchelf", path=folders)):
            raise PacelineError("patchelf is not installed. Install it with: pip install patchelf")
        done = subprocess.run([patchelf, *options, path], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise PacelineError(f"patchelf cannot change a copy of {self.elf.file}: {done.stderr.strip()}")


def snapshot(file: Path) -> Path:
    """Copy a file into the cache, to link to, where the user's next build leaves it alone."""
    return make_once(cache_folder("swap/files") / key_of(sha256_of(file)), lambda path: _copy(file, path))


def _copy(source: Path, path: Path) -> None:
    shutil.copyfile(source, path)
    path.chmod(0o755)


def _search_path_options(path: SearchPath | None) -> list[str]:
    if path is None:
        return ["--remove-rpath"]
    # Unless forced, patchelf turns an RPATH into a RUNPATH, which a library's dependencies don't inherit.
    return [*(["--force-rpath"] if path.tag == "RPATH" else []), "--set-rpath", path.text]
