"""Gives several gates a pair each from one launch of their baseline."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.experiments.gate_loop import GateLoop
from paceline.launch.plan import ArmPlan
from paceline.launch.rounds import Entrant, RoundRunner
from paceline.records.base import Arm
from paceline.records.launch import Launch
from paceline.records.result import GateResult
from paceline.store.folder import launch_number
from paceline.verdict.failures import blames_cluster, describe_failure, is_failure
from paceline.verdict.measures import complete_pairs

SHARED = "It shared launches of the baseline with other points, so their errors are not independent."


class PairOutcome(NamedTuple):
    """What one round did for one gate."""

    # The verdict, if a failure or the evidence decides.
    result: GateResult | None = None
    launched: bool = True
    # Whether its later pairs need a baseline of their own.
    must_run_alone: bool = False
    # Whether its candidate kept the others waiting, so that the round says nothing of how long the next will take.
    held_up_others: bool = False


def share_baseline(first: Mapping[Arm, ArmPlan], second: Mapping[Arm, ArmPlan]) -> bool:
    """Tell whether a launch of one gate's baseline is all that the other's would be."""

    def launched(plan: ArmPlan) -> object:
        stack = plan.stack.model_copy(update={"notes": (), "run_on_node": None})
        return stack, plan.workload, plan.import_roots

    watches_all = set(second["candidate"].libraries) <= set(first["baseline"].libraries)
    return watches_all and launched(first["baseline"]) == launched(second["baseline"])


def run_round(loops: Sequence[GateLoop], rounds: RoundRunner) -> list[PairOutcome]:
    """Launch the first gate's baseline and every gate's candidate, and give each gate its pair."""
    if len(loops) == 1:
        return [PairOutcome(loops[0].run_pair(), held_up_others=_hung(loops[0].unconfirmed_failure()))]
    began = time.monotonic()
    candidates = [
        Entrant(loop.launcher, "candidate", loop.next_attempt(), first=_goes_first(loop, place))
        for place, loop in enumerate(loops)
    ]
    baseline = Entrant(loops[0].launcher, "baseline", candidates[0].pair)
    rounds.run(baseline, candidates)
    seconds = (time.monotonic() - began) / max(1, sum(bool(each.launch) for each in candidates))
    return [_give_pair(loop, baseline, each, seconds) for loop, each in zip(loops, candidates, strict=True)]


def _goes_first(loop: GateLoop, place: int) -> bool:
    """Put a candidate on the side of the baseline on which it has been less often."""
    pairs = complete_pairs(loop.launches)
    balance = sum(
        1 if launch_number(baseline.name) < launch_number(candidate.name) else -1 for baseline, candidate in pairs
    )
    return balance > 0 if balance else place % 2 == 1


def _give_pair(loop: GateLoop, baseline: Entrant, candidate: Entrant, seconds: float) -> PairOutcome:
    shared, own = baseline.launch, candidate.launch
    assert shared
    launches = [own] if own else []
    # A candidate that was resident may have brought the baseline down, so each gate then finds out for itself.
    in_doubt = (is_failure(shared) and shared.took_turns and not blames_cluster(shared)) or bool(baseline.obstacle)
    if in_doubt and is_failure(shared):
        loop.note(f"{describe_failure(shared)} Several candidates were resident, so it was tried with this one alone.")
    if not in_doubt and (own or is_failure(shared)):
        copy = shared.model_copy(update={"pair": candidate.pair})
        loop.launcher.folder.adopt_launch(baseline.launcher.folder, copy)
        launches = sorted([copy, *launches], key=lambda launch: launch_number(launch.name))
        loop.note(SHARED, quietly=True)
    if own:
        # Its candidate's compile cache is now warm, so its baseline's must be too, whichever gate leads next.
        plans, suffix = loop.launcher.plans, baseline.launcher.plans["baseline"].cache_suffix
        loop.launcher.plans = {**plans, "baseline": replace(plans["baseline"], cache_suffix=suffix)}
    if candidate.obstacle:
        loop.note(f"It could not run with other candidates: {candidate.obstacle}.")
    alone = in_doubt or bool(candidate.obstacle) or bool(own and is_failure(own))
    return PairOutcome(loop.add_pair(launches, seconds), bool(own), alone, bool(candidate.obstacle) or _hung(own))


def _hung(launch: Launch | None) -> bool:
    return bool(launch and launch.failure and launch.failure.kind == "hang")
