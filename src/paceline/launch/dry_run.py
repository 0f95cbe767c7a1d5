"""What an experiment would do, found without building or training anything."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import JsonValue

from paceline.agent.node import find_gpus
from paceline.clusters.registry import cluster_of
from paceline.launch.plan import ArmPlan, placement, plan_arms
from paceline.launch.ranks.slot import RankSlot
from paceline.records.base import Arm, Record, Say
from paceline.records.evidence import Gpu, Node
from paceline.records.run import ARMS_OF, RunKind
from paceline.records.stack import PreparedStack, Source
from paceline.spec.model import Spec
from paceline.stacks.prepare import prepare_arms
from paceline.stacks.sources.freeze import describe_source, source_notes
from paceline.stacks.sources.project import open_project
from paceline.stacks.sources.working_tree import WorkingTree
from paceline.stacks.swap import describe_swap


class ArmPreview(Record, frozen=True):
    # Of rank 0, before any container wraps it.
    command: tuple[str, ...]
    stack: PreparedStack
    swaps: tuple[str, ...]


class Preview(Record, frozen=True):
    spec: dict[str, JsonValue]
    turns: bool
    arms: dict[Arm, ArmPreview]
    # What a new job would ask for.
    sbatch: tuple[str, ...] = ()
    # What the arms' sources are, and what is not isolated.
    notes: tuple[str, ...] = ()


def preview(spec: Spec, kind: RunKind, say: Say) -> Preview:
    """Plan a spec that has been validated. Tuning and per-GPU options are shown for this machine's GPUs."""
    sources = _sources(spec, ARMS_OF[kind]) if spec.private_folders else {}
    stacks = prepare_arms(spec, ARMS_OF[kind], say, dry_run=True)
    stacks = {arm: stack.model_copy(update={"source": sources.get(arm)}) for arm, stack in stacks.items()}
    gpus = tuple(map(Gpu.model_validate, find_gpus()))
    plans, cluster = plan_arms(spec, stacks, gpus), cluster_of(spec)
    return Preview(
        spec=spec.model_dump(mode="json"),
        turns=kind == "gate" and spec.gate.turns != "off" and plans["baseline"].hooked,
        arms={arm: _arm(plan, gpus) for arm, plan in plans.items()},
        sbatch=tuple(cluster.scheduler.request()) if cluster.scheduler and cluster.needs_job else (),
        notes=tuple(source_notes(spec, sources)) if sources else (),
    )


def preview_sources(spec: Spec) -> list[str]:
    """Say what a gate's arms would run and what is not isolated, for a search, whose own runs are quiet."""
    return list(source_notes(spec, _sources(spec, ARMS_OF["gate"]))) if spec.private_folders else []


def _sources(spec: Spec, arms: Sequence[Arm]) -> dict[Arm, Source]:
    project = open_project(spec, arms)
    uncommitted = len(WorkingTree(project).uncommitted)
    return {arm: describe_source(project, spec, arm, uncommitted) for arm in arms}


def _arm(plan: ArmPlan, gpus: tuple[Gpu, ...]) -> ArmPreview:
    assert plan.framework.invoke
    node = Node(host="NODE", cores=0, available_bytes=0, gpus=gpus)
    slot = RankSlot(plan.arm, 0, node, Path("AGENT"), Path("WORK"), Path("LOG"), "NODE", 0)
    return ArmPreview(
        command=plan.framework.invoke(plan.workload, placement(plan, slot)).argv,
        stack=plan.stack,
        swaps=tuple(line for swap in plan.stack.swaps for line in describe_swap(swap)),
    )
