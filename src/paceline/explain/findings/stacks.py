"""Adds up the samples of an arm's host by the user's line, and by what was being done there."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.agent.profiling.files import HostSamples, StackTime
from paceline.explain.code import Code
from paceline.explain.findings.lead import add_to, function_of, library_frame, short_place
from paceline.explain.hlo.program import CallStack, Frame
from paceline.records.profile import Operation

COMPILING, COLLECTING, DISPATCHING = "tracing and compiling", "garbage collection", "dispatch"
_COMPILERS = re.compile(
    r"backend_compile.*|compile_or_get_cached|trace_to_jaxpr.*|lower_jaxpr_to_module|from_hlo|_resolve_and_lower"
    r"|lower_sharding_computation"
)
# The first that matches the functions and files of a stack, or the user's line, names what it does.
_ACTIVITIES = {
    "a checkpoint": re.compile(r"orbax|checkpoint|ckpt|pickle|serialise|serializ|savez|\bsave", re.I),
    "importing": re.compile(r"importlib|^\s*(import|from) "),
    "logging": re.compile(r"logging/|wandb|tensorboard|tqdm|summary|\bprint\(|\b_?log(ger)?(\b|_)|report", re.I),
    "a sync": re.compile(r"\b(_value|block_until_ready|device_get|__array__|__float__|__format__|item)\b"),
    "input": re.compile(r"data|batch|load|queue|grain|tokeni|augment|\bnext\(", re.I),
    "a transfer to the device": re.compile(r"device_put|make_array_from"),
    "JAX outside `jit`": re.compile(r"jax/_src/(numpy|lax|dispatch|random)"),
}
_MOST_WAITS = 10


class HostSpot(NamedTuple):
    # The user's innermost line or, without one, a library's function.
    place: Frame | None
    library: str
    # One of the three constants above, or empty.
    special: str


@dataclass
class HostTime:
    """In a step, or in all for the start-up."""

    # The seconds in which the devices had nothing to do, and those in which they had.
    idle: float = 0
    busy: float = 0
    # How much of `busy` it ran on a core, and did not wait.
    competing: float = 0
    bytes: int = 0
    # Whether its function is the one that calls the step, and so has a name that says nothing.
    is_in_loop: bool = False
    # Seconds by activity, by the user's frames, and by the innermost frame of a library.
    activities: Counter[str] = field(default_factory=Counter)
    callers: Counter[CallStack] = field(default_factory=Counter)
    inner: Counter[Frame] = field(default_factory=Counter)

    @property
    def total(self) -> float:
        return self.idle + self.busy


def host_times(
    samples: HostSamples, code: Code, chosen: Callable[[StackTime], bool], steps: int, place: Callable[[Frame], Frame]
) -> dict[HostSpot, HostTime]:
    """Add up the chosen samples, for one of so many steps. `place` gives a frame's line in the candidate."""
    frames = [Frame(*frame) for frame in samples["frames"]]
    times: dict[HostSpot, HostTime] = defaultdict(HostTime)
    # The lines that call jitted functions.
    calls = set()
    for sample in filter(chosen, samples["times"]):
        stack = tuple(frames[number] for number in sample["stack"])
        special = {"gc": COLLECTING, "call": DISPATCHING, "": ""}[sample["inside"]]
        compilers = [depth for depth, frame in enumerate(stack) if _COMPILERS.fullmatch(frame.function)]
        if compilers:
            stack, special = stack[compilers[-1] + 1 :], COMPILING
        own, library = code.own_frames(stack), library_frame(stack)
        if own and sample["inside"] == "call":
            calls.add(own[0])
        caller = _framework_frame(stack) if not own else None
        time = times[HostSpot(place(own[0]) if own else None, caller.function if caller else "", special)]
        seconds = sample["seconds"] / max(1, steps)
        if sample["busy"]:
            time.busy += seconds
            time.competing += sample["cpu_seconds"] / max(1, steps)
        else:
            time.idle += seconds
        time.bytes += sample["bytes"]
        add_to(time.activities, special or _activity(stack, own, code), seconds)
        add_to(time.callers, own, seconds)
        if inner := caller or library:
            add_to(time.inner, inner, seconds)
    loops = {frame._replace(line=0) for frame in calls}
    for spot, time in times.items():
        lines = {own[0] for own in time.callers if own}
        time.is_in_loop = any(frame._replace(line=0) in loops for frame in lines)
        # Flax and Equinox take their modules apart at each call, and put them together again.
        if lines & calls and not spot.special:
            time.activities = Counter({"Python around a jitted call": 1})
    return times


def step_times(samples: HostSamples, code: Code, place: Callable[[Frame], Frame]) -> dict[HostSpot, HostTime]:
    """Add up the samples of a step. A program without steps is one step."""
    if samples["steps"]:
        return host_times(samples, code, lambda sample: sample["phase"] == "steps", samples["steps"], place)
    return host_times(samples, code, lambda sample: True, 1, place)


def name_of(spot: HostSpot, time: HostTime) -> str:
    """Name what the host does at a spot, to follow `for`."""
    [(activity, _)] = time.activities.most_common(1) or [("", 0)]
    if spot.place:
        where = function_of(spot.place)
    else:
        where = " ".join(f"`{frame.function}` ({short_place(frame)})" for frame, _ in time.inner.most_common(1))
    if not where:
        return activity or "the host"
    if spot.special or time.is_in_loop or (spot.place and spot.place.function == "<module>"):
        return f"{activity} in {where}" if activity else f"Python in {where}"
    if not activity:
        return where
    return f"{where} ({activity})" if spot.place else f"{activity} in {where}"


def waits_of(samples: HostSamples, code: Code) -> list[Operation]:
    """List what the devices waited for longest in a step."""
    times = step_times(samples, code, lambda frame: frame)
    step = sum(time.total for time in times.values())
    waits = []
    for spot, time in sorted(times.items(), key=lambda item: -item[1].idle)[:_MOST_WAITS]:
        if time.idle > 0.005 * step:
            file, line = spot.place[:2] if spot.place else (None, None)
            name = name_of(spot, time).replace("`", "")
            waits.append(Operation(name=name, part="idle", seconds=time.idle, file=file, line=line))
    return waits


def _framework_frame(stack: CallStack) -> Frame | None:
    """Find the innermost frame in the package that runs the training, which is the outermost one with a folder."""
    named = [frame for each in stack if (frame := library_frame((each,))) and "/" in frame.file]
    packages = (frame.file.partition("/")[0] for frame in reversed(named))
    framework = next((package for package in packages if package not in ("absl", "")), None)
    return next((frame for frame in named if frame.file.startswith(f"{framework}/")), None)


def _activity(stack: CallStack, own: CallStack, code: Code) -> str:
    """Guess what a stack does, from the frames inside the user's innermost and from that line itself."""
    depth = next((depth for depth, frame in enumerate(stack) if code.is_own(frame.file)), len(stack))
    inside = " ".join(f"{'/'.join(frame.file.split('/')[-3:])} {frame.function}" for frame in stack[:depth])
    clues = [inside]
    if own:
        clues = [f"{own[0].function} {inside}", code.line(*own[0][:2]), own[0].file.rpartition("/")[2]]
    return next((name for clue in clues for name, pattern in _ACTIVITIES.items() if pattern.search(clue)), "")
