"""What an experiment would do, found without building or training anything, and without asking a node."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue

from paceline.agent.masking import Masker
from paceline.clusters.base import Cluster, Lease
from paceline.clusters.registry import cluster_of
from paceline.containers.host import ASSUMED_HOST, ASSUMED_HOST_NOTE
from paceline.frameworks.registry import framework
from paceline.launch.assumed_gpus import assumed_gpus
from paceline.launch.commands import RankCommand, rank_commands
from paceline.launch.plan import ArmPlan, placement, plan_arms, plan_rank, switches_images
from paceline.launch.ranks.slot import RankSlot
from paceline.launch.sending.project import with_import_roots
from paceline.records.base import Arm, Record, Say
from paceline.records.evidence import Gpu, Node
from paceline.records.run import ARMS_OF, RunKind
from paceline.records.stack import PreparedStack, Source
from paceline.spec.model import Spec
from paceline.stacks.on_nodes.start import with_pod_images
from paceline.stacks.prepare import prepare_arms
from paceline.stacks.sources.freeze import describe_source, source_notes
from paceline.stacks.sources.project import open_project
from paceline.stacks.sources.working_tree import WorkingTree
from paceline.stacks.swap import describe_swap
from paceline.store.folder import DEFAULT_PARENT, RunFolder

_PORT = 29500


class ArmPreview(Record, frozen=True):
    # Of rank 0, before any container wraps it.
    command: tuple[str, ...]
    stack: PreparedStack
    swaps: tuple[str, ...]
    ranks: tuple[RankCommand, ...] = ()


class Preview(Record, frozen=True):
    spec: dict[str, JsonValue]
    turns: bool
    arms: dict[Arm, ArmPreview]
    # What a new job would ask for: of Slurm, and of any scheduler in its own words.
    sbatch: tuple[str, ...] = ()
    request: tuple[str, ...] = ()
    # The commands that start the agents: one for all nodes, or one for each.
    agents: tuple[tuple[str, ...], ...] = ()
    # Of each node.
    gpus: tuple[Gpu, ...] = ()
    # What only the real nodes can tell.
    assumptions: tuple[str, ...] = ()
    # What the arms' sources are, and what is not isolated.
    notes: tuple[str, ...] = ()


def preview(spec: Spec, kind: RunKind, say: Say, *, gpu: str | None, out: Path | None, ranks: Sequence[int]) -> Preview:
    """Plan these ranks of a spec that has been validated, as a launch would. `gpu` is the name of the nodes' GPUs."""
    cluster, folder = cluster_of(with_pod_images(spec)), RunFolder((out or DEFAULT_PARENT / "RUN").absolute())
    gpus, about_gpus = assumed_gpus(spec, gpu, remote=cluster.remote)
    sources = _sources(spec, ARMS_OF[kind]) if spec.private_folders else {}
    stacks = prepare_arms(spec, ARMS_OF[kind], say, dry_run=True)
    stacks = {arm: stack.model_copy(update={"source": sources.get(arm)}) for arm, stack in stacks.items()}
    plans, lease, arms = with_import_roots(plan_arms(spec, stacks, gpus)), _assumed_lease(spec, cluster), {}
    for number, (arm, plan) in enumerate(plans.items(), 1):
        slots = [_slot(spec, f"{number:03}-{arm}", rank, lease, folder, gpus, remote=cluster.remote) for rank in ranks]
        if cluster.remote or gpu:
            slots = [replace(slot, container_host=ASSUMED_HOST) for slot in slots]
        arms[arm] = _arm(plan, slots)
    mask = Masker([*spec.baseline.secrets, *spec.candidate.secrets])
    request = tuple(map(mask, cluster.scheduler.request())) if cluster.scheduler and cluster.needs_job else ()
    agents = cluster.agent_commands(lease, folder.work_folder / "carried" / "paceline" / "agent")
    return Preview(
        spec=spec.model_dump(mode="json"),
        turns=kind == "gate" and spec.gate.turns != "off" and plans["baseline"].hooked and not switches_images(plans),
        arms=arms,
        sbatch=request if cluster.scheduler and cluster.scheduler.name == "Slurm" else (),
        request=request,
        agents=tuple(tuple(map(mask, argv)) for argv in agents),
        gpus=gpus,
        assumptions=(about_gpus, *_assumptions(spec, stacks, out=out, remote=cluster.remote or bool(gpu))),
        notes=tuple(source_notes(spec, sources)) if sources else (),
    )


