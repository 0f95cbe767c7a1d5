"""The entries of `packages`: requirements, and local projects and wheels."""

import hashlib
import os
import re
import shutil
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from paceline.spec.values import package_name
from paceline.stacks.cache import sha256_of
from paceline.stacks.errors import StackError
from paceline.stacks.interpreters import run_captured

_NO_DEPS = " --no-deps"
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_ENTRY = re.compile(r"(?:(?P<name>[\w.-]+)(?P<own>\[[^]]*\])?\s*@\s*)?(?P<place>.*?)(?P<extras>\[[^]]*\])?")
_GIT = re.compile(r"git\+(?P<url>\w+://[^/]*/[^@#]*)(?:@(?P<ref>[^#\s]+))?")
_NOT_SOURCE = re.compile(r"\..*|__pycache__|paceline-runs|.*\.egg-info")
MAX_PROJECT_FILES = 200_000


class Package(NamedTuple):
    name: str
    # As uv takes it. For a local package, only the extras.
    requirement: str
    no_deps: bool
    local: Path | None = None
    # The user named it without an exact version.
    unpinned: bool = False

    def __str__(self) -> str:
        return f"{self.local or ''}{self.requirement}"


def read_packages(entries: Sequence[str], requires: Sequence[str], *, folder: Path) -> tuple[Package, ...]:
    """Parse the user's entries, and the framework's needs that they do not replace. A project's last entry wins."""
    packages: dict[str, Package] = {}
    for entry in (*requires, *entries):
        package = _package(entry.strip(), folder)
        earlier = packages.get(package.name, package)
        unpinned = package.unpinned and entry in entries
        packages[package.name] = package._replace(no_deps=package.no_deps or earlier.no_deps, unpinned=unpinned)
    return tuple(packages[name] for name in sorted(packages))


def _package(entry: str, folder: Path) -> Package:
    text, no_deps = entry.removesuffix(_NO_DEPS).strip(), entry.endswith(_NO_DEPS)
    if text.startswith("-") or not (parts := _ENTRY.fullmatch(text)) or not text:
        raise StackError(
            f"'{entry}' is not a package. List one requirement, path or URL an entry; "
            "for another index, export UV_INDEX or UV_FIND_LINKS.",
            key="packages",
        )
    place, name = parts["place"], parts["name"]
    if place.startswith("file://"):
        place = unquote(place.removeprefix("file://"))
    if "://" in place:
        return Package(package_name(name or _name_of(place)), _pin_git_ref(text), no_deps)
    if not (name or "/" in place or place.startswith((".", "~")) or place.endswith(_ARCHIVES)):
        return Package(package_name(text), text, no_deps, unpinned="==" not in text or "*" in text)
    local = Path(os.path.normpath(folder / Path(place).expanduser()))
    if not local.exists():
        raise StackError(f"{local} does not exist. Paths start at the spec's folder.", key="packages")
    if local.is_dir() and not any((local / file).exists() for file in ("pyproject.toml", "setup.py")):
        raise StackError(
            f"{local} has no pyproject.toml or setup.py. Give a project's folder, or a wheel.", key="packages"
        )
    name = name or _project_name(local) or _name_of(local.name)
    return Package(package_name(name), parts["own"] or parts["extras"] or "", no_deps, local)


def _name_of(place: str) -> str:
    last = urlsplit(place).path.partition("@")[0].rstrip("/").rpartition("/")[2]
    return re.split(r"-\d", last)[0] if last.endswith(_ARCHIVES) else last.removesuffix(".git")


def _project_name(folder: Path) -> str | None:
    try:
        return str(tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))["project"]["name"])
    except (OSError, ValueError, KeyError):
        return None


def _pin_git_ref(requirement: str) -> str:
    """Replace a branch or tag by its commit: a branch moves, and the environment named after it would not."""
    git = _GIT.search(requirement)
    if not git or re.fullmatch(r"[0-9a-f]{7,40}", ref := git["ref"] or "HEAD"):
        return requirement
    argv = ["git", "ls-remote", "--", os.path.expandvars(git["url"]), ref, f"{ref}^{{}}"]
    done = run_captured(argv, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
    commits = {name: commit for commit, name in map(str.split, done.stdout.splitlines())}
    for name in (f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}", ref):
        if name in commits:
            return f"{requirement[: git.end('url')]}@{commits[name]}{requirement[git.end() :]}"
    problem = "cannot be reached" if done.returncode else f"has no branch or tag '{ref}'"
    raise StackError(f"{git['url']} {problem}. Check it with git ls-remote, or name a commit.", key="packages")


def content_hash(path: Path) -> str:
    """Hash a wheel, or the source files of a project."""
    digest = hashlib.sha256()
    for file in sorted(_source_files(path)) if path.is_dir() else [path]:
        digest.update(os.fsencode(file.relative_to(path)) + bytes.fromhex(sha256_of(file, remember=file == path)))
    return digest.hexdigest()


def copy_project(project: Path, copy: Path) -> None:
    """Copy a project's sources. A build in the user's folder would write there, and pick up earlier builds' files."""
    for file in _source_files(project):
        target = copy / file.relative_to(project)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    if (project / ".git").exists():
        # Build backends take the version from it.
        (copy / ".git").symlink_to(project / ".git")


def _source_files(project: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(project):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if not _NOT_SOURCE.fullmatch(name)
            and not (here == project and name in ("build", "dist"))
            and not any((here / name / mark).exists() for mark in ("pyvenv.cfg", "run.json"))
        ]
        count += len(names)
        if count > MAX_PROJECT_FILES:
            problem = f"{project} holds more than {MAX_PROJECT_FILES:,} files, the limit for a project."
            raise StackError(f"{problem} Build a wheel and name that.", key="packages")
        yield from (here / name for name in names if name != ".git" and (here / name).is_file())
