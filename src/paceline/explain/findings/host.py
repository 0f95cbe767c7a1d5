"""Finds the Python that the candidate's devices wait for, what it compiles again, and what its start-up gained."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from paceline.agent.profiling.files import HostSamples, Recompile, StackTime
from paceline.explain.edits import Edits
from paceline.explain.findings.lead import Lead, Slowdown, before, duration, short_place, volume
from paceline.explain.findings.stacks import COMPILING, DISPATCHING, HostSpot, HostTime, host_times, name_of, step_times
from paceline.explain.hlo.program import Frame
from paceline.records.base import ARMS, Arm
from paceline.records.counts import count
from paceline.records.phrases import ordinal

_MOST_LEADS = 4
Times = Mapping[Arm, Mapping[HostSpot, HostTime]]


class HostChange(NamedTuple):
    """One function's time in both arms. `spot` is its line that grew most."""

    spot: HostSpot
    top: HostTime
    baseline: HostTime
    candidate: HostTime

    def growth(self, quantity: str) -> float:
        return float(getattr(self.candidate, quantity) - getattr(self.baseline, quantity))


class HostComparison:
    """Compares the samples of one rank in both arms."""

    def __init__(self, samples: Mapping[Arm, HostSamples], edits: Edits, rank: str) -> None:
        self._samples, self._edits, self._on_rank = samples, edits, rank
        self._steps: Times = {arm: step_times(samples[arm], edits.code[arm], partial(edits.place, arm)) for arm in ARMS}
        self.step_seconds = {arm: sum(time.total for time in self._steps[arm].values()) for arm in ARMS}
        self.idle_seconds = {arm: sum(time.idle for time in self._steps[arm].values()) for arm in ARMS}

    def waits(self, slowdown: Slowdown, *, device_growth: float, crowding: float) -> list[Lead]:
        """List what the devices wait longer for.

        They work `device_growth` longer on a step. Of that, `crowding` may be for cores that the host took from them.
        """
        leads, exposed = [], []
        for change in _by_function(self._steps, "idle"):
            idle, total = change.growth("idle"), change.growth("total")
            # A CPU runs a small program inside the call.
            if change.spot.special == DISPATCHING and idle - device_growth < idle / 2:
                continue
            if change.spot.special == COMPILING:
                continue
            competing = min(change.growth("competing"), crowding) if change.spot.special != DISPATCHING else 0
            if competing > max(0, idle) and slowdown.matters(competing / 3) and total > change.baseline.total / 2:
                leads.append(self._crowding(change, max(0, idle) + competing))
                continue
            if idle < 0.3 * change.baseline.idle:
                continue
            is_same_work = total < idle / 2 and change.baseline.total > idle / 2
            if is_same_work and idle > 0:
                exposed.append(change)
            elif slowdown.matters(idle / 2):
                leads.append(self._wait(change))
        return [*sorted(leads, key=lambda lead: -lead.seconds)[:_MOST_LEADS], *self._lost_overlap(exposed, slowdown)]

    def recompiles(self, slowdown: Slowdown) -> Iterator[Lead]:
        """Yield the functions that compile more often, and the lines that compile outside any."""
        compiling = [
            change for change in _by_function(self._steps, "idle", by_line=True) if change.spot.special == COMPILING
        ]
        times_before = Counter(each["name"] for each in self._samples["baseline"]["recompiles"])
        by_name = defaultdict(list)
        for recompile in self._samples["candidate"]["recompiles"]:
            by_name[recompile["name"]].append(recompile)
        for name, recompiles in by_name.items():
            if len(recompiles) <= times_before[name]:
                continue
            # Programs often compile once more at their second call, in both arms.
            recompiles = recompiles[times_before[name] :]
            frames = self._edits.code["candidate"].own_frames(tuple(Frame(*each) for each in recompiles[-1]["stack"]))
            place = frames[0] if frames else None
            change = next((each for each in compiling if each.spot.place == place), None)
            [(cause, _)] = Counter(each["change"] for each in recompiles).most_common(1)
            text = f"`{name}` compiles again {_how_often(recompiles)}" + (f", as {cause}" if cause else "")
            if change and change.growth("idle") > 0:
                compiling.remove(change)
                text += f", which takes {slowdown.portion(change.growth('idle'))}"
                yield Lead("recompile", text, place, change.baseline.idle, change.candidate.idle, f"compiling {name}")
            else:
                yield Lead("recompile", text, place)
        for change in compiling:
            if slowdown.matters(change.growth("idle")):
                yield self._wait(change)._replace(
                    kind="recompile" if self._samples["candidate"]["steps"] else "compile"
                )

    def startup(self) -> Iterator[Lead]:
        changes = _by_function(self._totals(lambda sample: sample["phase"] == "startup"), "total")
        added = sum(change.growth("total") for change in changes)
        for change in changes[:2]:
            if change.growth("total") > max(0.25 * added, 0.2):
                old, new = change.baseline.total, change.candidate.total
                name = name_of(change.spot, change.top)
                text = f"the start-up spends {duration(new)} on {name} {before(duration(old), old)}"
                yield self._placed(Lead("startup", text), change)

    def memory(self, added: float) -> Iterator[Lead]:
        """Yield the lines at which the process's peak rose by much of the `added` bytes."""
        for change in _by_function(self._totals(lambda sample: True), "bytes")[:2]:
            if change.growth("bytes") > 0.3 * added:
                old, new = change.baseline.bytes, change.candidate.bytes
                name = name_of(change.spot, change.top)
                text = f"the host's memory grows by {volume(new)} in {name} {before(volume(old), old)}"
                yield self._placed(Lead("memory", text), change)

    def _totals(self, chosen: Callable[[StackTime], bool]) -> Times:
        code, place = self._edits.code, self._edits.place
        return {arm: host_times(self._samples[arm], code[arm], chosen, 1, partial(place, arm)) for arm in ARMS}

    def _wait(self, change: HostChange) -> Lead:
        old, new, name = change.baseline.idle, change.candidate.idle, name_of(change.spot, change.top)
        often = " a step" if self._samples["candidate"]["steps"] else ""
        text = f"the device waits {duration(new)}{often} for {name}{self._on_rank} {before(duration(old), old)}"
        label = short_place(change.spot.place) if change.spot.place else change.spot.library or change.spot.special
        return self._placed(Lead("host", text, None, old, new, f"waiting for {label}"), change)

    def _crowding(self, change: HostChange, seconds: float) -> Lead:
        old, new, name = change.baseline.total, change.candidate.total, name_of(change.spot, change.top)
        text = f"{name} takes {duration(new)} a step {before(duration(old), old)}, on cores that the step needs"
        return self._wait(change)._replace(text=text, candidate=change.baseline.idle + seconds)

    def _placed(self, lead: Lead, change: HostChange) -> Lead:
        """Put a lead at its line or, if that is as it was and is called from an edited one, at that."""
        place = change.spot.place
        if not place:
            return lead
        through: Counter[Frame | None] = Counter()
        for frames, seconds in change.top.callers.items():
            through[self._edits.innermost_edit("candidate", frames)] += seconds
        [(edit, _)] = through.most_common(1)
        if edit and (edit.file, edit.function) != (place.file, place.function):
            return lead._replace(text=f"{lead.text}, at {short_place(place)}", place=edit)
        return lead._replace(place=place)

    def _lost_overlap(self, exposed: list[HostChange], slowdown: Slowdown) -> Iterator[Lead]:
        """Blame the line that waits for the device, if Python that takes no longer is no longer hidden behind it."""
        old, new = (sum(getattr(change, arm).idle for change in exposed) for arm in ARMS)
        if not exposed or not slowdown.matters((new - old) / 2):
            return
        waiting = [each for each in _by_function(self._steps, "busy", by_line=True) if each.spot.special != DISPATCHING]
        sync = waiting[0] if waiting and waiting[0].growth("busy") > 0.1 * self.step_seconds["baseline"] else None
        if not sync:
            yield from (self._wait(change) for change in exposed[:1] if slowdown.matters(change.growth("idle") / 2))
            return
        hidden = name_of(exposed[0].spot, exposed[0].top)
        if exposed[0].spot.place:
            hidden += f" at {short_place(exposed[0].spot.place)}"
        at = "" if sync.spot.place else f" in {name_of(sync.spot, sync.top)}"
        text = f"the host now waits for the device{at}, so {hidden} no longer overlaps with it"
        text += f", which takes {slowdown.portion(new - old)}"
        yield self._placed(Lead("host", text, None, old, new, "lost overlap"), sync)