def preview_sources(spec: Spec) -> list[str]:
    """Say what a gate's arms would run and what is not isolated, for a search, whose own runs are quiet."""
    return list(source_notes(spec, _sources(spec, ARMS_OF["gate"]))) if spec.private_folders else []


def _sources(spec: Spec, arms: Sequence[Arm]) -> dict[Arm, Source]:
    project = open_project(spec, arms)
    uncommitted = len(WorkingTree(project).uncommitted)
    return {arm: describe_source(project, spec, arm, uncommitted) for arm in arms}


def _assumed_lease(spec: Spec, cluster: Cluster) -> Lease:
    hosts = getattr(spec.cluster, "hosts", None) or [f"NODE{node}" for node in range(spec.cluster.nodes)]
    coordinator = hosts[0].rpartition("@")[2] if cluster.remote else "127.0.0.1"
    return Lease(tuple(hosts[: spec.cluster.nodes]), coordinator, math.inf, job="JOB")


def _slot(
    spec: Spec, launch: str, rank: int, lease: Lease, folder: RunFolder, gpus: tuple[Gpu, ...], *, remote: bool
) -> RankSlot:
    host = lease.hosts[rank // spec.cluster.processes]
    sharers = spec.cluster.processes if remote else spec.cluster.ranks
    return RankSlot(
        launch=launch,
        rank=rank,
        machine=Node(host=host, cores=0, available_bytes=0, gpus=gpus),
        agent_folder=Path(tempfile.gettempdir(), "paceline-AGENT"),
        work=folder.work_folder,
        log=folder.log(launch, rank, host),
        coordinator_host=lease.coordinator_host,
        coordinator_port=_PORT,
        share=(rank % sharers, sharers),
    )


def _arm(plan: ArmPlan, slots: Sequence[RankSlot]) -> ArmPreview:
    assert plan.framework.invoke
    launched = plan
    if source := plan.stack.source:
        source = source.model_copy(update={"private": slots[0].work / "private" / plan.arm})
        launched = replace(plan, stack=plan.stack.model_copy(update={"source": source}))
    return ArmPreview(
        command=plan.framework.invoke(plan.workload, placement(plan, slots[0])).argv,
        stack=plan.stack,
        swaps=tuple(line for swap in plan.stack.swaps for line in describe_swap(swap)),
        ranks=tuple(rank_commands([plan_rank(launched, slot, steps=None) for slot in slots])),
    )


def _assumptions(spec: Spec, stacks: Mapping[Arm, PreparedStack], *, out: Path | None, remote: bool) -> Iterator[str]:
    names = "RUN, NODE0, JOB, AGENT" if not out else "NODE0, JOB, AGENT"
    yield f"{names} and port {_PORT} stand for names and a free port that are chosen when it runs."
    if remote and not spec.cluster.starts_images and any(stack.image for stack in stacks.values()):
        yield ASSUMED_HOST_NOTE
    for arm in stacks:
        if (stack := spec.stack(arm)).libraries or (stack.image and stack.packages):
            yield f"The {arm}'s command is shown before its libraries or packages are built into its stack."
    if spec.cluster.ranks > 1 and framework(spec.workload.framework).programs(spec.workload):
        yield "mpirun is Open MPI's or MPICH's. Rank 0 adds the flags for its release, and logs the whole command."
    if not spec.cluster.shares_files:
        yield "The paths are this machine's. On a node, each that was sent there leads into its copy."
