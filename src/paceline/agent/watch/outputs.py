"""Reads a step's outputs: which of them is the loss, when they are ready, and whether they hold a NaN."""

import ast
import inspect
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import Any

from ..in_process import drain

# A key path and its array.
Leaf = tuple[tuple[Any, ...], Any]

_THE_LOSS = re.compile(r"(.*/)?((train|training|total|mean|avg)_)?loss(es|_val|_value)?", re.I)
_SOME_LOSS = re.compile(r"(?!.*(scal|weight|eval)).*loss.*", re.I)
# A loss may come for each device, each example or each step of a scan.
_LARGEST_LOSS = 1 << 16
# Of a result that has no small array, one of up to so many values is checked for NaN.
_LARGEST_CHECKED = 1 << 26
_LARGEST_PROBE, _SCALAR_PROBES, _OTHER_PROBES = 1 << 20, 4, 2


def array_leaves(tree: object) -> list[Leaf]:
    """List a tree's arrays, JAX's and NumPy's, with their paths."""
    if not (jax := sys.modules.get("jax")):
        return []
    kinds = (jax.Array, sys.modules["numpy"].ndarray)
    with suppress(Exception):  # A static argument need not be a tree that can be flattened.
        return [leaf for leaf in jax.tree_util.tree_flatten_with_path(tree)[0] if isinstance(leaf[1], kinds)]
    return []


def path_text(path: Sequence[Any]) -> str:
    return "".join(map(str, path))


def _is_float(array: Any) -> bool:
    return "float" in str(array.dtype)


def _key_name(key: Any) -> str:
    return str(getattr(key, "key", getattr(key, "name", "")))


def find_loss(
    outputs: Sequence[Leaf], inputs: Sequence[Leaf], *, state: Collection[str], source: object, trains: bool
) -> Leaf | None:
    """Pick the loss, unless that would be a guess. `state` has the paths of outputs that go into the next call."""
    small = [
        (path, array)
        for path, array in outputs
        if _is_float(array) and array.ndim <= 2 and array.size <= _LARGEST_LOSS and path_text(path) not in state
    ]
    # By its key, or the key of a metric that holds it.
    for pattern, depth in ((_THE_LOSS, 1), (_THE_LOSS, 2), (_SOME_LOSS, 1)):
        if named := [leaf for leaf in small if len(leaf[0]) >= depth and pattern.fullmatch(_key_name(leaf[0][-depth]))]:
            return _only_shallowest(named)
    # By its variable in the function's `return`. Flax and Equinox put that tuple inside their own.
    unnamed = [leaf for leaf in small if all(hasattr(key, "idx") for key in leaf[0][-2:])]
    names = _returned_names(source)
    places = [place for place, name in enumerate(names) if _THE_LOSS.fullmatch(name)]
    if len(names) > 1 and len(places) == 1:
        return _only_shallowest([leaf for leaf in unnamed if leaf[0] and leaf[0][-1].idx == places[0]])
    if places:
        return _only_shallowest(unnamed)
    if not trains:
        return None
    # As the one number that is neither state nor a gradient, each of which has an input of its shape.
    surplus = Counter(array.shape for _, array in outputs if _is_float(array))
    surplus.subtract(array.shape for _, array in inputs if _is_float(array))
    new = [leaf for leaf in unnamed if surplus[leaf[1].shape] > 0]
    scalars = [leaf for leaf in new if leaf[1].ndim == 0]
    return _only_shallowest(scalars or [leaf for leaf in new if leaf[1].ndim == 1])


def _only_shallowest(leaves: Sequence[Leaf]) -> Leaf | None:
    depth = min((len(path) for path, _ in leaves), default=0)
    shallowest = [leaf for leaf in leaves if len(leaf[0]) == depth]
    return shallowest[0] if len(shallowest) == 1 else None


def _returned_names(function: Any) -> list[str]:
    """List the variables that a function's last statement returns, with an empty name for any other expression."""
    with suppress(Exception):  # It has no source, or is a lambda.
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        if isinstance(last := definition.body[-1], ast.Return):
            return [getattr(each, "id", "") for each in getattr(last.value, "elts", [last.value])]
    return []


def getter(result: object, wanted: str) -> Callable[[Any], Any] | None:
    """Make a function that takes the array at a path out of results like this one, without visiting the others."""
    leaves = array_leaves(result)
    place = next((place for place, (path, _) in enumerate(leaves) if path_text(path) == wanted), None)
    if place is None:
        return None
    path, array = leaves[place]
    moves = [(hasattr(key, "name"), getattr(key, "idx", getattr(key, "key", _key_name(key)))) for key in path]

    def follow(tree: Any) -> Any:
        for is_attribute, key in moves:
            tree = getattr(tree, key) if is_attribute else tree[key]
        return tree

    with suppress(Exception):
        if follow(result) is array:
            return follow
    return lambda tree: array_leaves(tree)[place][1]


def probes(result: object) -> list[Any]:
    """Choose a few small arrays of a result to wait for and to check. Holding all would keep their memory in use."""
    if not (jax := sys.modules.get("jax")):
        return []
    arrays = []
    with suppress(Exception):
        arrays = sorted((each for each in jax.tree_util.tree_leaves(result) if isinstance(each, jax.Array)), key=_size)
    scalars = sum(each.size <= 1 for each in arrays)
    chosen = [*arrays[:scalars][-_SCALAR_PROBES:], *arrays[scalars:][:_OTHER_PROBES]]
    return [each for each in chosen if each.size <= _LARGEST_PROBE] or arrays[:1]


def _size(array: Any) -> int:
    return int(array.size)


def wait_for(arrays: Sequence[Any]) -> None:
    """Wait until a call's outputs are ready. An error in computing them is left for the program to meet."""
    try:
        for array in arrays:
            array.block_until_ready()
    except Exception:  # noqa: BLE001 - most likely it has been donated to a later call.
        with suppress(Exception):
            drain()


def on_host(arrays: Sequence[Any]) -> list[Any]:
    """Return arrays, or this process's first part of each, as NumPy's. The program's transfer guard does not apply."""
    jax, numpy = sys.modules.get("jax"), import_module("numpy")
    with jax.transfer_guard("allow") if jax else nullcontext():
        parts = (each if getattr(each, "is_fully_addressable", True) else each.addressable_data(0) for each in arrays)
        return list(map(numpy.asarray, parts))


def means_of(arrays: Sequence[Any]) -> list[float] | None:
    """Return the mean of each of some small arrays, or None if they can no longer be read."""
    with suppress(Exception), sys.modules["numpy"].errstate(all="ignore"):
        return [float(each.astype("float64").mean() if each.ndim else each) for each in on_host(arrays)]
    return None


def holds_nan(arrays: Sequence[Any]) -> bool:
    for array in (each for each in arrays if _is_float(each) and each.size <= _LARGEST_CHECKED):
        with suppress(Exception):  # It has been donated.
            if sys.modules["numpy"].isnan(on_host([array])[0]).any():
                return True
    return False
