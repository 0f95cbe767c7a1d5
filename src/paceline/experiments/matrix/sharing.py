"""Gives several gates a pair each from one launch of their baseline."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paceline.experiments.gate_loop import GateLoop
from paceline.launch.plan import ArmPlan
from paceline.launch.rounds import Entrant, RoundRunner
from paceline.records.base import Arm
from paceline.records.result import GateResult
from paceline.verdict.failures import blames_cluster, is_failure
from paceline.verdict.measures import complete_pairs

SHARED = "It shared launches of the baseline with other points, so their errors are not independent."


class PairOutcome(NamedTuple):
    """What one round did for one gate."""

    # The verdict, if a failure or the evidence decides.
    result: GateResult | None = None
    launched: bool = True
    # Whether its later pairs need a baseline of their own.
    must_run_alone: bool = False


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
        return [PairOutcome(loops[0].run_pair())]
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
    numbers = [[int(launch.name.partition("-")[0]) for launch in pair] for pair in complete_pairs(loop.launches)]
    balance = sum(1 if baseline < candidate else -1 for baseline, candidate in numbers)
    return balance > 0 if balance else place % 2 == 1


def _give_pair(loop: GateLoop, baseline: Entrant, candidate: Entrant, seconds: float) -> PairOutcome:
    shared, own = baseline.launch, candidate.launch
    assert shared
    launches = [own] if own else []
    # Another candidate may have brought the baseline down, so each gate finds out for itself whether it works.
    in_doubt = (is_failure(shared) and not blames_cluster(shared)) or bool(baseline.obstacle)
    if not in_doubt and (own or is_failure(shared)):
        copy = shared.model_copy(update={"pair": candidate.pair})
        loop.launcher.folder.adopt_launch(baseline.launcher.folder, copy)
        launches = sorted([copy, *launches], key=lambda launch: int(launch.name.partition("-")[0]))
        loop.note(SHARED, quietly=True)
    if candidate.obstacle:
        loop.note(f"It could not take turns with other candidates: {candidate.obstacle}.")
    alone = in_doubt or bool(candidate.obstacle) or bool(own and is_failure(own))
    return PairOutcome(loop.add_pair(launches, seconds), launched=bool(own), must_run_alone=alone)
