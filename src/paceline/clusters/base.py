"""All that the rest of Paceline knows of a cluster. `registry.py` finds the one that a spec names."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from paceline.agent.protocol import Command, Event
from paceline.clusters.timetable import Timetable
from paceline.records.diagnosis import Diagnosis
from paceline.records.progress import QUIET, Progress
from paceline.records.run import Job


@dataclass(frozen=True)
class Lease:
    """Nodes that this process may launch on."""

    # By the nodes' numbers.
    hosts: tuple[str, ...]
    # Where ranks reach node 0.
    coordinator_host: str
    # When the nodes are taken back, on the monotonic clock. It may be infinite.
    deadline: float
    # The id of the scheduler's job that holds them.
    job: str | None = None
    # The nodes' folder for what is sent to them, if they share no files with this machine.
    scratch: str | None = None
    # What the result must say of how they were had.
    notes: tuple[str, ...] = ()


class SentFile(NamedTuple):
    """A file of this machine, as it was when it was listed. `name` is the start of its SHA-256."""

    name: str
    path: str
    size: int
    modified_ns: int
    mode: int


class Allocation(Protocol):
    """A connection to one agent on each leased node. Nodes are numbered from 0."""

    def send(self, node: int, command: Command) -> None: ...

    def receive(self, timeout: float) -> Event | None:
        """Return the next event of any agent, or None if there was none in time. A lost agent is an `error` event."""

    def diagnose(self, node: int) -> Diagnosis | None:
        """Return what the cluster knows of a failure on this node, such as an eviction."""

    def image_id(self) -> str | None:
        """Return what the cluster says that the agents run in, if it started an image for them."""


class FileAllocation(Allocation, Protocol):
    """A connection to nodes that share no files with this machine."""

    def send_files(self, node: int, files: Iterable[SentFile]) -> None:
        """Have a node store these files before it gets any later command. They are read in the background."""


@dataclass(frozen=True)
class JobState:
    """What a scheduler says of a job. One that is `ending` does no more work, but may still hold its nodes."""

    id: str
    phase: Literal["queued", "running", "ending", "ended"]
    # Why it waits, where it runs, or the scheduler's word for its end.
    detail: str
    # A sentence on why it ended early, if the scheduler knows.
    explanation: str = ""
    # Whether its own program failed, so that its log may say more.
    failed: bool = False
    # The node that ran the job's controller, if the scheduler has lost it.
    lost_host: str | None = None

    @property
    def active(self) -> bool:
        return self.phase in ("queued", "running")


class Scheduler(Protocol):
    """Queues for nodes in a named job, which any other process can find and end."""

    # As users know it.
    name: str

    def request(self) -> list[str]:
        """Return what a job asks for, in the scheduler's own words."""

    def state(self, job: Job) -> JobState | None:
        """Return the state of the latest job of this name, or None once it has been forgotten."""

    def cancel(self, job: Job) -> None:
        """End every job of this name, and wait a moment for the nodes to be free."""


@runtime_checkable
class BatchScheduler(Scheduler, Protocol):
    """A scheduler whose job runs the controller, on its first node."""

    # The hosts that its jobs stay off, and how many times a run may add bad ones and be submitted again.
    excluded: Sequence[str]
    max_replacements: int

    def check(self) -> None:
        """Raise InputError if such a job would never start."""

    def await_end(self, job: Job) -> JobState | None:
        """Give a job that is ending a moment to free its nodes, and return its state."""

    def submit(self, argv: Sequence[str], *, name: str, log: Path, env: Mapping[str, str]) -> str:
        """Have a new job's first node run `argv`, in this environment plus `env`. Returns the job's id."""

    def excluding(self, hosts: Sequence[str], timetable: Timetable) -> "BatchScheduler":
        """Return a scheduler whose jobs stay off these hosts too, and have these time limits."""

    def own_nodes(self) -> str:
        """Name the nodes of the job that this process is in."""


@runtime_checkable
class NodeScheduler(Scheduler, Protocol):
    """A scheduler whose job only holds nodes, for a controller that stays on this machine."""

    def place(self) -> dict[str, str]:
        """Say where a new job would be, so that it is found whatever the user's settings are by then."""

    def lease(self, job: Job, progress: Progress) -> AbstractContextManager[Lease]:
        """Create this job, wait for its nodes and hold them."""


class Cluster(Protocol):
    """A place to run, as a spec's `cluster` section describes it."""

    @property
    def scheduler(self) -> Scheduler | None: ...

    @property
    def remote(self) -> bool:
        """Whether the nodes are not this machine. They are then ours alone, and may lack what this one has."""

    @property
    def needs_job(self) -> bool:
        """Whether nodes must be queued for, as this process holds none."""

    def check(self, *, detach: bool = False) -> None:
        """Raise InputError if the nodes can never be had or, with `detach`, if no job can be left to run."""

    def lease(self, progress: Progress = QUIET) -> AbstractContextManager[Lease]:
        """Hold the nodes. Those that this process has already are given at once, and others are waited for."""

    def agent_commands(self, lease: Lease, agent: Path) -> list[list[str]]:
        """Return the commands that `agents` runs: one for all nodes, or one for each. Nothing is contacted."""

    def agents(self, lease: Lease, agent: Path, image: str | None) -> AbstractContextManager[Allocation]:
        """Run the program `agent` on each node. On leaving, no process of it is left.

        A cluster that starts images itself runs it in `image`, and may be asked again with another.
        """
