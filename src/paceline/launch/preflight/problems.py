"""Works out what is wrong with which node from what they report. Nothing here talks to a node."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paceline.agent.node import SurveyReply
from paceline.records.evidence import Gpu, Node
from paceline.spec.gpus import meant_for_cpu
from paceline.spec.model import Spec

_GIB = 2**30
# NCCL and RCCL keep their buffers in /dev/shm. A run folder that fills up loses its logs.
_ENOUGH_BYTES = _GIB
_PLACES = {"shm": "/dev/shm", "temporary": "its temporary folder", "work": "the folder that it works in"}
_LIMITS = {"nofile": "open files", "nproc": "processes", "memlock": "locked memory", "stack": "stack size"}
_USE_CPU = "set JAX_PLATFORMS=cpu in baseline.env if the CPU is meant"


class NodeProblem(NamedTuple):
    text: str
    fatal: bool = True


def describe_survey(machine: Node, survey: SurveyReply) -> str:
    free = {name: f"{size / _GIB:.0f} GiB" for name, size in survey["free_bytes"].items()}
    return (
        f"{gpu_tally(machine.gpus)}, {machine.cores} cores, nofile {_limit(survey['limits']['nofile'][1])}, "
        f"memlock {_limit(survey['limits']['memlock'][0])}, /dev/shm {free['shm']}, disk {free['temporary']}"
    )


def gpu_tally(gpus: Sequence[Gpu]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(g.name for g in gpus).items()) or "no GPU"


def gpu_problems(
    machines: Sequence[Node], surveys: Mapping[int, SurveyReply], spec: Spec
) -> Iterator[tuple[int, NodeProblem]]:
    """Find the surveyed nodes that lack GPUs, or whose GPUs are unlike the rest's: tuning is chosen once for all."""
    tallies = {node: gpu_tally(machines[node].gpus) for node in sorted(surveys)}
    counts = Counter(tallies.values())
    # A GPU may go missing, but never appears.
    usual = max(tallies, key=lambda n: (bool(machines[n].gpus), counts[tallies[n]], len(machines[n].gpus)), default=0)
    for node, tally in tallies.items():
        error, hidden_by = surveys[node]["gpu_error"], surveys[node]["gpus_hidden_by"]
        if problem := missing_gpus(machines[node].gpus, spec, error=error, hidden_by=hidden_by):
            yield node, problem
        elif tally != tallies[usual]:
            yield node, NodeProblem(f"it has {tally}, and {machines[usual].host} has {tallies[usual]}")


def missing_gpus(gpus: Sequence[Gpu], spec: Spec, *, error: str | None, hidden_by: str) -> NodeProblem | None:
    """Say why a node does not have the GPUs that the spec needs, if it does not."""
    wanted, on_cpu = spec.cluster.gpus, meant_for_cpu(spec)
    has = f"it has {gpu_tally(gpus)}" + (f" under {hidden_by}" if hidden_by else "")
    if error and on_cpu and not wanted:
        return NodeProblem(error, fatal=False)
    if error:
        return NodeProblem(f"{error}. Mend its GPU driver" + ("" if wanted else f", or {_USE_CPU}"))
    if hidden_by and not gpus and (wanted or not on_cpu):
        return NodeProblem(f"{hidden_by} hides all of its GPUs. Unset that" + ("" if wanted else f", or {_USE_CPU}"))
    if wanted and len(gpus) < wanted:
        fewer = f"set it to {len(gpus)}" if gpus else f"set it to null and {_USE_CPU}"
        return NodeProblem(f"{has}, and cluster.gpus is {wanted}. Use nodes with so many, or {fewer}")
    if spec.workload.gpus and not (gpus or on_cpu):
        return NodeProblem(f"{has}, and {spec.workload.name} is made for GPUs. Use nodes with some, or {_USE_CPU}")
    return None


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
                f"{_how_to_raise(name)}"
            )
    if together and survey["rdma"] and "memlock" not in wanted and (soft := survey["limits"]["memlock"][0]) >= 0:
        limited = f"locked memory is limited to {soft} bytes, and RDMA may need it unlimited"
        yield NodeProblem(f"{limited}. {_how_to_raise('memlock')}", fatal=False)


def _how_to_raise(limit: str) -> str:
    # A pod has no setting for it, and inherits the container runtime's.
    return (
        f"Raise it on the node: in limits.conf for a login, or with Limit{limit.upper()} in the unit of the service "
        "that starts jobs or pods"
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
