"""What Paceline needs to know about a framework."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from paceline.records.evidence import Gpu
from paceline.records.steps import Size, Step
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Workload

# Where in its placement's output a pipelined launch may leave a PipelineTimeline.
TIMELINE_FILE = "timeline.json"


@dataclass(frozen=True)
class LogFormat:
    """How to read steps from a framework's log.

    `pattern` finds the lines that `parse` needs, anywhere in a line, and travels to the agents as data. Its group
    `step`, where it has one and it took part in the match, is the step's number.

    `parse` gets one process's matching lines in order, without colour codes but with any prefix. It may yield several
    parts of one step: later values fill in what earlier ones left as None.
    """

    name: str
    pattern: str
    parse: Callable[[Iterable[str]], Iterator[Step | Size]]


@dataclass(frozen=True)
class Placement:
    """Where one process of a launch runs. The paths are the same on every node and inside containers."""

    python: str
    cluster: ClusterSpec
    # This node's GPUs.
    gpus: tuple[Gpu, ...]
    rank: int
    coordinator_host: str
    coordinator_port: int
    # Empty at the start of each launch, and removed after the run.
    output: Path
    # The arm's own, kept between its launches.
    compile_cache: Path


@dataclass(frozen=True)
class Invocation:
    """One process's command line. `env` adds to the usual rank variables, and loses to the stack's settings."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)


class OptionError(ValueError):
    """A workload that its framework cannot run. The caller adds the place in the spec."""

    def __init__(self, message: str, *, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


def _accept(workload: Workload, cluster: ClusterSpec) -> None:
    """Accept any workload, for frameworks that check their own options when they start."""


def _unchanged(workload: Workload, folder: Path) -> Workload:
    return workload


def _unknown(workload: Workload) -> None:
    return None


@dataclass(frozen=True)
class Framework:
    """How to check, launch and read one kind of training program. Only `name` and `formats` are required."""

    name: str
    # Empty means that any known format is accepted.
    formats: tuple[LogFormat, ...]
    # None for a framework whose logs can be read but which cannot be launched.
    invoke: Callable[[Workload, Placement], Invocation] | None = None
    # Raises OptionError.
    check: Callable[[Workload, ClusterSpec], None] = _accept
    # Makes the paths among its options absolute, for the functions here that read them.
    anchor: Callable[[Workload, Path], Workload] = _unchanged
    # Whether it runs the code that Paceline carries to the nodes.
    carried: bool = False
    # Whether it is written in JAX and every process logs every step, so that it can take turns.
    hook: bool = False
    # Added to a stack's `packages` unless named there. "NAME --no-deps" installs it alone.
    requires: tuple[str, ...] = ()
    # How many steps a complete launch logs.
    expected_steps: Callable[[Workload], int | None] = _unknown
    # Paceline's own count for forward and backward, without rematerialisation.
    flops_per_token: Callable[[Workload], float | None] = _unknown
    # Options that leave the data, the weights and the precision alone: arms that differ only in these
    # must do the same work and reach the same loss.
    neutral_options: frozenset[str] = frozenset()
    # Options that pause between steps or write outside the run. A gate refuses them, and a run is given time.
    solo_options: frozenset[str] = frozenset()
