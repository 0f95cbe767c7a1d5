"""The user's model as a chain of parts, checked before anything is compiled, and grouped into stages."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paceline.pipeline.arrays import Tree, sharding, spec, struct
from paceline.pipeline.schedules import PipelineError
from paceline.pipeline.stage import Stage, has_gradient

Part = Callable[[Tree, Tree], Tree]
Loss = Callable[[Tree, Tree], Array]


def shapes(tree: Tree) -> Tree:
    return jax.eval_shape(lambda same: same, tree)


def describe(tree: Tree) -> str:
    """A tree's first dtypes and shapes, for an error message."""
    leaves = [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree)]
    if len(leaves) > 6:
        leaves[6:] = ["..."]
    return ", ".join(leaves) or "nothing"


class Parts:
    """The functions that the user calls stages, with the shapes of a microbatch between them."""

    def __init__(
        self,
        functions: Sequence[Part],
        loss: Loss,
        params: Sequence[Tree],
        example: tuple[Tree, Tree],
        *,
        microbatches: int,
        specs: Sequence[Tree] | None,
        batch_axes: Sequence[str],
    ) -> None:
        if not functions or not len(functions) == len(params) == len(specs or params):
            counts = f"{len(functions)} stages, {len(params)} params" + (f" and {len(specs)} specs" if specs else "")
            raise PipelineError(f"There are {counts}. Give one of each for every stage; a stage's params may be ().")
        self._functions, self._loss, self._microbatches = functions, loss, microbatches
        self._specs, self._batch_axes = specs or [None] * len(params), batch_axes
        self.params, self.batch = shapes(list(params)), shapes(tuple(example))
        for path, leaf in jax.tree.leaves_with_path(self.params):
            if not has_gradient(leaf):
                raise PipelineError(f"params{jax.tree_util.keystr(path)} is {leaf.dtype}. Close over it instead.")
        sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(self.batch)}
        if len(sizes) != 1 or () in sizes:
            raise PipelineError(f"The batch has {describe(self.batch)}. Give all its arrays the same first dimension.")
        (rows,) = sizes.pop()
        if rows % microbatches or not rows:
            raise PipelineError(f"A batch of {rows} does not split into {microbatches} microbatches. Use a multiple.")
        self._rows = rows // microbatches
        inputs, self._targets = jax.tree.map(lambda leaf: struct((self._rows, *leaf.shape[1:]), leaf.dtype), self.batch)
        # What each part takes, and at the end what the loss does.
        self._x = [inputs]
        for number, function in enumerate(functions):
            self._x.append(self._output_shapes(f"Stage {number}", function, self.params[number], self._x[-1]))
        self._y = self._output_shapes("The loss", loss, self._x[-1], self._targets)
        if getattr(self._y, "shape", None) != () or not has_gradient(self._y):
            raise PipelineError(f"The loss gives {describe(self._y)}. Return one real number, the microbatch's mean.")

    def __len__(self) -> int:
        return len(self._functions)

    def stage(self, numbers: range, mesh: Mesh, *, split: bool) -> Stage:
        """Join consecutive parts into a stage on `mesh`. The last stage takes in the loss."""
        last = numbers.stop == len(self)

        def function(params: Sequence[Tree], x: Tree, targets: Tree) -> Tree:
            for number, own in zip(numbers, params, strict=True):
                x = self._functions[number](own, x)
            return self._loss(x, targets) / self._microbatches if last else x

        return Stage(
            function,
            mesh,
            params=[self._placed_params(number, mesh) for number in numbers],
            x=self._shard_by_batch(self._x[numbers.start], mesh),
            targets=self._shard_by_batch(self._targets, mesh) if last else (),
            y=self._shard_by_batch(self._y if last else self._x[numbers.stop], mesh),
            first=numbers.start == 0,
            last=last,
            split=split,
        )

    def _output_shapes(self, name: str, function: Callable[[Tree, Tree], Tree], *arguments: Tree) -> Tree:
        try:
            return jax.eval_shape(function, *arguments)
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            source = f"stage {len(self._x) - 2}" if len(self._x) > 1 else "a microbatch"
            raise PipelineError(
                f"{name} cannot take {describe(self._x[-1])}, which {source} gives it: {error} Make their shapes meet."
            ) from error

    def _shard_by_batch(self, tree: Tree, mesh: Mesh) -> Tree:
        axes = tuple(axis for axis in self._batch_axes if axis in mesh.axis_names)

        def place(leaf: Any) -> Any:
            where = sharding(mesh, axes) if axes and leaf.shape[:1] == (self._rows,) else sharding(mesh)
            return _placed(leaf, where, "A microbatch")

        return jax.tree.map(place, tree)

    def _placed_params(self, number: int, mesh: Mesh) -> Tree:
        def place(given: PartitionSpec | None, tree: Tree) -> Tree:
            where = NamedSharding(mesh, spec() if given is None else given)
            return jax.tree.map(lambda leaf: _placed(leaf, where, f"A parameter of stage {number}"), tree)

        try:
            return jax.tree.map(place, self._specs[number], self.params[number], is_leaf=lambda each: each is None)
        except PipelineError:
            raise
        except ValueError as error:
            raise PipelineError(f"The specs of stage {number} fit neither its params nor its mesh: {error}") from None


def _placed(leaf: Any, where: NamedSharding, what: str) -> Any:
    try:
        where.shard_shape(leaf.shape)
    except (ValueError, IndexError):
        raise PipelineError(
            f"{what} is {describe(leaf)}, which {where.spec} cannot split evenly over {dict(where.mesh.shape)}. "
            "Change its size, or the mesh."
        ) from None
    return struct(leaf.shape, leaf.dtype, where)
