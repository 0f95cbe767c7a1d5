"""A spec whose `matrix` varies some of its keys. Each combination of their values is a point."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import product
from typing import Any

from pydantic_core import to_jsonable_python

from paceline.spec.cluster import ClusterSpec
from paceline.spec.document import Document, KeyPath
from paceline.spec.model import MatrixPoint, Spec

MAX_POINTS = 1000
# The keys that are of the whole run, and what to say of them.
_OF_THE_WHOLE = {
    ("gate", "budget"): "the budget is that of the whole matrix",
    ("notify",): "the whole matrix sends one notification",
    ("matrix",): "a matrix cannot hold another",
}
_NAMES_A_PROGRAM = {"command", "framework", "function"}
# The keys of `cluster` in which points can differ on the same nodes.
_WITHIN_A_LEASE = ClusterSpec.model_fields.keys() - {"kind"}

Axes = dict[KeyPath, list[Any]]


def take_axes(document: Document) -> Axes:
    """Remove `matrix` from the document, and return its axes. A suite's workloads are one more."""
    given = document.data.pop("matrix", None)
    if given is None or given == {}:
        return {}
    if not isinstance(given, Mapping):
        raise document.error(("matrix",), "this needs keys and their values, such as {cluster.nodes: [1, 2, 4]}.")
    axes: Axes = {}
    for place, values in _entries(given, ("matrix",)):
        path = tuple(".".join(place[1:]).split("."))
        if place in document.assigned:
            axes.pop(path, None)
        _check_axis(document, place, path, values, known=axes)
        # So `--set cluster.nodes=2` runs that part of a matrix alone.
        if not _is_assigned(document, path):
            axes[path] = list(values)
            document.places["matrix", ".".join(path)] = document.place_of(place) or "matrix"
    if axes and ("workload",) not in axes and isinstance(document.data.get("workload"), list | tuple):
        _check_axis(document, ("workload",), ("workload",), document.data["workload"], known=axes)
        axes = {("workload",): list(document.data.pop("workload")), **axes}
    if (points := math.prod(map(len, axes.values()))) > MAX_POINTS:
        sizes = " x ".join(str(len(values)) for values in axes.values())
        rule = f"its axes give {points:,} points ({sizes}), and a matrix may have {MAX_POINTS:,}."
        raise document.error(("matrix",), f"{rule} Drop some values, or split it.")
    return axes


def split_matrix(document: Document, axes: Axes) -> Iterator[tuple[Document, MatrixPoint]]:
    """Yield a document for each point, with the last axis changing fastest."""
    total = math.prod(map(len, axes.values()))
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        point = Document(deepcopy(document.data), dict(document.places))
        # A whole section goes in before a key of it does.
        for path in sorted(chosen, key=len):
            _set_value(point, path, deepcopy(chosen[path]))
        named = {".".join(path): to_jsonable_python(value, fallback=str) for path, value in chosen.items()}
        yield point, MatrixPoint(values=named, total=total)


def axis_values(axes: Axes) -> Document:
    """Return a document with every value of every axis under its own name, to be searched for secrets."""
    return Document(
        {"matrix": {".".join(path): [{path[-1]: each} for each in values] for path, values in axes.items()}}
    )


def _entries(section: Mapping[Any, Any], place: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each axis's place and its values. Its key may be dotted, or nested as in the rest of a spec."""
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, (*place, str(key)))
        else:
            yield (*place, str(key)), value


def _check_axis(document: Document, place: KeyPath, path: KeyPath, values: Any, *, known: Axes) -> None:
    if not all(path):
        raise document.error(place, "this is no key of a spec. Write it like candidate.env.NCCL_PROTO.")
    if path in known:
        raise document.error(place, "this axis is given twice. Keep one.")
    if values is None or values in ([], (), {}):
        raise document.error(place, "this axis is empty. Give it at least one value, or remove it.")
    if not isinstance(values, list | tuple):
        raise document.error(place, "an axis is a list of values. Put even a single one in [brackets].")
    for whole, why in _OF_THE_WHOLE.items():
        if path[: len(whole)] == whole or _varies(path, values, whole):
            raise document.error(place, f"{why}, so {'.'.join(whole)} cannot vary. Set it outside the matrix.")
    for key in document.assigned:
        if len(key) > len(path) and key[0] != "matrix" and _varies(path, values, key):
            raise document.error(place, f"this axis would overrule --set {'.'.join(key)}. Change the axis instead.")


def _varies(axis: KeyPath, values: Sequence[Any], key: KeyPath) -> bool:
    """Tell whether any of an axis's values is a mapping that gives this key."""
    return key[: len(axis)] == axis and any(_holds(value, key[len(axis) :]) for value in values)


def _holds(value: Any, path: KeyPath) -> bool:
    return not path or (isinstance(value, Mapping) and path[0] in value and _holds(value[path[0]], path[1:]))


def _is_assigned(document: Document, path: KeyPath) -> bool:
    """Tell whether `--set` gave this key, alone or in a section."""
    return any(path[: len(key)] == key for key in document.assigned) and _holds(document.data, path)


def _set_value(document: Document, path: KeyPath, value: Any) -> None:
    """Put an axis's value in its place. A mapping is laid over what the spec has there."""
    given_at = document.places.get(("matrix", ".".join(path)), "matrix")
    parent = document.parent_of(path, given_at=given_at)
    old = parent.get(path[-1])
    if path == ("workload",) and isinstance(old, dict) and isinstance(value, str):
        # Its options are meant for every workload, but a program of its own is not.
        old, value = (None, value) if old.keys() & _NAMES_A_PROGRAM else (old, {"extends": value})
    if path == ("workload",) and isinstance(old, str) and isinstance(value, Mapping):
        old = None if value.keys() & _NAMES_A_PROGRAM else {"extends": old}
    # A section with nothing in it changes nothing.
    parent[path[-1]] = old if value is None and len(path) == 1 else _merged(old, value)
    document.places[path] = given_at


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, Mapping):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def lease_groups(specs: Sequence[Spec]) -> list[list[int]]:
    """Group the numbers of the specs that fit in one lease. A suite's workloads always do."""

    def nodes_asked_for(spec: Spec) -> object:
        cluster = spec.cluster
        if not spec.point:
            return None
        # A step can take some of a job's GPUs, but a pod has all of its own.
        gpus = cluster.gpus if cluster.starts_images else bool(cluster.gpus)
        return cluster.model_dump(exclude=_WITHIN_A_LEASE), gpus

    return _groups([nodes_asked_for(spec) for spec in specs])


def spec_to_lease(specs: Sequence[Spec]) -> Spec:
    """Return a spec whose nodes are enough for all of these, which fit in one lease."""
    if not specs[0].point:
        return specs[0]
    most = {"nodes": max(spec.cluster.nodes for spec in specs)}
    if specs[0].cluster.gpus:
        most["gpus"] = max(spec.cluster.gpus or 0 for spec in specs)
    return specs[0].model_copy(update={"cluster": specs[0].cluster.model_copy(update=most)})


def sharing_groups(specs: Sequence[Spec]) -> list[list[int]]:
    """Group the numbers of the points that can share their baseline's launches."""

    def all_but_the_candidate(index: int, spec: Spec) -> object:
        # In a private folder, how the baseline is timed and what it must prove depend on the candidate.
        if spec.private_folders:
            return index
        return spec.model_dump(exclude={"candidate", "point"}), spec.candidate.secrets

    return _groups([all_but_the_candidate(index, spec) for index, spec in enumerate(specs)])


def _groups(keys: Sequence[object]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(repr(key), []).append(index)
    return list(groups.values())
