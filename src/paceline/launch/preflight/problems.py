"""Works out what is wrong with which node from what they report. Nothing here talks to a node."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paceline.agent.node import SurveyReply
from paceline.records.evidence import Node

_GIB = 2**30
# NCCL and RCCL keep their buffers in /dev/shm. A run folder that fills up loses its logs.
_ENOUGH_BYTES = _GIB
_PLACES = {"shm": "/dev/shm", "temporary": "its temporary folder", "work": "the run folder"}
_LIMITS = {"nofile": "open files", "nproc": "processes", "memlock": "locked memory", "stack": "stack size"}


class NodeProblem(NamedTuple):
    text: str
    fatal: bool = True


def describe_survey(machine: Node, survey: SurveyReply) -> str:
    free = {name: f"{size / _GIB:.0f} GiB" for name, size in survey["free_bytes"].items()}
    return (
        f"{gpu_tally(machine)}, {machine.cores} cores, nofile {_limit(survey['limits']['nofile'][1])}, "
        f"memlock {_limit(survey['limits']['memlock'][0])}, /dev/shm {free['shm']}, disk {free['temporary']}"
    )


def gpu_tally(machine: Node) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(g.name for g in machine.gpus).items()) or "no GPU"


def gpu_mismatches(machines: Sequence[Node], wanted: int | None) -> Iterator[tuple[int, NodeProblem]]:
    """Find the nodes whose GPUs are not like the rest's: tuning and batch sizes are chosen once for all nodes."""
    tallies = Counter(map(gpu_tally, machines))
    # A GPU may go missing, but never appears.
    usual = max(machines, key=lambda each: (bool(each.gpus), tallies[gpu_tally(each)], len(each.gpus)))
    for node, machine in enumerate(machines):
        if wanted and not usual.gpus:
            yield (
                node,
                NodeProblem(
                    f"cluster.gpus is {wanted}, but neither nvidia-smi nor /sys/class/kfd shows one", fatal=False
                ),
            )
        elif len(machine.gpus) < (wanted or 0):
            yield node, NodeProblem(f"it has {gpu_tally(machine)}, and cluster.gpus is {wanted}")
        elif gpu_tally(machine) != gpu_tally(usual):
            yield node, NodeProblem(f"it has {gpu_tally(machine)}, and {usual.host} has {gpu_tally(usual)}")


def resource_shortages(machine: Node, survey: SurveyReply, *, exclusive: bool) -> Iterator[NodeProblem]:
    """Find busy GPUs and full disks. They are fatal only on a node that should be ours alone."""
    if busy := survey["busy_gpus"]:
        held = ", ".join(f"{size / _GIB:.1f} GiB of GPU {index}" for index, size in busy)
        # A workstation's GPU also draws its desktop.
        yield NodeProblem(f"another process holds {held}", fatal=exclusive)
    for place, free in survey["free_bytes"].items():
        needed = place != "shm" or len(machine.gpus) > 1
        if needed and free < _ENOUGH_BYTES:
            yield NodeProblem(f"{_PLACES[place]} has only {free >> 20} MiB free", fatal=exclusive)


def low_limits(survey: SurveyReply, wanted: Mapping[Any, int], *, together: bool) -> Iterator[NodeProblem]:
    """Find resource limits that are too low. Soft limits are raised for the ranks, so only the hard ones can be."""
    for name, least in wanted.items():
        if 0 <= (hard := survey["limits"][name][1]) < least:
            yield NodeProblem(
                f"its hard limit on {_LIMITS[name]} is {hard}, and the workload needs {name}={least}. "
                f"Raise it in limits.conf, or with Limit{name.upper()} in slurmd's unit"
            )
    if together and survey["rdma"] and "memlock" not in wanted and (soft := survey["limits"]["memlock"][0]) >= 0:
        yield NodeProblem(
            f"locked memory is limited to {soft} bytes, and RDMA may need 'ulimit -l unlimited'", fatal=False
        )


def peers_of(node: int, nodes: Sequence[int]) -> list[int]:
    """Choose whom a node connects to: the coordinator's node and the next few.

    That is every pair of a small cluster, and linear work in a large one.
    """
    at = nodes.index(node)
    return sorted({nodes[0], *(nodes[(at + step) % len(nodes)] for step in range(1, 8))} - {node})


def unreachable_nodes(
    unreached: Mapping[tuple[int, int], str], hosts: Sequence[str]
) -> Iterator[tuple[int, NodeProblem]]:
    """Find the fewest nodes that explain the failed calls, each a (caller, called). A tie goes against the called."""
    calls = dict(unreached)
    while calls:
        ends = Counter([called for _, called in calls] + [caller for caller, _ in calls])
        [(node, _)] = ends.most_common(1)
        own = {call: calls.pop(call) for call in list(calls) if node in call}
        others = sorted({end for call in own for end in call} - {node})
        names = ", ".join(hosts[other] for other in others[:4]) + (" and others" if others[4:] else "")
        yield node, NodeProblem(f"no connection between it and {names}: {next(iter(own.values()))}")


def _limit(value: int) -> str:
    return "unlimited" if value < 0 else str(value)