def _by_function(times: Times, quantity: str, *, by_line: bool = False) -> list[HostChange]:
    """Join the lines of each function, and list first the function whose quantity grew most.

    The function with the training loop does many things, so its lines stay apart.
    """
    spots = {*times["baseline"], *times["candidate"]}
    loops = {spot.place._replace(line=0) for spot in spots if spot.place and spot.special == DISPATCHING}
    groups = defaultdict(list)
    for spot in spots:
        old, new = (times[arm].get(spot, HostTime()) for arm in ARMS)
        function = spot.place and spot.place._replace(line=0)
        place = spot.place if by_line or function in loops else function
        groups[spot._replace(place=place)].append(HostChange(spot, new if new.total else old, old, new))
    changes = []
    for members in groups.values():
        members.sort(key=lambda each: (-each.growth(quantity), each.spot.place or ()))
        changes.append(members[0]._replace(baseline=_sum(members, "baseline"), candidate=_sum(members, "candidate")))
    return sorted(changes, key=lambda change: -change.growth(quantity))


def _sum(changes: list[HostChange], arm: Arm) -> HostTime:
    times: list[HostTime] = [getattr(change, arm) for change in changes]
    idle, busy, competing = (sum(getattr(time, name) for time in times) for name in ("idle", "busy", "competing"))
    return HostTime(idle, busy, competing, sum(time.bytes for time in times))


def _how_often(recompiles: list[Recompile]) -> str:
    calls = [each["call"] for each in recompiles]
    gaps = {after - earlier for earlier, after in pairwise(calls)}
    if len(calls) > 2 and len(gaps) == 1:
        [gap] = gaps
        return "at every step" if gap == 1 else f"every {ordinal(gap)} step"
    return (
        f"at its {ordinal(calls[0])} call" if len(calls) == 1 else f"{count(len(calls), 'time')} in {calls[-1]:,} calls"
    )
