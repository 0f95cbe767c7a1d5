"""Profiles of trace files, and their export."""

import gzip
from collections.abc import Sequence
from pathlib import Path

from paceline.explain.difference import compare_profiles
from paceline.explain.perfetto import trace_events
from paceline.explain.summary import summarise_traces
from paceline.explain.xplane import read_trace
from paceline.records.profile import Profile, ProfileDifference


def profile_traces(paths: Sequence[Path]) -> Profile:
    """Summarise the traces of one launch, one for each process."""
    return summarise_traces(map(read_trace, paths))


def profile_or_difference(profiles: Sequence[Profile]) -> Profile | ProfileDifference:
    """Return the only profile, or the difference between two."""
    return profiles[0] if len(profiles) == 1 else compare_profiles(*profiles)


def export_perfetto(found: Profile | ProfileDifference, path: Path) -> None:
    """Write the traces behind a profile or a difference as one new file for Perfetto."""
    sides = {"": found} if isinstance(found, Profile) else {"baseline": found.baseline, "candidate": found.candidate}
    traces = ((label, read_trace(each)) for label, side in sides.items() for each in side.traces)
    with gzip.open(path, "xt", compresslevel=1) if path.suffix == ".gz" else path.open("x") as file:
        file.writelines(trace_events(traces))
