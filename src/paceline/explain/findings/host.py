"""Finds the Python that the candidate's devices wait for, what it compiles again, and what its start-up gained."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from paceline.agent.profiling.files import HostSamples, RawFrame, Recompile, StackTime
from paceline.explain.edits import Edits
from paceline.explain.findings.lead import Lead, Slowdown, add_to, before, duration, short_place, volume
from paceline.explain.findings.stacks import COMPILING, DISPATCHING, HostSpot, HostTime, host_times, name_of, step_times
from paceline.explain.hlo.program import CallStack, Frame
from paceline.records.base import ARMS, Arm
from paceline.records.phrases import ordinal, size

_MOST_LEADS = 4
# In a step.
_RARE_CALLS = 0.3
Times = Mapping[Arm, Mapping[HostSpot, HostTime]]


class DeviceGrowth(NamedTuple):
    """How much longer the devices work on a step, and how much of that may be for cores that the host took."""

    seconds: float = 0
    crowding: float = 0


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

    def waits(self, slowdown: Slowdown, device: DeviceGrowth) -> list[Lead]:
        """List what the devices wait longer for, the weightiest first."""
        leads, exposed = [], []
        for change in _by_function(self._steps, "idle"):
            idle, total, special = change.growth("idle"), change.growth("total"), change.spot.special
            # A CPU runs a small program inside the call.
            if special == COMPILING or (special == DISPATCHING and device.seconds > idle / 2):
                continue
            is_other_work = total > max(idle / 2, change.baseline.total / 4)
            if not is_other_work and idle > 0.3 * change.baseline.idle:
                exposed.append(change)
            elif is_other_work and slowdown.matters((lead := self._wait(change, device)).seconds / 2):
                leads.append(lead)
        leads.sort(key=lambda lead: -lead.seconds)
        return self._with_lost_overlap(leads[:_MOST_LEADS], exposed, slowdown)

    def recompiles(self, slowdown: Slowdown, device: DeviceGrowth) -> Iterator[Lead]:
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
            frames = self._own_frames(recompiles[-1]["stack"])
            place = frames[0] if frames else None
            change = next((each for each in compiling if each.spot.place == place), None)
            [(cause, _)] = Counter(each["change"] for each in recompiles).most_common(1)
            text = f"`{name}` compiles again {_how_often(recompiles)}" + (f", as {cause}" if cause else "")
            if change and (wait := self._wait(change, device)).seconds > 0:
                compiling.remove(change)
                text += f", which takes {slowdown.portion(wait.seconds)}"
                yield Lead("recompile", text, place, wait.baseline, wait.candidate, f"compiling {name}")
            else:
                yield Lead("recompile", text, place)
        for wait in (self._wait(change, device) for change in compiling):
            if slowdown.matters(wait.seconds):
                yield wait._replace(kind="recompile" if self._samples["candidate"]["steps"] else "compile")

    def further_calls(self, slowdown: Slowdown) -> Iterator[Lead]:
        """Yield the jitted functions that are called more often, as in an evaluation that a short trace misses."""
        rates: dict[Arm, Counter[str]] = {arm: Counter() for arm in ARMS}
        for arm, samples in self._samples.items():
            for each in samples["calls"]:
                add_to(rates[arm], each["name"], each["calls"] / max(1, samples["steps"]))
        functions = _by_function(self._steps, "busy")
        for function in self._samples["candidate"]["calls"]:
            old, new = (rates[arm][function["name"]] for arm in ARMS)
            frames = self._own_frames(function["stack"])
            # A new function that is called at most steps is in the trace, and may be the step under another name.
            if not frames or new <= 1.5 * old or (not old and new > _RARE_CALLS):
                continue
            caller = frames[0]._replace(line=0)
            there = [each for each in functions if each.spot.place and each.spot.place._replace(line=0) == caller]
            earlier, now = (sum(getattr(change, arm).busy for change in there) for arm in ARMS)
            if slowdown.matters((now - earlier) / 4):
                often = f"{size(new / old)} times as often" if old else f"now, once in {size(1 / new)} steps"
                text = f"`{function['name']}` is called {often}, which takes {slowdown.portion(now - earlier)}"
                yield Lead("operation", text, frames[0], earlier, now, f"calls of {function['name']}")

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
        for change in _by_function(self._totals(lambda sample: True), "bytes")[:1]:
            if change.growth("bytes") > 0.3 * added:
                old, new = change.baseline.bytes, change.candidate.bytes
                name = name_of(change.spot, change.top)
                text = f"the host's memory grows by {volume(new)} during {name} {before(volume(old), old)}"
                yield self._placed(Lead("memory", text), change)

    def _own_frames(self, stack: list[RawFrame]) -> CallStack:
        return self._edits.code["candidate"].own_frames(tuple(Frame(*frame) for frame in stack))

    def _totals(self, chosen: Callable[[StackTime], bool]) -> Times:
        code, place = self._edits.code, self._edits.place
        return {arm: host_times(self._samples[arm], code[arm], chosen, 1, partial(place, arm)) for arm in ARMS}

    def _wait(self, change: HostChange, device: DeviceGrowth) -> Lead:
        old, new, name = change.baseline.idle, change.candidate.idle, name_of(change.spot, change.top)
        often = " a step" if self._samples["candidate"]["steps"] else ""
        text = f"the device waits {duration(new)}{often} for {name}{self._on_rank} {before(duration(old), old)}"
        crowding = 0 if change.spot.special == DISPATCHING else max(0, min(change.growth("competing"), device.crowding))
        if crowding > new - old:
            earlier = before(duration(change.baseline.total), change.baseline.total)
            text = f"{name} takes {duration(change.candidate.total)}{often} {earlier}, on cores that the step needs"
        label = short_place(change.spot.place) if change.spot.place else change.spot.library or change.spot.special
        return self._placed(Lead("host", text, None, old, new + crowding, f"waiting for {label}"), change)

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

    def _with_lost_overlap(self, leads: list[Lead], exposed: list[HostChange], slowdown: Slowdown) -> list[Lead]:
        """Blame the line that waits for the device, if Python that takes no longer is no longer hidden behind it."""
        old, new = (sum(getattr(change, arm).idle for change in exposed) for arm in ARMS)
        if not exposed or not slowdown.matters((new - old) / 2):
            return leads
        waiting = [each for each in _by_function(self._steps, "busy", by_line=True) if each.spot.special != DISPATCHING]
        if not waiting or waiting[0].growth("busy") < 0.1 * slowdown.step:
            lead = self._wait(exposed[0], DeviceGrowth())
            return [*leads, lead] if slowdown.matters(lead.seconds / 2) else leads
        sync, hidden = waiting[0], name_of(exposed[0].spot, exposed[0].top)
        if exposed[0].spot.place:
            hidden += f" at {short_place(exposed[0].spot.place)}"
        at = "" if sync.spot.place else f" in {name_of(sync.spot, sync.top)}"
        lost = self._placed(
            Lead("host", f"the host now waits for the device{at}", None, old, new, "lost overlap"), sync
        )
        if own := next((lead for lead in leads if lost.place and lead.place == lost.place), None):
            text = f"{own.text}, and {duration(new - old)} more for {hidden}, which no longer overlaps with it"
            joined = own._replace(text=text, baseline=own.baseline + old, candidate=own.candidate + new)
            return [joined if lead is own else lead for lead in leads]
        text = f"{lost.text}, so {hidden} no longer overlaps with it, which takes {slowdown.portion(new - old)}"
        return [*leads, lost._replace(text=text)]


def _by_function(times: Times, quantity: str, *, by_line: bool = False) -> list[HostChange]:
    """Join the lines of each function, and list first the function whose quantity grew most.

    The function with the training loop does many things, so its lines stay apart.
    """
    spots = {*times["baseline"], *times["candidate"]}
    groups = defaultdict(list)
    for spot in spots:
        old, new = (times[arm].get(spot, HostTime()) for arm in ARMS)
        stays_apart = by_line or old.is_in_loop or new.is_in_loop
        place = spot.place if stays_apart or not spot.place else spot.place._replace(line=0)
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
    if len(calls) == 1:
        return f"at its {ordinal(calls[0])} call"
    return f"{len(calls):,} times in {calls[-1]:,} calls"
