"""The files that a process leaves in the folder that its plan names, for the controller to read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypedDict

# The name of the span around a turn's traced steps, before their number.
TRACED_STEPS = "paceline: steps"
# Each file has the number of its process in front.
PROGRAMS_SUFFIX, SOURCES_SUFFIX, SAMPLES_SUFFIX = ".programs.json", ".sources.json", ".samples.json"

# A file, a line and a function. A stack begins with the innermost.
RawFrame = tuple[str, int, str]
Phase = Literal["startup", "warm-up", "steps"]
# A call of a jitted function, or the garbage collector.
Inside = Literal["call", "gc", ""]


class ProgramFile(TypedDict):
    """One compiled program. Its optimised HLO is in `file`, as text."""

    name: str
    file: str
    # What XLA says that a call needs on a device, or 0.
    bytes: int
    # Whether it seems to have come from a compile cache, and so to have the lines of whoever compiled it first.
    from_cache: bool


class SourceFile(TypedDict):
    path: str
    module: str
    text: str


class SourceIndex(TypedDict):
    """The loaded modules that are no library's."""

    files: list[SourceFile]
    cwd: str


class ProgramIndex(TypedDict):
    programs: list[ProgramFile]
    # Where the functions of these names were jitted.
    jit_sites: dict[str, list[RawFrame]]


class StackTime(TypedDict):
    """The time that was spent in one stack, in one state."""

    # Positions in `HostSamples.frames`.
    stack: list[int]
    phase: Phase
    # Whether the devices had work.
    busy: bool
    inside: Inside
    seconds: float
    # For how much of that the main thread ran on a core.
    cpu_seconds: float
    # By how much the process's peak memory rose.
    bytes: int


class Recompile(TypedDict):
    name: str
    # Which call of the function it was, counted from 1.
    call: int
    stack: list[RawFrame]
    # What differed from an earlier call, to follow `as`. Empty if nothing was seen to.
    change: str


class CallCount(TypedDict):
    """How often a jitted function was called during the steps, and the stack of a late call."""

    name: str
    calls: int
    stack: list[RawFrame]


class HostSamples(TypedDict):
    frames: list[RawFrame]
    times: list[StackTime]
    # How many steps the phase of that name had.
    steps: int
    calls: list[CallCount]
    recompiles: list[Recompile]
    # Why there is no trace.
    trace_error: str | None


def write_json(folder: Path, suffix: str, content: Mapping[str, object]) -> None:
    """Write this process's file whole or not at all, as the process may be ended at any moment."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{os.getpid()}.draft"
    draft.write_text(json.dumps(content))
    draft.replace(folder / f"{os.getpid()}{suffix}")
