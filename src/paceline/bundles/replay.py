"""From a bundle to a spec that is ready to run."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from paceline import __version__
from paceline.bundles.archive import HERE, Pinned, PinnedEnvironment, read_index, unpack
from paceline.bundles.pins import installed
from paceline.records.base import Arm, Say
from paceline.records.errors import InputError
from paceline.records.stack import PreparedStack
from paceline.spec.document import map_texts
from paceline.spec.load import LoadedSpec, as_suite, load_resolved
from paceline.stacks.images.tools import run
from paceline.stacks.interpreters import installed_pythons
from paceline.store.folder import check_unused, paths_to_try

# In the new run's folder, which all nodes share and which outlives a detached start.
_UNPACKED = "bundle"


class Replay(NamedTuple):
    loaded: LoadedSpec
    kind: Literal["gate", "run"]
    out: Path


@contextmanager
def open_replay(path: Path, assignments: Sequence[str], *, out: Path | None, say: Say) -> Iterator[Replay]:
    """If no run comes of it, what was unpacked is removed again."""
    bundle = read_index(path)
    home = _claim(out)
    try:
        unpack(path, bundle, home)
        for pinned in bundle.runs:
            say(f"Replaying the run of {bundle.started:%Y-%m-%d %H:%M} UTC: {pinned.headline}")
        if bundle.paceline != __version__:
            say(f"It ran with Paceline {bundle.paceline}, whose built-in trainer may differ from this one's.")
        for note in bundle.notes:
            say(f"When it was bundled: {note}")
        members = [_load(pinned, home, assignments, say) for pinned in bundle.runs]
        for runtime, name in bundle.images.items():
            run([runtime, "load", f"--input={home / name}"], f"Cannot load the images of {path}")
            (home / name).unlink()
        yield Replay(as_suite(members) if bundle.suite else members[0], bundle.kind, home.parent)
    finally:
        with suppress(InputError, OSError):
            check_unused(home.parent)
            shutil.rmtree(home)
            home.parent.rmdir()


def _claim(out: Path | None) -> Path:
    for folder in paths_to_try(out, "replay"):
        try:
            (folder / _UNPACKED).mkdir(parents=True)
            break
        except OSError as error:
            if out or not isinstance(error, FileExistsError):
                problem = f"Cannot create {folder / _UNPACKED}: {error.strerror}"
                raise InputError(f"{problem}. Give --out a new folder that you can write to.") from None
    return (folder / _UNPACKED).absolute()


def _load(pinned: Pinned, home: Path, assignments: Sequence[str], say: Say) -> LoadedSpec:
    data = map_texts(pinned.spec, lambda text: text.replace(HERE, str(home)))
    if not all(isinstance(data.get(arm), dict) for arm in pinned.environments):
        raise InputError("The bundle's spec lacks an arm. Make the bundle again.")
    if (folder := Path(str(data.get("folder"))).resolve()).is_relative_to(home.resolve()):
        folder.mkdir(parents=True, exist_ok=True)
    for arm, environment in pinned.environments.items():
        data[arm] |= _python_for(arm, data[arm], environment, say)
    return load_resolved(data, assignments)


def _python_for(arm: Arm, stack: dict[str, Any], wanted: PinnedEnvironment, say: Say) -> dict[str, Any]:
    """The arm's own environment if it still has those versions, or else what builds one that does."""
    release = wanted.python.rpartition(".")[0]
    if not stack.get("packages"):
        python = stack.get("python") or sys.executable
        here = installed(PreparedStack(python=python))
        if here and here.python.startswith(f"{release}.") and wanted.versions.items() <= here.versions.items():
            return {}
        say(f"{python} is not the {arm}'s environment as it ran, so that is built again.")
    for each in installed_pythons():
        if ".".join(map(str, each.version[:2])) == release:
            return {"python": each.path, "packages": wanted.requirements}
    say(f"The {arm} ran on Python {release}, which is not installed, so another is tried.")
    return {"python": None, "packages": wanted.requirements}
