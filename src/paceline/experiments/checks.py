"""What can be refused before anything is built or allocated."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from paceline.clusters.foreign import this_task
from paceline.clusters.slurm.queue import held_nodes, surrounding_job
from paceline.clusters.slurm.request import check_request
from paceline.clusters.timetable import Timetable
from paceline.containers.mounts import parse_mounts
from paceline.frameworks.base import Framework, OptionError
from paceline.frameworks.registry import framework as framework_named
from paceline.records.base import ARMS, Arm
from paceline.records.errors import InputError
from paceline.records.evidence import Gpu
from paceline.spec.load import Loaded
from paceline.spec.model import Spec
from paceline.spec.units import format_duration
from paceline.spec.workload import Workload
from paceline.stacks.settings import check_stack
from paceline.stacks.tuning import load_profile

Kind = Literal["gate", "run", "profile"]
ARMS_OF: dict[Kind, tuple[Arm, ...]] = {"gate": ARMS, "run": ("baseline",), "profile": ARMS}


def needs_job(spec: Spec) -> bool:
    return spec.cluster.kind == "slurm" and not surrounding_job()


def timetable_of(spec: Spec) -> Timetable:
    return Timetable(spec.gate.budget, spec.cluster.queue_wait)


def arm_workload(spec: Spec, arm: Arm, gpus: Sequence[Gpu]) -> Workload:
    """As it will run. A profile's options win over the workload's, and lose to the arm's."""
    profile = load_profile(spec.stack(arm).tuning, folder=spec.folder)
    options = spec.workload.options | (profile.options if profile else {}) | spec.stack(arm).options
    workload = spec.workload.model_copy(update={"options": options}).on(gpus)
    return framework_named(workload.framework).anchor(workload, spec.folder)


def check_all(loaded: Loaded, kind: Kind) -> None:
    """The spec, with each workload of a suite."""
    if loaded.suite and kind != "gate":
        remedy = "Choose one with --set workload=NAME, or use `paceline gate`."
        raise loaded.document.error(("workload",), f"this takes one workload, not a suite. {remedy}")
    for each in loaded.suite or (loaded,):
        framework = check(each, ARMS_OF[kind])
        if kind == "profile" and not (framework.hook or each.spec.workload.hook):
            remedy = "Add 'hook: true' to a workload that is written in JAX, or give a trace that it wrote."
            raise each.document.error(("workload",), f"a {framework.name} workload cannot be traced. {remedy}")
    if (wait := loaded.spec.cluster.queue_wait) and wait >= (budget := loaded.spec.gate.budget):
        rule = f"this is part of gate.budget ({format_duration(budget)}), and leaves nothing to run in."
        remedy = f"Raise the budget to {format_duration(wait + budget)} or so."
        raise loaded.document.error(("cluster", "queue_wait"), f"{rule} {remedy}")


def check_cluster(spec: Spec, *, detach: bool = False) -> None:
    if detach and not needs_job(spec):
        why = "this is already inside an allocation" if spec.cluster.kind == "slurm" else "the cluster is local"
        raise InputError(f"--detach leaves a new Slurm job to run, and {why}. Leave it out, or use nohup.")
    if sys.platform != "linux":
        raise InputError("Launching needs Linux. The commands that only read files work here.")
    if spec.cluster.kind == "local":
        return
    if not (job := surrounding_job()):
        check_request(spec.cluster, timetable_of(spec))
    elif this_task():
        raise InputError("Paceline starts its own srun. Run it once, from the job's script or shell, without srun.")
    else:
        held_nodes(job, spec.cluster)


def _check_mounted(spec: Spec, arm: Arm, options: Mapping[str, object]) -> None:
    """What a container writes anywhere else is deleted with it."""
    mounts = parse_mounts(spec.stack(arm).mounts, spec.folder)
    shared = [spec.folder, *(mount.target for mount in mounts if not mount.read_only)]
    for name, path in options.items():
        if (
            isinstance(path, str)
            and path.startswith("/")
            and not any(map(Path(os.path.normpath(path)).is_relative_to, shared))
        ):
            raise OptionError(f"{path} is not in the container. Add its folder to 'mounts'.", option=name)


def check(loaded: Loaded, arms: Sequence[Arm]) -> Framework:
    """Refuse what cannot run, at its place in the spec, before anything starts."""
    spec, document = loaded.spec, loaded.document
    workload = spec.workload
    try:
        framework = framework_named(workload.framework)
    except OptionError as error:
        raise document.error(("workload", "framework"), str(error)) from None
    if not framework.invoke:
        raise document.error(("workload", "framework"), "only its logs are known. Run it with 'framework: command'.")
    if spec.cluster.nodes < workload.nodes:
        needs = f"{workload.name} needs {workload.nodes} nodes, and this cluster has {spec.cluster.nodes}."
        raise document.error(("cluster", "nodes"), f"{needs} Set it to {workload.nodes}.")
    if spec.gate.turns == "on" and not (framework.hook or workload.hook):
        remedy = "Use 'turns: auto', or add 'hook: true' to a workload that is written in JAX."
        raise document.error(("gate", "turns"), f"a {framework.name} workload cannot take turns. {remedy}")
    for arm in arms:
        try:
            check_stack(spec.stack(arm), folder=spec.folder)
        except InputError as error:
            raise document.error((arm, getattr(error, "key", "")), str(error)) from None
        try:
            own = arm_workload(spec, arm, ())
            for option in sorted(filter(own.options.get, framework.solo_options)) if len(arms) > 1 else ():
                raise OptionError(
                    "a gate repeats short launches. Leave this out, or use `paceline run`.", option=option
                )
            framework.check(own, spec.cluster)
            if spec.stack(arm).image:
                _check_mounted(spec, arm, {name: own.options.get(name) for name in framework.solo_options})
        except OptionError as error:
            owner = arm if error.option in spec.stack(arm).options else "workload"
            raise document.error((owner, "options", error.option) if error.option else (owner,), str(error)) from None
    return framework
