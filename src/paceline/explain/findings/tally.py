"""Adds up an arm's work and device time by the line that asked for it, so that two arms can be held side by side."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from paceline.explain.classify import readable_name
from paceline.explain.code import bare_function
from paceline.explain.edits import Edits
from paceline.explain.findings.lead import add_to, function_of, library_frame, short_place
from paceline.explain.hlo.kernels import HloOp, Kernel, kernels_of
from paceline.explain.hlo.program import CallStack, Frame, HloProgram, bits_of
from paceline.explain.recording import Recording
from paceline.explain.summary import DeviceTime
from paceline.explain.xplane import TracedOp
from paceline.records.base import Arm

_MOST_EAGER_KERNELS = 3


class Spot(NamedTuple):
    """Where work comes from: the user's innermost line, in the candidate's numbering, or else a library's scope."""

    place: Frame | None
    scope: str = ""
    # A collective is counted apart from the rest of its line.
    collective: str = ""
    # So is an operation outside `jit`, whose program has the line of whoever used it first.
    is_eager: bool = False


@dataclass
class Tally:
    """Work in a step. The counters are of estimated cost, except where they say otherwise."""

    # The seconds of a step in each turn, or 0 without a trace.
    seconds: Any = 0.0
    cost: float = 0
    bytes: float = 0
    # Of a fusion that spans several lines, each has a share.
    kernels: float = 0
    instructions: int = 0
    # How many of those are taken to run once, though they are in a branch or in a loop of unknown length.
    guessed: int = 0
    # The most runs of any of its operations.
    runs: float = 0
    recomputed: float = 0
    # Of collectives.
    sent: float = 0
    labels: Counter[str] = field(default_factory=Counter)
    label_seconds: Counter[str] = field(default_factory=Counter)
    layers: Counter[str] = field(default_factory=Counter)
    # By the innermost edited line that it was called from.
    edits: Counter[Frame] = field(default_factory=Counter)
    # The products' FLOPs by the type that they multiply in, and the bytes of floating-point results by their width.
    flops: Counter[str] = field(default_factory=Counter)
    written: Counter[int] = field(default_factory=Counter)
    # The dearest operation of each label.
    examples: dict[str, HloOp] = field(default_factory=dict)

    @property
    def mean_seconds(self) -> float:
        return float(np.mean(self.seconds))

    def note_example(self, op: HloOp) -> None:
        if op.label not in self.examples or op.cost > self.examples[op.label].cost:
            self.examples[op.label] = op


