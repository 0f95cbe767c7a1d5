"""The arms' sources of a run with private folders, as they ran, for a replay that has no repository."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from paceline.agent.masking import Masker
from paceline.bundles.scripts import MAX_BYTES, WorkloadFiles
from paceline.records.base import Arm
from paceline.records.errors import InputError
from paceline.records.phrases import first_few
from paceline.records.stack import Source
from paceline.spec.model import Spec
from paceline.stacks.cache import sha256_of
from paceline.stacks.sources.git import Repository
from paceline.stacks.sources.inventory import Inventory, holds_secret, may_hold_secret
from paceline.stacks.sources.listing import link_target
from paceline.stacks.sources.project import BUNDLED_SOURCES, UNPACKED, BundledSource
from paceline.stacks.sources.working_tree import CODE
from paceline.store.folder import RunFolder, read_record

_FOR_PYTEST = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py|(pytest|tox)\.ini|pyproject\.toml|setup\.cfg")


class SourceFiles:
    """Gathers each arm's source files, and takes out of `scripts` those and what git ignores."""

    def __init__(self, folder: RunFolder, spec: Spec, sources: dict[Arm, Source], scripts: WorkloadFiles) -> None:
        self._folder, self._spec, self._sources, self._scripts = folder, spec, sources, scripts
        self._inventory = read_record(Inventory, folder.inventory)
        self._mask = Masker([*spec.baseline.secrets, *spec.candidate.secrets])
        self.root = next(iter(sources.values())).root
        # By their names in the bundle.
        self.files: dict[str, Path] = {}
        self._links: dict[Arm, dict[str, str]] = {arm: {} for arm in sources}
        self.notes: list[str] = []

    def gather(self, scratch: Path) -> None:
        """Find the files. A commit that is needed is checked out in `scratch`."""
        if not any(source.commit or source.git_folder for source in self._sources.values()):
            # Without git nothing says what belongs to the project, so only what the workload leads to is taken.
            if self._spec.workload.framework == "pytest":
                paths = (self.root / path for paths in self._inventory.sources.values() for path in paths)
                self._scripts.add_all(path for path in paths if _FOR_PYTEST.fullmatch(path.name) and path.is_file())
            return
        for arm in self._sources:
            self._gather_arm(arm, scratch / f"checkout-{arm}")
        if secret := [path for path in self._inventory.secret if self.root / path not in self._scripts.files]:
            self.notes.append(f"Left out, as their names suggest secrets: {first_few(secret)}. --include adds them.")
        self._sort_out_found()
        self._scripts.add_data([self.root / path for path in self._inventory.untracked_data], self._mask)

    def describe(self, root: str) -> dict[Arm, BundledSource]:
        """Describe the sources for the bundle's index, in which the project is at `root`."""
        return {
            arm: BundledSource(
                root=root, ref=source.ref, commit=source.commit, uncommitted=source.uncommitted, links=self._links[arm]
            )
            for arm, source in self._sources.items()
        }

    def _gather_arm(self, arm: Arm, checkout: Path) -> None:
        source = self._sources[arm]

        @cache
        def checked_out() -> Path:
            if source.git_folder and source.commit:
                with suppress(InputError):  # The repository has gone, or has lost the commit.
                    list(Repository(self.root).check_out(source.commit, checkout))
            return checkout

        def places(path: str, sha256: str) -> Iterator[Path]:
            yield self._folder.uncommitted / sha256
            yield from (each / BUNDLED_SOURCES / arm / path for each in self.root.parents if each.name == UNPACKED)
            if source.ref is not None:
                yield checked_out() / path
            yield self.root / path
            yield checked_out() / path

        for path, identity in self._inventory.sources[arm].items():
            if target := link_target(identity):
                self._add_link(arm, path, target)
            elif file := next((each for each in places(path, identity) if _has_hash(each, identity)), None):
                self._add_file(arm, path, file)
            elif path.endswith(CODE):
                raise InputError(
                    f"The {arm}'s {path} is no longer in {self.root} as it ran. Put it back, or run the gate again."
                )
            else:
                self.notes.append(f"The {arm}'s {path} is left out, as it is no longer to be found as it ran.")

    def _add_link(self, arm: Arm, path: str, target: str) -> None:
        if Path(os.path.normpath((self.root / path).parent / target)).is_relative_to(self.root):
            self._links[arm][path] = target
        else:
            self.notes.append(f"{self.root / path} is a link out of the project. --include adds what it leads to.")

    def _add_file(self, arm: Arm, path: str, file: Path) -> None:
        own = self.root / path
        # What was never added to git may have been kept out of it on purpose.
        is_secret = may_hold_secret if path in self._inventory.untracked else holds_secret
        if file.stat().st_size > MAX_BYTES:
            if own not in self._scripts.asked:
                self.notes.append(f"{own} is not in the bundle. --include adds it.")
                return
        # One that the workload leads to is refused with the bundle, which would not run without it.
        elif own not in self._scripts.files and is_secret(file, self._mask):
            self.notes.append(f"{own} is left out, as it seems to hold a key, a login or a secret.")
            return
        self.files[f"{BUNDLED_SOURCES}/{arm}/{path}"] = file

    def _sort_out_found(self) -> None:
        """Leave in `scripts` only what both arms are to get: no source, and nothing ignored that nobody named."""
        scripts, inventory = self._scripts, self._inventory
        source = {self.root / path for paths in inventory.sources.values() for path in paths}
        source_folders = {parent for path in source for parent in path.parents}
        wanted = scripts.asked | {self.root / path for path in inventory.untracked_data}
        # To name a folder of source is not to name what git ignores in it.
        named = scripts.named_by_spec - source_folders
        ignored = []
        for file in sorted(file for file in scripts.files if file.is_relative_to(self.root)):
            if file in source:
                scripts.files.remove(file)
            elif file not in wanted and named.isdisjoint((file, *file.parents)):
                scripts.files.remove(file)
                ignored.append(str(file.relative_to(self.root)))
        seen = f", such as {first_few(ignored)}," if ignored else ""
        self.notes.append(f"Files that git ignores{seen} are left out unless the command or --include names them.")


def _has_hash(file: Path, sha256: str) -> bool:
    return file.is_file() and sha256_of(file, remember=False) == sha256
