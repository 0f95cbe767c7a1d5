"""Unpacks a bundle into a spec that is ready to run."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from paceline import __version__
from paceline.bundles.archive import BUNDLE_ROOT, Bundle, PinnedEnvironment, PinnedRun, read_index, unpack
from paceline.bundles.pins import installed_packages
from paceline.records.base import Arm, Say
from paceline.records.errors import InputError
from paceline.records.stack import PreparedStack
from paceline.spec.document import map_texts
from paceline.spec.load import LoadedSpec, as_suite, load_resolved
from paceline.stacks.images.tools import run
from paceline.stacks.interpreters import installed_pythons
from paceline.stacks.sources.project import BUNDLED_INDEX, BUNDLED_SOURCES, UNPACKED
from paceline.store.folder import check_unused, paths_to_try


class Replay(NamedTuple):
    """An unpacked bundle: its spec, the kind of run to make of it, and the folder for that run."""

    loaded: LoadedSpec
    kind: Literal["gate", "run"]
    out: Path


@contextmanager
def open_replay(path: Path, assignments: Sequence[str], *, out: Path | None, say: Say) -> Iterator[Replay]:
    """Unpack a bundle and load its images. If no run comes of it, what was unpacked is removed again."""
    bundle = read_index(path)
    unpacked = _make_unpack_folder(out)
    try:
        unpack(path, bundle, unpacked)
        _describe_sources(bundle, unpacked)
        for pinned in bundle.runs:
            say(f"Replaying the run of {bundle.started:%Y-%m-%d %H:%M} UTC: {pinned.headline}")
        if bundle.paceline != __version__:
            say(f"It ran with Paceline {bundle.paceline}, whose built-in trainer may differ from this one's.")
        for note in bundle.notes:
            say(f"When it was bundled: {note}")
        members = [
            _load_spec(pinned, unpacked, assignments, say, try_path=bool(bundle.sources)) for pinned in bundle.runs
        ]
        for runtime, name in bundle.images.items():
            run([runtime, "load", f"--input={unpacked / name}"], f"Cannot load the images of {path}")
            (unpacked / name).unlink()
        yield Replay(as_suite(members) if bundle.suite else members[0], bundle.kind, unpacked.parent)
    finally:
        with suppress(InputError, OSError):
            check_unused(unpacked.parent)
            shutil.rmtree(unpacked)
            unpacked.parent.rmdir()


def _describe_sources(bundle: Bundle, unpacked: Path) -> None:
    """Leave the file by which the run finds its arms' sources here, in place of a repository."""
    if not bundle.sources:
        return
    index = {arm: source.model_dump() | {"root": str(unpacked / source.root)} for arm, source in bundle.sources.items()}
    (unpacked / BUNDLED_SOURCES).mkdir(exist_ok=True)
    (unpacked / BUNDLED_SOURCES / BUNDLED_INDEX).write_text(json.dumps(index))
    # A spec is checked against its folder, so that gets the files too. Launches take only their own arm's.
    for arm, source in sorted(bundle.sources.items()):
        # An arm may have none, or a file where the other has a folder.
        with suppress(FileNotFoundError, shutil.Error):
            shutil.copytree(unpacked / BUNDLED_SOURCES / arm, unpacked / source.root, dirs_exist_ok=True)


def _make_unpack_folder(out: Path | None) -> Path:
    """Make a folder in the new run's, which all nodes share and which outlives a detached start."""
    for folder in paths_to_try(out, "replay"):
        try:
            (folder / UNPACKED).mkdir(parents=True)
            break
        except OSError as error:
            if out or not isinstance(error, FileExistsError):
                problem = f"Cannot create {folder / UNPACKED}: {error.strerror}"
                raise InputError(f"{problem}. Give --out a new folder that you can write to.") from None
    return (folder / UNPACKED).absolute()


def _load_spec(
    pinned: PinnedRun, unpacked: Path, assignments: Sequence[str], say: Say, *, try_path: bool
) -> LoadedSpec:
    data = map_texts(pinned.spec, lambda text: text.replace(BUNDLE_ROOT, str(unpacked)))
    if not all(isinstance(data.get(arm), dict) for arm in pinned.environments):
        raise InputError("The bundle's spec lacks an arm. Make the bundle again.")
    if (folder := Path(str(data.get("folder"))).resolve()).is_relative_to(unpacked.resolve()):
        folder.mkdir(parents=True, exist_ok=True)
    for arm, environment in pinned.environments.items():
        data[arm] |= _python_for(arm, data[arm], environment, say, try_path=try_path)
    return load_resolved(data, assignments)


def _python_for(
    arm: Arm, stack: dict[str, Any], wanted: PinnedEnvironment, say: Say, *, try_path: bool
) -> dict[str, Any]:
    """The keys that build an arm's environment again, or none if its own still has the pinned versions.

    With `try_path`, the Python on PATH may stand in for one that has gone.
    """
    release = wanted.python.rpartition(".")[0]
    if not stack.get("packages"):
        python = stack.get("python") or sys.executable
        if _has_versions(python, wanted):
            return {}
        if try_path and not Path(python).exists() and (here := shutil.which("python")) and _has_versions(here, wanted):
            return {"python": here}
        say(f"{python} is not the {arm}'s environment as it ran, so that is built again.")
    for each in installed_pythons():
        if ".".join(map(str, each.version[:2])) == release:
            return {"python": each.path, "packages": wanted.requirements}
    say(f"The {arm} ran on Python {release}, which is not installed, so another is tried.")
    return {"python": None, "packages": wanted.requirements}


def _has_versions(python: str, wanted: PinnedEnvironment) -> bool:
    found = installed_packages(PreparedStack(python=python))
    if not found or found.python.rpartition(".")[0] != wanted.python.rpartition(".")[0]:
        return False
    return wanted.versions.items() <= found.versions.items()
