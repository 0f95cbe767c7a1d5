"""Schedules as data: for each rank, its operations in order. Imports no JAX.

A rank is one mesh of devices. A stage is one piece of the model; some schedules give each rank two.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS = KINDS = ("forward", "backward", "weights")
MAX_OPS = 1_000_000


class PipelineError(ValueError):
    """A pipeline or schedule that cannot run. The message gives the cause and the remedy."""


class Op(NamedTuple):
    """One stage's pass over one microbatch. `backward` gives all gradients but those left to a later `weights` op."""

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind} of stage {self.stage}, microbatch {self.microbatch}"


@dataclass(frozen=True)
class Schedule:
    """Each rank's ops, in order. Making one checks that it is complete and cannot deadlock."""

    orders: Sequence[Sequence[Op]]
    name: str = "custom"

    def __post_init__(self) -> None:
        object.__setattr__(self, "orders", tuple(tuple(Op(*op) for op in order) for order in self.orders))
        self._check_complete()
        _ = self.sequence  # Raises on a deadlock.

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The rank of each stage."""
        rank_of = {op.stage: rank for rank, order in enumerate(self.orders) for op in order}
        return tuple(rank_of[stage] for stage in sorted(rank_of))

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(op.microbatch for order in self.orders for op in order)

    @cached_property
    def _op_counts(self) -> Counter[Op]:
        return Counter(op for order in self.orders for op in order)

    def is_split(self, op: Op) -> bool:
        """Whether this op's stage and microbatch have a `weights` op of their own."""
        return Op(WEIGHTS, op.stage, op.microbatch) in self._op_counts

    def needs(self, op: Op) -> Op | None:
        """The op whose result this one takes. All else that it needs comes before that."""
        kind, stage, microbatch = op
        if kind == FORWARD:
            return Op(FORWARD, stage - 1, microbatch) if stage else None
        if kind == WEIGHTS:
            return Op(BACKWARD, stage, microbatch)
        return Op(FORWARD, stage, microbatch) if stage == len(self.ranks) - 1 else Op(BACKWARD, stage + 1, microbatch)

    @cached_property
    def sequence(self) -> tuple[Op, ...]:
        """All ops, each after those that it waits for."""
        queues = [deque(order) for order in self.orders]
        done: dict[Op, None] = {}
        waiting: dict[Op, list[deque[Op]]] = {}
        ready = deque(queues)
        while ready:
            queue = ready.popleft()
            if queue and (needed := self.needs(queue[0])) and needed not in done:
                waiting.setdefault(needed, []).append(queue)
            elif queue:
                done[op := queue.popleft()] = None
                ready += [queue, *waiting.pop(op, ())]
        if stuck := [f"rank {r} needs {self.needs(q[0])} for {q[0]}" for r, q in enumerate(queues) if q]:
            raise PipelineError(f"The schedule would deadlock: {'; '.join(stuck[:4])}. Move what is needed earlier.")
        return tuple(done)

    def _check_complete(self) -> None:
        if not self.orders or not all(self.orders):
            raise PipelineError("A schedule needs at least one rank, and ops for each. Give a list of lists of Op.")
        for op, count in self._op_counts.items():
            if op.kind not in KINDS or not all(type(number) is int and number >= 0 for number in op[1:]):
                raise PipelineError(f"{op!r} is not an op. Give one of {', '.join(KINDS)}, and two numbers from 0.")
            if count > 1:
                raise PipelineError(f"The schedule has the {op} {count} times. Keep one.")
        for stage in range(len(self.ranks)):
            for op in (Op(kind, stage, each) for each in range(self.microbatches) for kind in (FORWARD, BACKWARD)):
                if op not in self._op_counts:
                    raise PipelineError(f"The schedule lacks the {op}. Add it.")
        for rank, order in enumerate(self.orders):
            for op in order:
                if self.ranks[op.stage] != rank:
                    raise PipelineError(f"Stage {op.stage} is on ranks {rank} and {self.ranks[op.stage]}. Choose one.")


def _alternate(forwards: Sequence[Op], backwards: Sequence[Op], lead: int) -> Iterator[Op]:
    """Yield `lead` forward ops, then forward and backward ops in turn, then the remaining backward ones."""
    lead = min(lead, len(forwards))
    for tick in range(len(forwards) + lead):
        if tick < len(forwards):
            yield forwards[tick]
        if tick >= lead:
            yield backwards[tick - lead]


