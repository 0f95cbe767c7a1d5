"""Chooses the turns of a profiled launch: a few short ones that are traced, and longer ones that are only sampled."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from paceline.explain.hlo.kernels import kernels_of
from paceline.explain.hlo.program import HloProgram

STEPS_BEFORE_TRACE = 4
_TRACED_TURNS, _FEWEST_TURNS = 5, 2
# A turn begins on idle devices, so it needs a few steps to show what they hide.
_STEPS_IN_A_TURN, _TURN_SECONDS = 3, 0.1
_LAP_SECONDS, _SAMPLED_SECONDS = 0.02, 1.5
# A trace is slow to save and to read beyond so many events, and a step with more than the second is not traced.
_MOST_EVENTS, _MOST_IN_A_STEP = 200_000, 500_000


class TurnSchedule(NamedTuple):
    """Without turns, the launch never parks: it is sampled from its start to its end."""

    # How many laps or steps each turn has.
    traced: tuple[int, ...] = ()
    sampled: tuple[int, ...] = ()
    # How many steps a lap has, where calls are counted.
    lap: int = 1
    before: int = STEPS_BEFORE_TRACE

    @property
    def turns(self) -> tuple[int, ...]:
        return self.traced + self.sampled


class Needs(NamedTuple):
    """What the scored launches say of the steps after the warm-up."""

    # The seconds of a step in the slower arm.
    pace: float
    # How many the program is known to have, and how many it takes to meet what is to be explained.
    available: int
    needed: int
    in_laps: bool
    # Whether work is done ahead, which short turns would hide.
    long_turns: bool
    events: float


def fixed_schedule(steps: int) -> TurnSchedule:
    """Trace so many steps, in a few turns."""
    return TurnSchedule(traced=_split(steps, min(_TRACED_TURNS, max(1, round(steps / 2)))))


def choose_schedule(needs: Needs, seconds: float) -> TurnSchedule:
    """Choose turns whose steps take each arm about so many seconds, or as long as it takes to meet what is needed."""
    most_traced = _MOST_EVENTS / max(1, needs.events)
    lap = max(1, int(min(_LAP_SECONDS / needs.pace, needs.available / 20, most_traced / 10))) if needs.in_laps else 1
    pace, available = lap * needs.pace, needs.available // lap
    affordable = max(seconds / pace, 2 * _FEWEST_TURNS)
    length = max(_STEPS_IN_A_TURN if lap == 1 else 1, round(_TURN_SECONDS / pace))
    traced = int(min(_TRACED_TURNS * length, affordable, available, max(most_traced / lap, _FEWEST_TURNS)))
    if needs.events > _MOST_IN_A_STEP:
        traced = 0
    wanted = max(needs.needed / lap, min(affordable, _SAMPLED_SECONDS / pace), 1)
    sampled = max(0, min(available, math.ceil(wanted)) - traced)
    if sampled < _STEPS_IN_A_TURN and traced and traced + sampled <= most_traced / lap:
        traced, sampled = traced + sampled, 0
    turns = min(_TRACED_TURNS, max(_FEWEST_TURNS, traced // _STEPS_IN_A_TURN))
    return TurnSchedule(_split(traced, turns), _split(sampled, 1 if needs.long_turns else _FEWEST_TURNS), lap)


def events_of(programs: Iterable[HloProgram | None]) -> float:
    """Estimate how many events a step adds to a trace."""
    return max((sum(each.runs for each in kernels_of(program).values()) for program in programs if program), default=0)


def _split(total: int, parts: int) -> tuple[int, ...]:
    return tuple(filter(None, (total // parts + (1 if part < total % parts else 0) for part in range(parts))))
