"""Choosing a pipeline's meshes, its schedule, and the parts in each stage."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from paceline.pipeline.arrays import CrossMeshSum, mesh_of
from paceline.pipeline.parts import Parts
from paceline.pipeline.schedules import PipelineError, Schedule, make_schedule, stages_per_rank
from paceline.pipeline.simulator import Cost, balance, choose
from paceline.pipeline.timing import time_parts

# About what it takes to start a program, or to hand its result to another rank.
_OVERHEAD_SECONDS = 2e-4


def find_meshes(given: Sequence[Mesh] | int | None, schedule: Schedule | str, parts: int) -> Sequence[Mesh]:
    """One mesh for each rank: by default as many as there are stages for, with equal shares of the devices."""
    devices = np.array(jax.devices())
    if given is None and isinstance(schedule, Schedule):
        given = len(schedule.orders)
    elif given is None:
        given = min(parts, len(devices)) if schedule == "auto" else max(1, parts // stages_per_rank(str(schedule)))
    if isinstance(given, int):
        if given < 1 or len(devices) % given:
            noun = "devices" if len(devices) > 1 else "device"
            raise PipelineError(
                f"{given} ranks cannot share {len(devices)} {noun} evenly. Give meshes "
                f"another number, or try it on the CPU with JAX_NUM_CPU_DEVICES={max(1, given)}."
            )
        return [mesh_of(share, ("data",)) for share in np.split(devices, given)]
    used = [device for mesh in given for device in mesh.devices.flat]
    if len(set(used)) < len(used) or len({tuple(mesh.shape.items()) for mesh in given}) != 1:
        raise PipelineError("The meshes overlap, or differ in shape. Give each rank its own devices, on the same axes.")
    if idle := {device.process_index for device in devices} - {device.process_index for device in used}:
        raise PipelineError(f"Process {min(idle)} has no device in any mesh. Give it some, or start fewer processes.")
    return [mesh_of(mesh.devices, mesh.axis_names) for mesh in given]


def plan(
    parts: Parts,
    meshes: Sequence[Mesh],
    schedule: Schedule | str,
    microbatches: int,
    split: Sequence[int] | None,
    max_activations: float | None,
) -> tuple[Schedule, tuple[int, ...]]:
    """The checked schedule, and how many parts each stage has. For `auto`, the parts are timed to choose both."""
    if schedule == "auto" and split is None and len(meshes) <= len(parts):
        own = [rank for rank, mesh in enumerate(meshes) if mesh.local_devices]
        timed = np.array(time_parts(parts, meshes[own[0]]))
        # All processes must come to the same choice, so all take the same mean.
        means = CrossMeshSum(meshes).of_host(dict.fromkeys(own, timed / len(meshes)))
        costs = [Cost(*row) for row in means.tolist()]
        return choose(costs, len(meshes), microbatches, overhead=_OVERHEAD_SECONDS, max_activations=max_activations)
    if schedule == "auto":
        raise PipelineError(f"'auto' picks the split, and needs {len(meshes)} stages or more. Give no split.")
    if isinstance(schedule, str):
        schedule = make_schedule(schedule, len(meshes), microbatches)
    stages = len(schedule.ranks)
    if (len(schedule.orders), schedule.microbatches) != (len(meshes), microbatches):
        raise PipelineError(
            f"The schedule is for {len(schedule.orders)} ranks and {schedule.microbatches} microbatches, and there "
            f"are {len(meshes)} meshes and {microbatches} microbatches. Make them agree."
        )
    if stages > len(parts):
        raise PipelineError(
            f"{schedule.name} on {len(meshes)} ranks needs {stages} stages, and there are {len(parts)}. "
            "Cut the model finer, or use fewer ranks."
        )
    split = tuple(split or balance([1] * len(parts), stages))
    if len(split) != stages or sum(split) != len(parts) or min(split) < 1:
        raise PipelineError(f"split is {list(split)}. It needs {stages} numbers above 0 that add up to {len(parts)}.")
    return schedule, split
