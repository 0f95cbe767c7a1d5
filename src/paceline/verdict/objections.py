"""What stands against a pass besides the throughput: the loss, a cost over its limit, a crash, or unmatched steps."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from paceline.records.costs import CostChange
from paceline.records.counts import count
from paceline.records.launch import Launch
from paceline.records.phrases import COST_LABELS, change
from paceline.records.profile import Finding
from paceline.records.result import Cause
from paceline.stats.loss import Curve, Parting, compare_losses, find_parting, repeat_exactly
from paceline.stats.loss_tails import compare_tails
from paceline.stats.steady import cost
from paceline.verdict.costs import cost_sentence, growth_clause
from paceline.verdict.failures import describe_failure, is_failure, losses, ran_out_while_sharing
from paceline.verdict.measures import Pair, match_numbers
from paceline.verdict.timing import time_pair

# How many clean launches a pass takes after one has failed.
CLEAN_LAUNCHES = 5
# Steps that only the candidate ran may be this much slower than its others, and their loss this much higher.
_SURPLUS_SLOWER, _SURPLUS_LOSS = 1.05, 1.25
_BY_CHANCE = "More launches would show whether that is chance."


class Objection(NamedTuple):
    """A reason not to pass. With a `cause` it is a regression, and without one it leaves the gate inconclusive."""

    headline: str
    reason: str
    cause: Cause | None = None
    # How many more pairs should settle it. None if no number would.
    more_pairs: int | None = 1


def loss_objections(
    pairs: Sequence[Pair], *, same_work: bool, tolerance: float | None, last_look: bool, points: int = 1
) -> Iterator[Objection]:
    """Compare the first rank's losses, and then the highest of any rank."""
    for curves, where in _loss_curves(pairs):
        whole = compare_losses(*curves, same_work=same_work, last_look=last_look, points=points)
        found = filter(None, (whole, compare_tails(*curves, same_work=same_work)))
        if divergence := max(found, key=lambda finding: finding.certain, default=None):
            reason = divergence.sentence + where
            if divergence.certain:
                yield Objection("the candidate's loss diverges", reason, Cause.LOSS)
            else:
                yield Objection("the candidate's loss may diverge", f"{reason} {_BY_CHANCE}")
        if tolerance is not None and (parting := find_parting(*curves, tolerance=tolerance)):
            reason = f"{_parting_sentence(parting)}{where} gate.loss_tolerance allows {100 * tolerance:g}%."
            # A single pair that starts from one loss had one seed.
            first_step = min(curves[0][0])
            one_seed = last_look and len(pairs) == 1 and curves[0][0][first_step] == curves[1][0].get(first_step)
            if parting.certain or one_seed:
                yield Objection(f"the candidate's loss differs from step {parting.step}", reason, Cause.LOSS)
            else:
                yield Objection(f"the candidate's loss may differ from step {parting.step}", f"{reason} {_BY_CHANCE}")


def nan_objections(pairs: Sequence[Pair]) -> Iterator[Objection]:
    """Object to a NaN among the outputs of the candidate's step. The baseline's may hold one on purpose."""
    failed = [candidate for _, candidate in pairs if candidate.first_nan is not None]
    if failed and all(baseline.first_nan is None for baseline, _ in pairs):
        launch = failed[0]
        reason = (
            f"The candidate's step returns NaN by step {launch.first_nan} of {launch.name}, and the baseline's never."
        )
        yield Objection("the candidate's answer is wrong", reason, Cause.LOSS)


def numerics_findings(pairs: Sequence[Pair]) -> list[Finding]:
    """Say where the arms part, if the launches of each repeat their losses exactly."""
    for curves, where in _loss_curves(pairs):
        if all(map(repeat_exactly, curves)) and (parting := find_parting(*curves)):
            text = f"{_parting_sentence(parting)}{where} Launches of one arm agree to the last digit."
            return [Finding(kind="numerics", text=text)]
    return []


