"""From what the ranks reported to the record of a launch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from paceline.frameworks.base import TIMELINE_FILE
from paceline.launch.diagnosis import diagnose_launch
from paceline.launch.evidence import find_problems
from paceline.launch.live import LiveLaunch
from paceline.logs.steps import Parsed, parse_lines
from paceline.records.launch import Launch, PipelineTimeline
from paceline.records.steps import Dropped, Step
from paceline.stats.steady import cost, find_dropped


def collect(live: LiveLaunch) -> Launch:
    """Make the record of a launch that has ended."""
    fullest, logged = Parsed(), []
    merged: dict[int, Step] = {}
    for rank in live.ranks:
        parsed = parse_lines(rank.lines, live.plan.formats)
        fullest = max(fullest, parsed, key=lambda each: len(each.steps) + len(each.sizes))
        logged.append(len(parsed.steps))
        _keep_slowest(merged, parsed.steps)
    steps = tuple(merged[number] for number in sorted(merged))
    hooked = all(rank.ticks for rank in live.ranks)
    if hooked:
        steps, dropped = _on_hook_clock(steps, live)
    else:
        dropped = find_dropped(steps)
    failure = diagnose_launch(live)
    launch = Launch(
        name=live.name,
        arm=live.plan.arm,
        pair=live.pair,
        took_turns=live.shared,
        clock="hook" if hooked else "log",
        wall_seconds=(live.ended or live.started) - live.started,
        format=fullest.format,
        steps=steps,
        sizes=fullest.sizes,
        dropped=dropped,
        evidence=tuple(rank.evidence for rank in live.ranks if rank.evidence),
        failure=failure,
        timeline=_timeline(live),
    )
    return launch if failure else launch.model_copy(update={"problems": find_problems(launch, live, logged)})


def _timeline(live: LiveLaunch) -> PipelineTimeline | None:
    try:
        return PipelineTimeline.model_validate_json((live.ranks[0].slot.work / live.name / TIMELINE_FILE).read_bytes())
    except (OSError, ValueError):  # It has no pipeline, or was ended early.
        return None


def _keep_slowest(merged: dict[int, Step], steps: Iterable[Step]) -> None:
    """Merge in one rank's steps, keeping the slowest time, and the first rank's loss unless any is not finite."""
    for step in steps:
        known = merged.setdefault(step.step, step)
        broken = step.loss is not None and not math.isfinite(step.loss)
        loss = step.loss if broken or known.loss is None else known.loss
        slowest = max(known, step, key=lambda each: cost(each) or 0)
        merged[step.step] = slowest if slowest.loss == loss else replace(slowest, loss=loss)


def _on_hook_clock(logged: Sequence[Step], live: LiveLaunch) -> tuple[tuple[Step, ...], tuple[Dropped, ...]]:
    """Time the steps by the hook, and say which are dropped.

    The framework's own clock runs on while it is parked, so only the work of a step is taken from it.
    """
    seconds = {number: time for number, time in live.slowest.items() if live.timed[number] == len(live.ranks)}
    tokens, tflops = _work_per_step(logged, "tokens_per_s_per_device"), _work_per_step(logged, "tflops_per_device")
    steps = tuple(
        replace(
            step,
            seconds=(time := seconds.get(step.step)),
            tokens_per_s_per_device=tokens / time if tokens and time else None,
            tflops_per_device=tflops / time if tflops and time else None,
        )
        for step in logged
    )
    reasons: Mapping[int, str] = {
        **{drop.step: drop.reason for drop in find_dropped(steps)},
        **{step.step: "first step of a turn" for step in steps if step.seconds is None and live.first_parked},
        **{step.step: "warm-up" for step in steps if step.step <= (live.warm_up_until or steps[0].step)},
    }
    return steps, tuple(Dropped(number, reasons[number]) for number in sorted(reasons))


def _work_per_step(steps: Sequence[Step], rate: str) -> float | None:
    """Multiply a rate by its step's seconds, in the late step in which rounding them matters least."""
    pairs = [(getattr(step, rate), step.seconds) for step in steps[len(steps) // 2 :]]
    known = [(value, time) for value, time in pairs if value and time and math.isfinite(value * time)]
    return math.prod(max(known, key=min)) if known else None
