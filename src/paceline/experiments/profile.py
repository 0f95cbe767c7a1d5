"""Where the time went: from traces that exist, or from launches made to trace."""

import gzip
from collections.abc import Sequence
from pathlib import Path

from paceline.experiments.capture import capture, profile_of
from paceline.experiments.conclude import conclude
from paceline.experiments.progress import Progress
from paceline.experiments.setup import open_experiment
from paceline.explain.difference import compare_profiles
from paceline.explain.perfetto import trace_events
from paceline.explain.xplane import read_trace
from paceline.records.base import ARMS
from paceline.records.errors import InputError
from paceline.records.profile import Profile, ProfileDifference
from paceline.records.result import RunResult
from paceline.spec.load import Loaded
from paceline.store.folder import RunFolder


def profile_spec(loaded: Loaded, *, steps: int, out: Path | None, progress: Progress) -> Profile | ProfileDifference:
    """Both arms, if they differ."""
    arms = ARMS if loaded.spec.baseline != loaded.spec.candidate else ARMS[:1]
    with open_experiment(loaded, "profile", out=out, progress=progress) as launcher:
        found = _together([capture(launcher, arm, steps) for arm in arms])
    if isinstance(found, Profile):
        result = RunResult(ok=True, step_seconds=found.step_seconds)
    else:
        result = RunResult(ok=True, notes=(found.sentence,))
    conclude(launcher.folder, result, notify=False)
    return found.model_copy(update={"run": launcher.folder.path})


def profile_files(paths: Sequence[Path]) -> Profile | ProfileDifference:
    """Each path is one side: a trace, or a folder with one for each process. A run folder may hold both sides."""
    sides = [side for path in paths for side in _sides(path)]
    if len(sides) > 2:
        raise InputError(f"These hold {len(sides)} sets of traces. Give one, or two to compare: a folder is one set.")
    return _together(list(map(profile_of, sides)))


def export_perfetto(found: Profile | ProfileDifference, path: Path) -> None:
    sides = {"": found} if isinstance(found, Profile) else {"baseline": found.baseline, "candidate": found.candidate}
    traces = ((label, read_trace(each)) for label, side in sides.items() for each in side.traces)
    with gzip.open(path, "xt", compresslevel=1) if path.suffix == ".gz" else path.open("x") as file:
        file.writelines(trace_events(traces))


def _together(profiles: Sequence[Profile]) -> Profile | ProfileDifference:
    return profiles[0] if len(profiles) == 1 else compare_profiles(*profiles)


def _sides(path: Path) -> list[list[Path]]:
    if not path.is_dir():
        return [[path]]
    if own := [traces for arm in ARMS if (traces := RunFolder(path).traces(arm))]:
        return own
    if not (found := sorted(path.rglob("*.xplane.pb*"))):
        raise InputError(f"{path} holds no .xplane.pb file. Give a trace, or a spec to capture one.")
    if len({each.name for each in found}) < len(found):
        raise InputError(f"{path} holds several captures of the same host. Give one, such as {found[-1].parent}.")
    return [found]
