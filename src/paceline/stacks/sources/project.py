"""Finds the folder that is made private, and the commit of each arm's ref."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paceline.records.base import Arm, Record
from paceline.records.errors import InputError
from paceline.spec.model import Spec
from paceline.stacks.cache import cache_folder
from paceline.stacks.sources.git import GitError, Repository
from paceline.stacks.sources.scan import Entries, Scanner

MAX_REPOSITORY_FILES, MAX_FOLDER_FILES = 200_000, 20_000
# In an unpacked bundle, the folder with each arm's source, and there the file that describes them.
BUNDLED_SOURCES, BUNDLED_INDEX = "sources", "sources.json"
UNPACKED = "bundle"


class BundledSource(Record, frozen=True):
    """An arm's source in a bundle. Its files are under sources/ARM, and those that both arms get are under `root`."""

    root: str
    ref: str | None = None
    commit: str | None = None
    uncommitted: int = 0
    # From each link's path in the root to its relative target.
    links: dict[str, str] = {}


@dataclass
class Project:
    """The user's files: a repository, a plain folder, or what a bundle has of either."""

    root: Path
    repository: Repository | None = None
    # Of the arms that have a ref.
    commits: dict[Arm, str] = field(default_factory=dict)
    unpacked: Path | None = None
    bundled: dict[Arm, BundledSource] = field(default_factory=dict)

    def scan(self, tracked: Collection[str] = (), skip: Collection[Path] = ()) -> tuple[Scanner, Entries]:
        """List the files as they are now. Raises InputError if they are too many."""
        if self.repository or self.unpacked:
            limit = MAX_REPOSITORY_FILES
            remedy = "Move data that has so many files out of the project, and name it by its absolute path."
        else:
            limit, remedy = MAX_FOLDER_FILES, "Put the program in a folder of its own, and run it from there."
        skip = [*skip, cache_folder("").resolve()]
        # A folder that is itself an environment is listed, and its packages are not.
        scanner = Scanner(limit=limit, remedy=remedy, tracked={*tracked, str(self.root)}, skip=skip)
        return scanner, scanner.scan(self.root, hidden=self.root != Path.home().resolve())


def open_project(spec: Spec, arms: Sequence[Arm], *, commits: Mapping[Arm, str] | None = None) -> Project:
    """Find a spec's project and resolve its refs, or take `commits` for them. Raises InputError if that fails."""
    folder = spec.folder.resolve()
    refs = {arm: ref for arm in arms if (ref := spec.stack(arm).ref) is not None}
    if project := _unpacked_project(folder, spec, arms):
        return project
    try:
        repository = Repository.holding(folder)
    except GitError as error:
        if not refs:
            return Project(folder)
        if "not a git repository" not in str(error):
            raise InputError(f"Cannot read the git repository of {folder}: {error}") from None
        raise InputError(
            f"The ref '{next(iter(refs.values()))}' needs a git repository, and {folder} is in none. Run this in "
            "your project's repository, or leave the ref out and let the arms differ by --set."
        ) from None
    # A home folder under git, or an ignored folder, does not make what is in it part of one project.
    if not refs and repository.root != folder and (repository.root == Path.home() or repository.ignores(folder)):
        return Project(folder)
    resolved = {arm: repository.resolve((commits or {}).get(arm, ref)) for arm, ref in refs.items()}
    return Project(repository.root, repository, resolved)


def _unpacked_project(folder: Path, spec: Spec, arms: Sequence[Arm]) -> Project | None:
    """Return the project of a replay, which needs no repository and must not take one that it was unpacked in."""
    for parent in folder.parents:
        if parent.name == UNPACKED and (index := parent / BUNDLED_SOURCES / BUNDLED_INDEX).is_file():
            bundled = {arm: BundledSource.model_validate(each) for arm, each in json.loads(index.read_text()).items()}
            for arm in arms:
                if arm not in bundled or bundled[arm].ref != spec.stack(arm).ref:
                    raise InputError(f"A bundle holds no repository, so the {arm}'s ref cannot change. Leave it out.")
            return Project(Path(bundled[arms[0]].root).resolve(), unpacked=parent, bundled=bundled)
    return None
