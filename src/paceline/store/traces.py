"""Finds traces in run folders and in other folders."""

from collections.abc import Sequence
from pathlib import Path

from paceline.records.base import ARMS
from paceline.records.errors import InputError
from paceline.store.folder import RunFolder


def find_traces(paths: Sequence[Path]) -> list[list[Path]]:
    """Return one set of traces, or two to compare. A trace or a folder is one set, but a run folder may hold two."""
    sets = [traces for path in paths for traces in _sets_in(path)]
    if len(sets) > 2:
        raise InputError(f"These hold {len(sets)} sets of traces. Give one, or two to compare: a folder is one set.")
    return sets


def _sets_in(path: Path) -> list[list[Path]]:
    if not path.is_dir():
        return [[path]]
    if own := [traces for arm in ARMS if (traces := RunFolder(path).traces(arm))]:
        return own
    if not (found := sorted(path.rglob("*.xplane.pb*"))):
        raise InputError(f"{path} holds no .xplane.pb file. Give a trace, or a spec to capture one.")
    if len({each.name for each in found}) < len(found):
        raise InputError(f"{path} holds several captures of the same host. Give one, such as {found[-1].parent}.")
    return [found]