def _one_stage(rank: int, microbatches: int, lead: int) -> Iterator[Op]:
    forwards, backwards = ([Op(kind, rank, each) for each in range(microbatches)] for kind in (FORWARD, BACKWARD))
    return _alternate(forwards, backwards, lead)


def _interleaved(rank: int, ranks: int, microbatches: int) -> Iterator[Op]:
    """Narayanan et al. 2021: a round of as many microbatches as ranks takes each of a rank's two stages in turn."""
    if microbatches % ranks:
        raise PipelineError(f"interleaved-1f1b needs a multiple of {ranks} microbatches, not {microbatches}.")
    rounds = [range(start, start + ranks) for start in range(0, microbatches, ranks)]
    forwards = [Op(FORWARD, stage, each) for group in rounds for stage in (rank, rank + ranks) for each in group]
    backwards = [Op(BACKWARD, stage, each) for group in rounds for stage in (rank + ranks, rank) for each in group]
    return _alternate(forwards, backwards, 2 * (ranks - rank - 1) + ranks)


def _zero_bubble(rank: int, ranks: int, microbatches: int) -> Iterator[Op]:
    """ZB-H1 of Qi et al. 2023: 1F1B, with each weight gradient put off by as many microbatches as the rank's number."""
    for op in _one_stage(rank, microbatches, ranks - rank - 1):
        yield op
        if op.kind == BACKWARD and op.microbatch >= rank:
            yield Op(WEIGHTS, rank, op.microbatch - rank)
    yield from (Op(WEIGHTS, rank, each) for each in range(max(0, microbatches - rank), microbatches))


def _dual_pipe_v(rank: int, ranks: int, microbatches: int) -> Iterator[Op]:
    """DualPipeV: the stages go down the ranks and back up. In the plan, capitals are the upward stage."""
    if microbatches < 2 * ranks:
        raise PipelineError(f"dualpipev needs at least {2 * ranks} microbatches, not {microbatches}.")
    below, above = ranks - rank - 1, rank + 1
    # f forward, b whole backward, i backward to the input only, w the oldest weight gradient that was put off.
    cooldown = "Bb" * above
    plan = "f" * 2 * below + "fF" * above + "IwF" * below + "fBFb" * (microbatches - 2 * ranks + above)
    plan += "BFb" * below + cooldown[:above] + cooldown[above:].replace("B", "I").replace("b", "i") + "wi" * below
    done: Counter[tuple[str, int]] = Counter()
    deferred: deque[Op] = deque()
    for letter in plan:
        if letter == "w":
            yield deferred.popleft()
            continue
        kind = FORWARD if letter in "fF" else BACKWARD
        stage = 2 * ranks - 1 - rank if letter.isupper() else rank
        yield (op := Op(kind, stage, done[kind, stage]))
        done[kind, stage] += 1
        if letter in "iI":
            deferred.append(op._replace(kind=WEIGHTS))
    yield from deferred


SCHEDULES: dict[str, Callable[[int, int, int], Iterator[Op]]] = {
    "gpipe": lambda rank, ranks, microbatches: _one_stage(rank, microbatches, microbatches),
    "1f1b": lambda rank, ranks, microbatches: _one_stage(rank, microbatches, ranks - rank - 1),
    # Zhuang et al. 2023: twice the lead, so that a transfer has a whole op's time to arrive.
    "eager-1f1b": lambda rank, ranks, microbatches: _one_stage(rank, microbatches, 2 * (ranks - rank - 1)),
    "interleaved-1f1b": _interleaved,
    "zero-bubble": _zero_bubble,
    "dualpipev": _dual_pipe_v,
}


def stages_per_rank(name: str) -> int:
    return 2 if name in ("interleaved-1f1b", "dualpipev") else 1


def make_schedule(name: str, ranks: int, microbatches: int) -> Schedule:
    """Build the schedule of this name, one of SCHEDULES."""
    if name not in SCHEDULES:
        raise PipelineError(f"No schedule is named '{name}'. Choose from: {', '.join(SCHEDULES)}.")
    if ranks < 1 or microbatches < 1 or 3 * stages_per_rank(name) * ranks * microbatches > MAX_OPS:
        raise PipelineError(f"{ranks} ranks and {microbatches} microbatches must make 1 to {MAX_OPS:,} ops.")
    return Schedule([list(SCHEDULES[name](rank, ranks, microbatches)) for rank in range(ranks)], name)
