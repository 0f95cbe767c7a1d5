"""Explains the difference between two profiles."""

from collections.abc import Iterable

from paceline.records.profile import PART_NAMES, Profile, ProfileDifference, Shift

# A few traced steps cannot tell a smaller change from noise.
_MIN_CHANGE = 0.01
_KEPT_OPERATIONS = 50


def compare_profiles(baseline: Profile, candidate: Profile) -> ProfileDifference:
    """Rank the parts and operations by how much of the step's change is theirs, and name the largest."""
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
        sentence=sentence, parts=parts, operations=operations[:_KEPT_OPERATIONS], baseline=baseline, candidate=candidate
    )


def _ms(seconds: float, sign: str = "") -> str:
    return f"{1000 * seconds:{sign},.{1 if abs(seconds) >= 0.001 else 3}f} ms"
