"""A launch in progress: what its ranks have reported so far."""

import time
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from paceline.agent.protocol import Exit, Parked, ProcessInfo, RankEvent, Tick, Usage
from paceline.launch.plan import ArmPlan, RankSlot
from paceline.records.evidence import Evidence
from paceline.records.launch import Failure

_PACKED_LINES = 32


class PackedLines:
    """A rank's step lines, packed: a thousand ranks log the same words at every step."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._recent: list[str] = []

    def append(self, line: str) -> None:
        self._recent.append(line)
        if len(self._recent) == _PACKED_LINES:
            self._packed.append(zlib.compress("\n".join(self._recent).encode(errors="replace"), 1))
            self._recent = []

    def __iter__(self) -> Iterator[str]:
        for block in self._packed:
            yield from zlib.decompress(block).decode().split("\n")
        yield from self._recent


class Ticks:
    """A rank's steps on the hook's clock, in columns for the same reason."""

    def __init__(self) -> None:
        self.steps, self.seconds = array("q"), array("d")
        # By step, for the first steps of turns and for the steps that compiled.
        self.drained: dict[int, float] = {}
        self.compiles: dict[int, int] = {}

    def append(self, tick: Tick) -> None:
        self.steps.append(tick["step"])
        self.seconds.append(tick["seconds"])
        if tick["drained"] is not None:
            self.drained[tick["step"]] = tick["drained"]
        if tick["compiles"]:
            self.compiles[tick["step"]] = tick["compiles"]

    def __len__(self) -> int:
        return len(self.steps)


@dataclass
class RankState:
    slot: RankSlot
    lines: PackedLines = field(default_factory=PackedLines)
    # When each line was read, in seconds since the rank was started.
    line_times: "array[float]" = field(default_factory=lambda: array("d"))
    ticks: Ticks = field(default_factory=Ticks)
    usage: Usage | None = None
    # Seconds from its start to its first step.
    startup: float | None = None
    # When it was last seen computing before its first step.
    last_busy: float | None = None
    step: int | None = None
    parked: Parked | None = None
    exit: Exit | None = None
    ended: float = 0
    evidence: Evidence | None = None

    @property
    def name(self) -> str:
        return f"rank {self.slot.rank} on {self.slot.machine.host}"

    @property
    def running(self) -> bool:
        return not (self.parked or self.exit)


class LiveLaunch:
    """The state of a launch from its start until it is collected."""

    def __init__(self, name: str, plan: ArmPlan, pair: int, slots: list[RankSlot]) -> None:
        self.name, self.plan, self.pair = name, plan, pair
        self.ranks = [RankState(slot) for slot in slots]
        self.running = self.alive = len(slots)
        self.started = self.last_progress = time.monotonic()
        self.ended: float | None = None
        # Seconds until the first step, and the waits for later ones.
        self.startup: float | None = None
        self.waits = 0
        self.longest_wait = 0.0
        self.step: int | None = None
        self.first_parked: float | None = None
        self.failure: Failure | None = None
        self.failed_at = 0.0
        # The ranks that were running when it hung.
        self.stuck: list[RankState] = []
        self.announced = False
        # When its ranks were told to end.
        self.stopping: float | None = None
        # Whether the other arm was resident at any time.
        self.shared = False
        self.traced = False
        # The last step before it first parked. Up to there the other arm may have been starting.
        self.warm_up_until: int | None = None

    def handle(self, event: RankEvent) -> None:
        rank = self.ranks[event["rank"]]
        if rank.exit:  # It was given up on.
            return
        was_running = rank.running
        if event["event"] == "line":
            rank.lines.append(event["text"])
            rank.line_times.append(event["time"])
            if event["progress"]:
                rank.startup = min(event["time"], rank.startup or event["time"])
                self._progress(rank, event["step"])
        elif event["event"] == "tick":
            self._progress(rank, event["step"])
            if not rank.ticks:
                rank.startup = min(event["seconds"], rank.startup or event["seconds"])
            rank.ticks.append(event)
        elif event["event"] == "usage":
            rank.usage = event
        elif event["event"] == "busy":
            rank.last_busy = time.monotonic()
        elif event["event"] == "parked":
            rank.parked = event
            if self.first_parked is None:
                self.first_parked, self.warm_up_until = time.monotonic(), rank.ticks.steps[-1] if rank.ticks else None
        else:
            self._exited(rank, event)
        if was_running and not rank.running:
            self.running -= 1

    def _exited(self, rank: RankState, event: Exit) -> None:
        rank.evidence = Evidence.model_validate(
            {"rank": event["rank"], "host": rank.slot.machine.host, **event["evidence"]}
        )
        # Only the record is kept, as it shares what a thousand ranks have in common.
        event["evidence"] = ProcessInfo()
        rank.exit, rank.ended = event, time.monotonic()
        self.alive -= 1
        self.ended = None if self.alive else time.monotonic()
        if event["code"] and not event["stopped"]:
            self.fail(Failure(kind="crash", detail=f"{rank.name} {event['outcome']}"))

    def abandon(self, rank: RankState, node: int) -> None:
        """Stop waiting for a rank whose end will never be reported."""
        unknown = Exit(
            event="exit",
            node=node,
            launch=self.name,
            rank=rank.slot.rank,
            code=0,
            outcome="was given up",
            stopped=False,
            frozen=False,
            evidence=ProcessInfo(witness="start"),
            cpu_fallback=None,
            log_error=None,
            stack=[],
            host_bytes=0,
        )
        self.handle(unknown)

    def resume(self) -> None:
        for rank in self.ranks:
            rank.parked = None
        self.running = self.alive
        self.last_progress = time.monotonic()

    def fail(self, failure: Failure) -> None:
        """Record a failure, unless there is one already: later ones are the first one's effects."""
        if not self.failure:
            self.failure, self.failed_at = failure, time.monotonic()

    def _progress(self, rank: RankState, step: int | None) -> None:
        """Note that a rank has stepped, and how long that took."""
        if step is not None and step == rank.step:
            return
        now = time.monotonic()
        # Each step comes as a line and as a tick, in batches, and either may be first.
        if step is not None and rank.ticks and rank.step is not None and step < rank.step:
            self.last_progress = now
            return
        wait = now - self.last_progress
        if self.startup is None:
            self.startup = wait
        elif wait > 0.002:  # Lines that arrive in one burst say nothing of the pace.
            self.waits += 1
            self.longest_wait = max(self.longest_wait, wait)
        rank.step = self.step = step
        self.last_progress = now
