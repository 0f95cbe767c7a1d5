"""Everything that a run folder holds, as read back."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from paceline.records.base import ARMS, Arm, Record
from paceline.records.evidence import Node
from paceline.records.launch import Launch
from paceline.records.result import GateResult, Result, RunResult
from paceline.records.stack import PreparedStack

RunKind = Literal["gate", "run", "profile"]
# The arms that each kind of run prepares.
ARMS_OF: dict[RunKind, tuple[Arm, ...]] = {"gate": ARMS, "run": ("baseline",), "profile": ARMS}


class Manifest(Record, frozen=True):
    """What was asked for, and what it resolved to."""

    format: int
    kind: RunKind
    paceline: str
    started: datetime
    workload: str
    spec: dict[str, JsonValue]
    stacks: dict[Arm, PreparedStack] = {}
    nodes: tuple[Node, ...] = ()


class Run(Record, frozen=True):
    manifest: Manifest
    # In the order in which they started.
    launches: tuple[Launch, ...]
    # None while it runs, or if it was killed.
    result: GateResult | RunResult | None


class Job(Record, frozen=True):
    """A run's latest submission to the cluster's scheduler."""

    # Unique, and shared by the jobs that replace it, so that one query or one cancellation covers them all.
    name: str
    user: int
    # When the budget ends.
    ends: datetime
    id: str | None = None
    # The bad nodes that each earlier job found.
    replaced: tuple[tuple[str, ...], ...] = ()
    # The candidate's launches that ended with one of those nodes.
    cut_short: tuple[str, ...] = ()
    cancelled: bool = False
    # Where the scheduler keeps it, such as a context and a namespace.
    place: dict[str, str] = {}
    # The variables whose notifications failed, which a client that follows the job sends.
    unsent: tuple[str, ...] = ()


class Status(Record, frozen=True):
    """How far a run is. `interrupted` means that nothing is running and --resume can go on."""

    state: Literal["queued", "running", "finished", "interrupted"]
    job: str | None = None
    # The scheduler's reason for the wait, the nodes, or how the job ended.
    detail: str = ""
    # The last line of progress.
    progress: str = ""
    result: Result | None = None
    run: Path