def _loss_curves(pairs: Sequence[Pair]) -> Iterator[tuple[list[list[Curve]], str]]:
    arms = list(zip(*pairs, strict=True))
    yield [[losses(launch) for launch in arm] for arm in arms], ""
    if any(launch.highest_losses for pair in pairs for launch in pair):
        highest: list[list[Curve]] = [[losses(launch) | launch.highest_losses for launch in arm] for arm in arms]
        yield highest, " That is on the rank where it is highest."


def _parting_sentence(parting: Parting) -> str:
    digits = next(
        (each for each in range(7, 17) if f"{parting.candidate:.{each}g}" != f"{parting.baseline:.{each}g}"), 17
    )
    return (
        f"The losses part at step {parting.step}: the candidate's is {parting.candidate:.{digits}g}, "
        f"and the baseline's {parting.baseline:.{digits}g}."
    )


def cost_objections(costs: Sequence[CostChange]) -> Iterator[Objection]:
    for each in costs:
        if each.over_limit:
            yield Objection(f"the candidate {growth_clause(each)}", cost_sentence(each), Cause(each.name))
        elif each.limit is not None and each.over_limit is None:
            yield Objection(f"{COST_LABELS[each.name].lower()} may be over its limit", cost_sentence(each))


def candidate_failures(launches: Sequence[Launch]) -> list[Launch]:
    failed = [launch for launch in launches if launch.arm == "candidate" and is_failure(launch)]
    return [launch for launch in failed if not ran_out_while_sharing(launch)]


def failure_clause(failed: Sequence[Launch]) -> str:
    """Word the candidate's failures, to follow `it` or `the candidate`."""
    hung = all(launch.failure and launch.failure.kind == "hang" for launch in failed)
    return f"{'hung' if hung else 'crashed'} {'once' if len(failed) == 1 else f'{len(failed)} times'}"


def failure_objections(launches: Sequence[Launch]) -> Iterator[Objection]:
    """Hold back a pass after a crash or hang, which may come back in one launch of a few."""
    clean = sum(launch.arm == "candidate" and not (launch.failure or launch.survey) for launch in launches)
    if (failed := candidate_failures(launches)) and clean < CLEAN_LAUNCHES:
        reason = (
            f"{describe_failure(failed[-1])} A pass then takes {CLEAN_LAUNCHES} clean launches, and it has {clean}."
        )
        yield Objection(f"the candidate {failure_clause(failed)}", reason, more_pairs=CLEAN_LAUNCHES - clean)


def surplus_objections(pairs: Sequence[Pair]) -> Iterator[Objection]:
    """Check the steps that the candidate ran past the baseline's end, which nothing can be compared with."""
    for baseline, candidate in pairs:
        matches = match_numbers([step.step for step in baseline.steps], [step.step for step in candidate.steps])
        if not matches or (last := matches[-1][1]) >= candidate.steps[-1].step:
            continue
        steps = time_pair(baseline, candidate).launches[1].steps
        shared, surplus = [step for step in steps if step.step <= last], [step for step in steps if step.step > last]
        if not shared or not surplus:
            continue
        found = []
        before, after = (fmean(cost(step) or 0 for step in part) for part in (shared, surplus))
        if after > _SURPLUS_SLOWER * before and (after - before) * len(surplus) > 0.01 * before * len(steps):
            found.append(f"they are {change(before / after)}")
        early, late = ([step.loss for step in part if step.loss is not None] for part in (shared, surplus))
        if early and late and median(late[-5:]) > _SURPLUS_LOSS * max(map(abs, early[-10:])):
            found.append(f"the loss rises to {late[-1]:.4g}")
        if found:
            reason = (
                f"{candidate.name} has {count(len(surplus), 'step')} past the baseline's end, "
                f"and {' and '.join(found)}. Run the baseline as long."
            )
            yield Objection("the candidate gets worse after the baseline's last step", reason, more_pairs=None)
            return
