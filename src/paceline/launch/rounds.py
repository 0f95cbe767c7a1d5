"""One launch of the baseline that several candidates are compared with: in turns, or one after the other."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from paceline.launch.launcher import Launcher
from paceline.launch.live import LiveLaunch
from paceline.launch.plan import switches_images
from paceline.launch.turns import TURN_STEPS, WARM_UP_STEPS, lack_of_memory, lacks_hook, surely_fit_on_cpus
from paceline.records.base import Arm, Say
from paceline.records.launch import Failure, Launch

# With two on each side of the baseline, the arms of a pair stay close in time.
MOST_CANDIDATES = 4
_NO_HOOK = "not every process logged its steps from Python's main thread"


@dataclass(eq=False)
class Entrant:
    """One arm's part in a round."""

    launcher: Launcher
    arm: Arm
    pair: int
    # Whether a candidate is to come before the baseline.
    first: bool = False
    live: LiveLaunch | None = None
    # None if the round had no room for it.
    launch: Launch | None = None
    # Why it cannot take turns with the others, if the round has shown that.
    obstacle: str | None = None


class RoundRunner:
    """Runs rounds, and learns from them whether launches can take turns, and how many fit in memory."""

    def __init__(self, *, turns: str, hooked: bool, note: Say) -> None:
        self.most_candidates = MOST_CANDIDATES
        self._in_turns, self._forced, self._note = turns != "off" and hooked, turns == "on", note
        self._knows_memory = self._start_together = False
        self._random = random.Random(0)

    def run(self, baseline: Entrant, candidates: Sequence[Entrant]) -> None:
        """Launch the baseline, and every candidate that there is room for. Each entrant is given its launch."""
        if any(switches_images(each.launcher.plans) for each in candidates) or not self._in_turns:
            self._alternate(self._order(baseline, candidates), baseline)
            return
        plans = [each.launcher.plans[each.arm] for each in (baseline, *candidates)]
        together = self._start_together or surely_fit_on_cpus(baseline.launcher.nodes, plans)
        order = self._order(baseline, candidates)
        if not (together or self._knows_memory):
            live = _start(baseline)
            if not self._measure_room(baseline.launcher, live):
                baseline.launcher.allow(live, None)
                baseline.launch = baseline.launcher.finish(live)
                self._alternate(candidates, baseline)
                return
            candidates = candidates[: self.most_candidates]
            order = [baseline, *candidates]
        self._warm_up(order, together=together)
        if baseline.obstacle:
            self._stop_turns(baseline.obstacle)
        self._take_turns(baseline, candidates)
        self._finish(order)

    def _order(self, baseline: Entrant, candidates: Sequence[Entrant]) -> list[Entrant]:
        """Put the candidates on their sides of the baseline, so that none always follows the same other one."""
        shuffled = self._random.sample(candidates, len(candidates))
        return [*(each for each in shuffled if each.first), baseline, *(each for each in shuffled if not each.first)]

    def _alternate(self, order: Sequence[Entrant], baseline: Entrant) -> None:
        for entrant in order:
            if not (baseline.launch and baseline.launch.failure):
                entrant.launch = entrant.launcher.run(entrant.arm, entrant.pair)

    def _measure_room(self, launcher: Launcher, baseline: LiveLaunch) -> bool:
        """Wait for the baseline to park, learn how many like it fit beside it, and say whether any does."""
        _await_parked(launcher, baseline)
        if baseline.failure:
            return False
        if not _is_parked(baseline):
            self._stop_turns(_NO_HOOK)
        elif not self._forced and (lack := lack_of_memory(launcher.nodes, [baseline] * 2)):
            self._stop_turns(lack)
        else:
            while self.most_candidates > 1 and lack_of_memory(launcher.nodes, [baseline] * (self.most_candidates + 1)):
                self.most_candidates -= 1
            self._knows_memory = True
        return self._in_turns

    def _warm_up(self, order: Sequence[Entrant], *, together: bool) -> None:
        """Start the entrants, wait until they have parked, and end any that cannot take turns."""
        for entrant in order if together else ():
            _start(entrant)
        resident: list[LiveLaunch] = []
        for entrant in order:
            live, launcher = entrant.live or _start(entrant), entrant.launcher
            live.shared = True
            _await_parked(launcher, live)
            if not live.failure and not _is_parked(live):
                entrant.obstacle = _NO_HOOK
            elif not live.failure and not self._forced and entrant.arm == "candidate":
                entrant.obstacle = lack_of_memory(launcher.nodes, [*filter(_is_parked, resident), live])
            if entrant.obstacle:
                live.fail(Failure(kind="stopped", detail="it could not take turns with the others"))
            resident.append(live)

    def _take_turns(self, baseline: Entrant, candidates: Sequence[Entrant]) -> None:
        launcher, lead, everyone = baseline.launcher, _live([baseline])[0], _live([baseline, *candidates])

        def is_quiet() -> bool:
            return not any(each.running or (each.failure and each.alive) for each in everyone)

        launcher.wait(is_quiet)
        for turn in count():
            steps, order = self._random.choice(TURN_STEPS), _live(self._order(baseline, candidates))
            # There and back, so that a steady drift falls on all alike.
            for live in order if turn % 2 else order[::-1]:
                if live.alive and not live.failure and not lead.failure:
                    launcher.allow(live, steps)
                    launcher.wait(is_quiet)
            if lead.failure or not any(each.alive for each in everyone):
                return

    def _finish(self, entrants: Sequence[Entrant]) -> None:
        launcher, everyone = entrants[0].launcher, _live(entrants)
        for live in everyone:
            launcher.stop(live, "the arms could not go on taking turns")
        for entrant, live in zip(entrants, everyone, strict=True):
            entrant.launch = entrant.launcher.finish(live)
        # GPU kernels are autotuned at the start, and must not be chosen on a busy device.
        on_cpus = not any(machine.gpus for machine in launcher.nodes.machines)
        self._start_together = on_cpus and self._knows_memory and not any(live.failure for live in everyone)

    def _stop_turns(self, why: str) -> None:
        self._in_turns = False
        self._note(f"Whole launches alternate instead of taking turns: {why}.")


def _start(entrant: Entrant) -> LiveLaunch:
    entrant.live = entrant.launcher.start(entrant.arm, entrant.pair, steps=WARM_UP_STEPS)
    return entrant.live


def _live(entrants: Iterable[Entrant]) -> list[LiveLaunch]:
    return [entrant.live for entrant in entrants if entrant.live]


def _await_parked(launcher: Launcher, launch: LiveLaunch) -> None:
    launcher.wait(lambda: not launch.running or lacks_hook(launch))


def _is_parked(launch: LiveLaunch) -> bool:
    return not launch.failure and all(rank.parked for rank in launch.ranks)
