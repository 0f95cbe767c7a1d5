"""Profiles one recording, or explains the difference between two."""

from collections.abc import Iterable, Mapping, Sequence

from paceline.explain.findings.assemble import explain
from paceline.explain.findings.stacks import waits_of
from paceline.explain.recording import Recording
from paceline.explain.summary import profile_of
from paceline.records.base import ARMS, Arm
from paceline.records.errors import InputError
from paceline.records.profile import PART_NAMES, Profile, ProfileDifference, ProgramDifference, Shift

# A few traced steps cannot tell a smaller change from noise.
_MIN_CHANGE = 0.01
_KEPT_OPERATIONS = 50


def profile_or_difference(recordings: Sequence[Recording]) -> Profile | ProfileDifference | ProgramDifference:
    if len(recordings) == 1:
        return _profile(recordings[0])
    by_arm = dict(zip(ARMS, recordings, strict=True))
    explained = explain(by_arm)
    if all(each.trace for each in recordings):
        why = {"findings": explained.findings, "explanation": explained.explanation, "notes": explained.notes}
        return compare_profiles(by_arm).model_copy(update=why)
    if explained.identical is None:
        sentence = "The programs could not be compared."
    elif explained.identical and not explained.findings:
        sentence = "The programs are identical. If one is slower, the runtime, a library or the host's Python is."
    elif explained.findings:
        sentence = "The programs differ. Without two traces, the findings are ranked by their estimated cost."
    else:
        sentence = "The programs differ, but the candidate has no clearly greater cost. Traces would show its time."
    return ProgramDifference(
        sentence=sentence, findings=explained.findings, explanation=explained.explanation, notes=explained.notes
    )


def _profile(recording: Recording) -> Profile:
    if not recording.trace:
        why = "".join(f" Its {gap}" for gap in recording.gaps)
        raise InputError(f"This has no trace, and programs alone can only be compared. Give two, or a trace.{why}")
    waits = [waits_of(samples, recording.code) for samples in recording.samples.values()]
    longest = max(waits, key=lambda each: sum(wait.seconds for wait in each), default=[])
    return profile_of(recording.trace, recording.code, longest)


def compare_profiles(recordings: Mapping[Arm, Recording]) -> ProfileDifference:
    """Rank the parts and operations by how much of the step's change is theirs, and name the largest."""
    baseline, candidate = (_profile(recordings[arm]) for arm in ARMS)
    change = candidate.step_seconds - baseline.step_seconds

    def ranked(shifts: Iterable[Shift]) -> tuple[Shift, ...]:
        return tuple(sorted(shifts, key=lambda shift: -shift.seconds if change >= 0 else shift.seconds))

    parts = ranked(
        Shift(name=name, part=part, baseline=baseline.parts[part], candidate=candidate.parts[part])
        for part, name in PART_NAMES.items()
    )
    before, after = ({(op.name, op.part): op.seconds for op in each.operations} for each in (baseline, candidate))
    operations = ranked(
        Shift(name=key[0], part=key[1], baseline=before.get(key, 0), candidate=after.get(key, 0))
        for key in before | after
    )
    sentence = f"Traced, a step takes {_ms(candidate.step_seconds)} against the baseline's {_ms(baseline.step_seconds)}"
    if abs(change) < _MIN_CHANGE * baseline.step_seconds:
        sentence += ", which is too alike to explain."
    else:
        sentence += f": the largest change is in {parts[0].name} ({_ms(parts[0].seconds, '+')})"
        if top := next((shift for shift in operations if shift.part == parts[0].part), None):
            sentence += f", most of all {top.name} ({_ms(top.seconds, '+')})"
        alone = len(candidate.ranks) == 1 or parts[0].part == "exposed_communication"
        sentence += "." if alone else f", measured on its slowest rank ({candidate.slowest_rank})."
    baseline, candidate = (
        each.model_copy(update={"operations": each.operations[:_KEPT_OPERATIONS]}) for each in (baseline, candidate)
    )
    return ProfileDifference(
        sentence=sentence,
        parts=parts,
        operations=operations[:_KEPT_OPERATIONS],
        baseline=baseline,
        candidate=candidate,
    )


def _ms(seconds: float, sign: str = "") -> str:
    return f"{1000 * seconds:{sign},.{1 if abs(seconds) >= 0.001 else 3}f} ms"
