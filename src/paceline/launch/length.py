"""Chooses how many steps a launch runs, where the spec leaves that open."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.launch.plan import ArmPlan
from paceline.records.base import Arm
from paceline.stats.decision import ENOUGH_PAIRS
from paceline.stats.steady import scored_steps
from paceline.verdict.measures import Collector, Pair

# Launches differ for reasons that no number of steps averages out, so steps get at most this many starts' time.
MOST_STEP_TIME = 3
MOST_STEPS = 400


def choose_steps(plans: Mapping[Arm, ArmPlan], pairs: Sequence[Pair], *, same_work: bool, seconds: float) -> int | None:
    """Return more steps than the workload has, if its noise calls for them and `seconds` leave room.

    A launch should have the steps with which a few pairs can pass identical arms. Beyond that they are wasted, and
    with fewer the start is paid too often.
    """
    if not can_lengthen(plans):
        return None
    if pairs[-1].baseline.lengthened:  # before the run was resumed
        return len(pairs[-1].baseline.steps)
    first, tolerance = pairs[0], plans["baseline"].spec.gate.tolerance
    if not (series := Collector(same_work=same_work).collect([first])):
        return None
    have = len(first.baseline.steps)
    scored = [scored_steps(launch.steps, launch.dropped) for launch in first]
    step_seconds = sum(sum(step.seconds or 0 for step in steps) / len(steps) for steps in scored)
    starts = [launch.costs.get("startup", 0) - launch.costs.get("compile", 0) for launch in first]
    start = max(starts) if first.baseline.took_turns else sum(starts)
    # With a pair's noise at a third of the tolerance, five pairs pass. Neighbouring steps count as one.
    wanted = 2 * (3 * series[0].estimates[0].step_noise / tolerance) ** 2
    affordable = min(MOST_STEP_TIME * start, seconds / (2 * ENOUGH_PAIRS) - start) / step_seconds
    steps = 10 * math.floor(min(wanted, affordable, MOST_STEPS) / 10)
    return steps if steps >= 1.25 * have else None


def can_lengthen(plans: Mapping[Arm, ArmPlan]) -> bool:
    """Tell whether the number of steps is Paceline's to choose."""
    if any(not plan.framework.extensible or "steps" in plan.workload.options for plan in plans.values()):
        return False
    return not (plans["baseline"].timing or plans["baseline"].last_step)


def lengthen(plan: ArmPlan, steps: int) -> ArmPlan:
    workload = plan.workload.model_copy(update={"options": plan.workload.options | {"steps": steps}})
    return replace(plan, workload=workload, lengthened=True)