def add_up(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for each in tallies:
        for name in ("seconds", "cost", "bytes", "kernels", "instructions", "guessed", "recomputed", "sent"):
            setattr(total, name, getattr(total, name) + getattr(each, name))
        for name in ("labels", "label_seconds", "layers", "edits", "flops", "written"):
            getattr(total, name).update(getattr(each, name))
        total.runs = max(total.runs, each.runs)
        for op in each.examples.values():
            total.note_example(op)
    return total


class WorkChange(NamedTuple):
    spot: Spot
    baseline: Tally
    candidate: Tally

    @property
    def seconds(self) -> float:
        return self.candidate.mean_seconds - self.baseline.mean_seconds

    @property
    def cost(self) -> float:
        return self.candidate.cost - self.baseline.cost

    def grew(self, quantity: str, factor: float) -> bool:
        return bool(getattr(self.candidate, quantity) > factor * getattr(self.baseline, quantity))


def join(changes: Iterable[WorkChange], spot: Spot) -> WorkChange:
    listed = list(changes)
    return WorkChange(spot, add_up(each.baseline for each in listed), add_up(each.candidate for each in listed))


def programs_run(recording: Recording, *, timed: bool) -> dict[HloProgram, dict[str, float]]:
    """Return the programs of a step, each with how often its kernels ran in one, as far as a trace shows that."""
    if not (timed and recording.trace):
        return {program: {} for program in (recording.step, *recording.others) if program}
    time, runs = recording.trace.slowest, defaultdict[HloProgram, dict[str, float]](dict)
    for op, count in zip(time.ops, time.runs.tolist(), strict=True):
        if (program := _program_of(op.program, op.module, recording)) and op.name in kernels_of(program):
            # A GPU may start several kernels for one instruction, and each of a CPU's devices has its own events.
            so_far = runs[program].get(op.name, 0)
            runs[program][op.name] = so_far + count if time.on_cpu else max(so_far, count)
    return runs


def _calls(program: HloProgram, traced_runs: Mapping[str, float]) -> float:
    """Work out how often a program is called in a step."""
    kernels = kernels_of(program)
    ratios = (runs / kernels[name].runs for name, runs in traced_runs.items() if not kernels[name].is_uncounted)
    return median(list(filter(None, ratios)) or [1])


def _program_of(traced: HloProgram | None, module: str, recording: Recording) -> HloProgram | None:
    return traced or (recording.step if recording.step and recording.step.name == module else None)


def stacks_of(programs: Iterable[HloProgram]) -> Iterator[tuple[CallStack, str]]:
    """Yield each operation's stack with JAX's name for the primitive."""
    for program in programs:
        for kernel in kernels_of(program).values():
            yield from ((op.stack, op.scope.rpartition("/")[2]) for op in kernel.ops)


def spot_of(stack: CallStack, scope: str, arm: Arm, edits: Edits) -> Spot:
    if frames := edits.code[arm].own_frames(stack):
        return Spot(edits.place(arm, frames[0]))
    if layer := layer_of(scope):
        # Layers are numbered or not as they are unrolled or scanned, and wrappers add outer scopes.
        return Spot(None, "/".join(re.sub(r"(layers?|blocks?)_\d+", r"\1", layer, flags=re.I).split("/")[-2:]))
    frame = library_frame(stack)
    return Spot(None, bare_function(frame.function) if frame else "")


@lru_cache(maxsize=1 << 16)
def layer_of(scope: str) -> str:
    """Return the scopes around an operation, such as `layers_3/mlp`. An einsum's subscripts are none."""
    *scopes, _ = readable_name(scope).split("/")
    return "/".join(name for name in scopes if "->" not in name and not name.startswith("branch_"))


def where(change: WorkChange, label: str = "") -> str:
    """Word where a change is, to follow a noun: its function, and its layer if most of the growth is in one."""
    spot, layers = change.spot, change.candidate.layers - change.baseline.layers
    layer, growth = max(layers.items(), key=lambda item: item[1], default=("", 0))
    layer = layer if growth > 0.6 * layers.total() else ""
    if spot.place:
        return f" in {function_of(spot.place)}" + (f" (`{layer}`)" if layer and layer != spot.place.function else "")
    examples = change.candidate.examples or change.baseline.examples
    op = examples.get(label) or max(examples.values(), key=lambda op: op.cost, default=None)
    frame = library_frame(op.stack) if op else None
    name = layer or ("" if spot.scope == label else spot.scope)
    return (f" in `{name}`" if name else "") + (f" ({short_place(frame)})" if frame else "")


class Tallier:
    """Tallies one arm's work and time."""

    def __init__(self, arm: Arm, edits: Edits, step: HloProgram | None) -> None:
        self._arm, self._edits, self._step = arm, edits, step.name if step else ""
        self.tallies: dict[Spot, Tally] = defaultdict(Tally)
        self._known: dict[tuple[int, str], tuple[Spot, Frame | None]] = {}

    def add_work(self, program: HloProgram, traced_runs: Mapping[str, float]) -> None:
        calls = _calls(program, traced_runs)
        for name, kernel in kernels_of(program).items():
            is_guess = kernel.is_uncounted and not traced_runs.get(name)
            runs, cost = traced_runs[name] if kernel.is_uncounted and not is_guess else calls * kernel.runs, kernel.cost
            for op, share in _shares(kernel):
                tally, edit = self._tally_of(op, program)
                own = runs * share * cost
                tally.cost += own
                tally.bytes += runs * share * kernel.bytes
                tally.kernels += runs * share
                tally.instructions += 1
                tally.guessed += is_guess
                tally.runs = max(tally.runs, runs)
                add_to(tally.labels, op.label, own)
                add_to(tally.layers, layer_of(op.scope), own)
                tally.sent += runs * op.sent
                tally.note_example(op)
                if "rematted_computation" in op.scope:
                    tally.recomputed += own
                if edit:
                    add_to(tally.edits, edit, own)
                if op.flops:
                    add_to(tally.flops, op.precision, runs * op.flops)
            for shape in kernel.instruction.shapes if kernel.bytes else ():
                if "f" in shape.dtype:
                    self._tally_of(kernel.main, program)[0].written[bits_of(shape.dtype)] += round(runs * shape.bytes)

    def add_time(self, recording: Recording, time: DeviceTime, turns: int) -> None:
        for traced, seconds in zip(time.ops, time.seconds[:, :turns], strict=True):
            program = _program_of(traced.program, traced.module, recording)
            kernel = kernels_of(program).get(traced.name) if program else None
            mean = float(seconds.mean())
            if not mean:
                continue
            if program and kernel:
                parts = [(self._tally_of(op, program)[0], op, share) for op, share in _shares(kernel)]
            else:
                parts = [(*self._by_name(traced), 1.0)]
            for tally, op, share in parts:
                tally.seconds = tally.seconds + share * seconds
                add_to(tally.label_seconds, op.label, share * mean)
                tally.note_example(op)

    def _by_name(self, traced: TracedOp) -> tuple[Tally, HloOp]:
        """Return the tally and the operation of an event whose instruction is not known."""
        name, part = traced.identity
        op = HloOp(name.rpartition("/")[2], name, (), None, 0, sent=part == "exposed_communication")
        if op.sent:
            return self.tallies[Spot(None, collective=op.label)], op
        return self.tallies[Spot(None, name, is_eager=traced.module not in ("", self._step))], op

    def _tally_of(self, op: HloOp, program: HloProgram) -> tuple[Tally, Frame | None]:
        key = id(op.stack), op.scope
        if key not in self._known:
            frames = self._edits.code[self._arm].own_frames(op.stack)
            spot = spot_of(op.stack, op.scope, self._arm, self._edits)
            self._known[key] = spot, self._edits.innermost_edit(self._arm, frames)
        spot, edit = self._known[key]
        if program.name != self._step and len(kernels_of(program)) <= _MOST_EAGER_KERNELS:
            spot = spot._replace(is_eager=True)
        return self.tallies[spot._replace(collective=op.label) if op.sent else spot], edit


def _shares(kernel: Kernel) -> list[tuple[HloOp, float]]:
    """Share a kernel among its operations by their cost, so that a line's time does not jump as fusions shift."""
    total = sum(op.cost for op in kernel.ops)
    return [(op, op.cost / total if total else 1 / len(kernel.ops)) for op in kernel.ops]
