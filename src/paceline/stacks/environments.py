"""Python environments, built once with uv and named by what goes into them."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.version import Version
from uv import find_uv_bin

from paceline.agent.masking import Masker
from paceline.records.base import Arm, Say
from paceline.spec.values import package_name
from paceline.stacks.cache import cache_folder, locked, make_once
from paceline.stacks.errors import StackError, in_arm
from paceline.stacks.interpreters import Interpreter, run_captured
from paceline.stacks.packages import Package, content_hash, copy_project

# These change what a requirement stands for.
_SOURCES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_WRONG_PYTHON = re.compile(r"does not satisfy Python|matching Python|requires Python|compatible with CPython")


@dataclass(frozen=True)
class Environment:
    """A virtual environment in the cache, which may not be built yet."""

    base: Interpreter
    packages: tuple[Package, ...]

    @cached_property
    def folder(self) -> Path:
        packages = [
            (each.name, each.requirement, each.no_deps, content_hash(each.local) if each.local else None)
            for each in self.packages
        ]
        inputs = os.path.realpath(self.base.path), self.base.version, packages, [*map(os.getenv, _SOURCES)]
        # Not key_of, which would escape a non-ASCII path: run folders store this name.
        return cache_folder("environments") / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def built(self) -> bool:
        return self._freeze.exists() and self.python.exists()

    @property
    def _freeze(self) -> Path:
        """The list of installed packages. It is written last, so an environment without it was interrupted."""
        return self.folder / "installed.txt"

    @property
    def refusal_file(self) -> Path:
        """Where uv's reason is kept if the packages need another Python, so that a repeat needs no index."""
        return self.folder.with_suffix(".refused")

    def versions(self) -> dict[str, str]:
        pins = (line.partition("==") for line in self._freeze.read_text().splitlines())
        return {package_name(name): version for name, equals, version in pins if equals}

    def resolves(self) -> bool:
        """Ask uv whether the packages suit this Python. Any other problem with them is raised."""
        if self.built:
            return True
        try:
            with self._requirements() as groups, TemporaryDirectory() as empty:
                trial = "--dry-run", "--python", self.base.path, "--target", empty
                for options, text in groups:
                    _uv("pip", "install", *trial, *options, "-r", "-", stdin=text)
        except StackError as error:
            if not _WRONG_PYTHON.search(" ".join(str(error).split())):
                raise
            self.refusal_file.write_text(str(error))
            return False
        return True

    def build(self, say: Say) -> None:
        """Install the packages, unless this run or another has done so."""
        if self.built:
            return
        waiting = f"Waiting for another run that is building {self.folder}."
        with locked(self.folder.with_suffix(".lock"), on_wait=lambda: say(waiting)) as lock:
            if self.built:
                return
            say(f"Building an environment with {', '.join(map(str, self.packages))} on {self.base}.")
            try:
                self._install(lock)
            finally:
                if not self.built:
                    shutil.rmtree(self.folder, ignore_errors=True)

    def _install(self, lock: int) -> None:
        # Scripts hold their environment's path, so it is built in place and not renamed afterwards.
        shutil.rmtree(self.folder, ignore_errors=True)
        _uv("venv", "--no-project", "--python", self.base.path, str(self.folder))
        target = "--python", str(self.python)
        with self._requirements() as groups:
            for options, text in groups:
                # uv inherits the lock: if this process is killed, the next build waits for its orphan.
                _uv("pip", "install", *target, "--compile-bytecode", *options, "-r", "-", stdin=text, keep=[lock])
        installed = _uv("pip", "list", *target, "--format=freeze")
        make_once(self._freeze, lambda new: new.write_text(installed))

    @contextmanager
    def _requirements(self) -> Iterator[list[tuple[list[str], str]]]:
        """uv's options and input for the packages that come with their dependencies, then for the rest."""
        with TemporaryDirectory(prefix="paceline-") as scratch:
            lines: dict[bool, str] = {False: "", True: ""}
            for index, package in enumerate(self.packages):
                local = package.local
                if local and local.is_dir():
                    project, local = local, Path(scratch, str(index), local.name)
                    copy_project(project, local)
                lines[package.no_deps] += f"{local.as_uri() if local else ''}{package.requirement}\n"
            yield [(["--no-deps"] if no_deps else [], text) for no_deps, text in lines.items() if text]


def plan_environments(
    wanted: Mapping[Arm, tuple[Package, ...]], pythons: Iterable[Interpreter], *, ask_index: bool
) -> dict[Arm, Environment]:
    """Choose the first Python that suits all arms, so that they differ only as asked; else each arm's own."""
    tried = []
    for python in pythons:
        tried.append(python)
        environments = {arm: Environment(python, packages) for arm, packages in wanted.items()}
        if _all_resolve(environments, ask_index):
            return environments
    if len(wanted) > 1:
        return {arm: plan_environments({arm: wanted[arm]}, tried, ask_index=ask_index)[arm] for arm in wanted}
    [(arm, packages)] = wanted.items()
    refusal_files = [Environment(python, packages).refusal_file for python in tried]
    reason = refusal_files[0].read_text()
    # The index may have what is missing by the next attempt.
    for refusal_file in refusal_files:
        refusal_file.unlink(missing_ok=True)
    remedy = "Paceline downloads no Python: install one that suits, and name it under 'python'."
    with in_arm(arm):
        raise StackError(f"{reason}\nTried {', '.join(map(str, tried))}. {remedy}", key="packages")


def _all_resolve(environments: Mapping[Arm, Environment], ask_index: bool) -> bool:
    if any(environment.refusal_file.exists() for environment in environments.values()):
        return False
    for arm, environment in environments.items():
        with in_arm(arm):
            if ask_index and not environment.resolves():
                return False
    return True


def releases_between(name: str, first: str, last: str) -> list[str]:
    """List a package's releases from `first` to `last`, up or down. uv asks, so the user's index and logins apply."""
    try:
        (low, high), name = sorted(map(Version, (first, last))), Requirement(name).name
    except ValueError as error:
        raise StackError(f"{error}. Write it like jax=0.10.2..0.12.1.", key="packages") from None
    found = [high]
    while found[-1] > low:
        # On any Python: the one that the versions need is chosen when they are installed.
        options = ("--no-deps", "--universal", "--python-version=3.14", "--no-header", "--no-annotate", "--quiet")
        pin = _uv("pip", "compile", *options, "-", stdin=f"{name}>={low},<{found[-1]}")
        found.append(Version(pin.split("==")[1].split()[0]))
    return list(map(str, found if Version(first) == high else reversed(found)))


def _uv(*arguments: str, stdin: str = "", keep: Sequence[int] = ()) -> str:
    argv = [find_uv_bin(), "--no-python-downloads", "--no-progress", "--color=never", *arguments]
    # Not in the user's folder, whose pyproject.toml may hold overrides for uv.
    done = run_captured(argv, input=stdin, cwd=cache_folder("environments"), pass_fds=keep)
    if done.returncode == 0:
        return done.stdout
    output = Masker()(done.stderr[max(done.stderr.find("error:"), 0) :].removeprefix("error:").strip()[-3000:])
    packages = ", ".join(stdin.splitlines()) or "an environment"
    raise StackError(f"uv cannot install {packages}: {output}", key="packages")
