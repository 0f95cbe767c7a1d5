"""The Pipeline class, which plans a model's stages and runs its training steps."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from paceline.pipeline import optimizers
from paceline.pipeline.arrays import CrossMeshSum, Tree, is_addressable, placeholder, put, sharding, struct
from paceline.pipeline.executor import StepExecutor, plan_dispatches
from paceline.pipeline.parts import Loss, Part, Parts, describe, shapes
from paceline.pipeline.planning import find_meshes, plan
from paceline.pipeline.processes import check_jax_version
from paceline.pipeline.schedules import WEIGHTS, PipelineError, Schedule
from paceline.pipeline.simulator import Cost, Timeline, simulate, stage_slices
from paceline.pipeline.ties import Ties
from paceline.pipeline.timing import AsyncTimer, SerialTimer, measured_spans


class Timelines(NamedTuple):
    """One step's timeline, as it ran and as simulated from each stage's own times."""

    measured: Timeline
    predicted: Timeline


class Pipeline:
    """A model whose stages run on their own meshes, over microbatches in a schedule's order.

    Each of `stages` is a function `(params, x) -> y`, and `loss(y, targets)` gives a microbatch's mean. `params`, one
    tree for each stage, and `example`, a batch's `(inputs, targets)`, are read for their shapes. With several
    processes, all make the same calls with the same batches. docs/pipelines.md has the options.
    """

    def __init__(
        self,
        stages: Sequence[Part],
        loss: Loss,
        params: Sequence[Tree],
        example: tuple[Tree, Tree],
        *,
        microbatches: int,
        schedule: Schedule | str = "1f1b",
        meshes: Sequence[Mesh] | int | None = None,
        specs: Sequence[Tree] | None = None,
        batch_axes: Sequence[str] = ("data", "fsdp"),
        split: Sequence[int] | None = None,
        tied: Sequence[Sequence[str]] = (),
        max_activations: float | None = None,
    ) -> None:
        check_jax_version()
        if microbatches < 1:
            raise PipelineError(f"microbatches is {microbatches}. Give 1 or more.")
        self._meshes = find_meshes(meshes, schedule, len(stages))
        parts = Parts(stages, loss, params, example, microbatches=microbatches, specs=specs, batch_axes=batch_axes)
        self.schedule, self.split = plan(parts, self._meshes, schedule, microbatches, split, max_activations)
        self._batch, self._dispatches = parts.batch, plan_dispatches(self.schedule)
        self._cuts = stage_slices(self.split)
        deferring = {op.stage for op in self.schedule.sequence if op.kind == WEIGHTS}
        self._stages = [
            parts.stage(range(cut.start, cut.stop), self._meshes[rank], split=number in deferring)
            for number, (cut, rank) in enumerate(zip(self._cuts, self.schedule.ranks, strict=True))
        ]
        # This process's stages, with their ranks.
        self._local = {n: rank for n, rank in enumerate(self.schedule.ranks) if self._meshes[rank].local_devices}
        self.layout: list[Tree] = [part for stage in self._stages for part in stage.params]
        self._ties, self._cross_mesh_sum = Ties(tied, self.layout), CrossMeshSum(self._meshes)
        self._programs: dict[Any, Any] = {}
        # Connect now: later the processes may be minutes of compiling apart.
        self._sum_over_ranks(np.zeros(2))

    def place(self, params: Sequence[Tree]) -> list[Tree]:
        """Put each stage's parameters on its mesh. Another process's stage may be given as shapes alone."""
        unplaced = jax.tree.map(lambda leaf: struct(leaf.shape, leaf.dtype), self.layout)
        if shapes(list(params)) != shapes(unplaced):
            raise PipelineError(f"params are {describe(params)}, and the pipeline is for {describe(self.layout)}.")
        copies, (structs, structure) = self._ties.copies, jax.tree.flatten(self.layout)
        given = enumerate(zip(jax.tree.leaves(list(params)), structs, strict=True))
        leaves = [leaf if at in copies else put(leaf, like) for at, (leaf, like) in given]
        self._ties.broadcast(leaves)
        return list(jax.tree.unflatten(structure, leaves))

    def value_and_grad(self, params: Sequence[Tree], inputs: Tree, targets: Tree) -> tuple[Array, list[Tree]]:
        """The batch's mean loss, and gradients laid out like `params`. Neither is waited for."""
        sums, gradients = self._gradients(params, inputs, targets)
        return self._loss(sums), gradients

    def init(self, optimizer: Any, params: Sequence[Tree]) -> list[Tree]:
        """An Optax optimizer's state for each stage."""
        return [optimizers.init_state(optimizer, own, mesh) for own, mesh in zip(params, self.meshes, strict=True)]

    def step(
        self,
        optimizer: Any,
        params: Sequence[Tree],
        state: Sequence[Tree],
        inputs: Tree,
        targets: Tree,
        *,
        clip: float | None = None,
    ) -> tuple[list[Tree], list[Tree], Array]:
        """Return new params and state, which replace the given ones, and the loss. `clip` bounds the global norm."""
        sums, gradients = self._gradients(params, inputs, targets)
        params, state = list(params), list(state)
        for number, rank in self._local.items():
            cut = self._cuts[number]
            if (key := (number, optimizer, clip)) not in self._programs:
                self._programs[key] = optimizers.update_program(optimizer, clip, params[cut], state[cut])
            params[cut], state[cut] = self._programs[key](params[cut], state[cut], gradients[cut], sums[rank])
        return params, state, self._loss(sums)

    def timelines(self, params: Sequence[Tree], inputs: Tree, targets: Tree) -> Timelines:
        """Run the schedule twice without an update: an op at a time for the simulator, then as it is."""
        self._run(params, inputs, targets, serial := SerialTimer())
        held = [stage.activation_bytes if number in self._local else 0 for number, stage in enumerate(self._stages)]
        table = np.column_stack([serial.costs(len(self._stages)), held])
        costs = self._sum_over_ranks(table, self.schedule.ranks)
        predicted = simulate(self.schedule, [Cost(*row) for row in costs.tolist()])
        # The sum above has just brought the processes together, so their clocks start alike.
        self._run(params, inputs, targets, timer := AsyncTimer(self.schedule))
        owners = [self.schedule.ranks[dispatch.ops[0].stage] for dispatch in self._dispatches]
        times = self._sum_over_ranks(timer.times(self._dispatches), owners)
        spans = sorted(measured_spans(self.schedule, self._dispatches, times), key=lambda span: span.start)
        return Timelines(Timeline(tuple(spans), predicted.peak_activations), predicted)

    @property
    def meshes(self) -> list[Mesh]:
        """The mesh of each of the given stages."""
        return [stage.mesh for stage in self._stages for _ in stage.params]

    def _run(self, params: Sequence[Tree], inputs: Tree, targets: Tree, *observer: Any) -> StepExecutor:
        batch = (inputs, targets)
        if jax.tree.map(np.shape, batch) != jax.tree.map(lambda leaf: leaf.shape, self._batch):
            raise PipelineError(f"The batch is {describe(shapes(batch))}, and the example was {describe(self._batch)}.")
        executor = StepExecutor(self._stages, {number: params[self._cuts[number]] for number in self._local})
        first = self._microbatches(inputs, self._stages[0].x)
        last = self._microbatches(targets, self._stages[-1].targets)
        executor.run(self._dispatches, first, last, *observer)
        return executor

    def _microbatches(self, batch: Tree, like: Tree) -> list[list[Array]]:
        """Split a batch into each microbatch's leaves, placed like `like`. Empty if that is another process's."""
        structs, count = jax.tree.leaves(like), self.schedule.microbatches
        if not structs or not is_addressable(structs[0]):
            return []
        if (key := tuple(structs)) not in self._programs:
            places = [[each.sharding for each in structs]] * count
            self._programs[key] = jax.jit(partial(_unstack, count), out_shardings=places)
        stacked = []
        for leaf, each in zip(jax.tree.leaves(batch), structs, strict=True):
            where = sharding(each.sharding.mesh, None, *each.sharding.spec)
            stacked.append(put(leaf.reshape(count, *each.shape), struct((count, *each.shape), each.dtype, where)))
        return list(self._programs[key](stacked))

    def _gradients(self, params: Sequence[Tree], inputs: Tree, targets: Tree) -> tuple[dict[int, Array], list[Tree]]:
        """Run the schedule. Returns each local rank's vector of the loss and the squared norm, and the gradients."""
        executor = self._run(params, inputs, targets)
        leaves: list[Array] = []
        places = []
        for number, stage in enumerate(self._stages):
            structs = jax.tree.leaves(stage.params)
            wide = (struct(each.shape, jnp.promote_types(each.dtype, "float32"), each.sharding) for each in structs)
            places.append(range(len(leaves), len(leaves) + len(structs)))
            leaves += executor.gradients[number] if number in self._local else map(placeholder, wide)
        self._ties.sum_gradients(leaves)
        vectors, copies = {}, self._ties.copies
        for rank in set(self._local.values()):
            once = [leaves[at] for n in self._local if self._local[n] == rank for at in places[n] if at not in copies]
            losses = executor.losses if rank == self.schedule.ranks[-1] else []
            vectors[rank] = optimizers.loss_and_norm_program(self._meshes[rank])(losses, once)
        return self._cross_mesh_sum(vectors), list(jax.tree.unflatten(jax.tree.structure(self.layout), leaves))

    def _loss(self, sums: dict[int, Array]) -> Array:
        return optimizers.first_element(sums[min(sums)].addressable_data(0))  # type: ignore[no-any-return]

    def _sum_over_ranks(self, table: Any, owners: Sequence[int] = ()) -> Any:
        """Combine the ranks' tables, taking each row from the rank that `owners` names."""
        owned = {rank: np.equal(owners, rank)[:, None] if owners else 1 for rank in self._local.values()}
        return self._cross_mesh_sum.of_host({rank: table * rows for rank, rows in owned.items()})


def _unstack(count: int, leaves: list[Array]) -> list[list[Array]]:
    return [[leaf[microbatch] for leaf in leaves] for microbatch in range(count)]
