"""From what the user typed to a frozen spec."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from paceline.records.errors import InputError, suggest
from paceline.spec.catalog import workload_catalog
from paceline.spec.cluster import model_of_kind
from paceline.spec.document import MAX_BYTES, Document, KeyPath, parse_document
from paceline.spec.gpus import with_default_gpus
from paceline.spec.matrix import axis_values, split_matrix, take_axes
from paceline.spec.model import MatrixPoint, Spec
from paceline.spec.one_line import OneLine, lay_over
from paceline.spec.secrets import refuse_secrets
from paceline.spec.stack import Stack
from paceline.spec.suite import split_suite, take_workloads
from paceline.spec.values import package_name
from paceline.spec.workload import Workload

SpecSource = str | os.PathLike[str] | Mapping[str, Any] | None
Model = TypeVar("Model", bound=BaseModel)

_MAPPINGS = ("env", "xla_flags", "options")


class LoadedSpec(NamedTuple):
    """A spec, with the document that it came from."""

    spec: Spec
    # For later checks to name the place of what they refuse.
    document: Document
    # Each workload of a suite, or point of a matrix, as a spec of its own. `spec` is then the first.
    suite: tuple["LoadedSpec", ...] = ()


def load_spec(
    source: SpecSource,
    assignments: Sequence[str] = (),
    program: OneLine | None = None,
    *,
    default_workload: Mapping[str, Any] | None = None,
) -> LoadedSpec:
    """Load a file, a mapping or, given neither them nor a program, the embedded example."""
    if program and source is None and program.is_given:
        source = {}
    if program and source is None and program.against is not None:
        raise InputError(f"--against needs a program to run, as in: --against {program.against} -- python train.py")
    document, folder = _open(source)
    if default_workload and not (document.data.get("workload") or document.data.get("workloads")):
        document.data["workload"] = dict(default_workload)
    if program:
        lay_over(document, program)
    return _load(document, folder, assignments)


def load_given(data: Mapping[str, Any], folder: Path, assignments: Sequence[str] = ()) -> LoadedSpec:
    """Load a spec from the data that was typed, with paths that start at `folder`."""
    return _load(Document(deepcopy(dict(data))), folder, assignments)


def _load(document: Document, folder: Path, assignments: Sequence[str]) -> LoadedSpec:
    take_workloads(document)
    for assignment in assignments:
        document.assign(assignment)
    take_workloads(document)
    if axes := take_axes(document):
        points = [_resolve(member, folder, point) for member, point in split_matrix(document, axes)]
        # Values name folders and are stored, also where another axis overrules them.
        for spec in {(each.spec.baseline.secrets, each.spec.candidate.secrets): each.spec for each in points}.values():
            refuse_secrets(spec, axis_values(axes))
        return as_suite(points)
    if not isinstance(document.data.get("workload"), list | tuple):
        return _resolve(document, folder)
    return as_suite([_resolve(member, folder) for member in split_suite(document)])


def load_resolved(data: Mapping[str, Any], assignments: Sequence[str] = ()) -> LoadedSpec:
    """Load a spec as a run stores it. Nothing is inherited again, from the catalog or from the baseline."""
    document = Document(deepcopy(dict(data)), {(): "the stored spec"})
    for assignment in assignments:
        document.assign(assignment)
    spec = _validate(Spec, document.data, (), document, Path(document.data.get("folder", ".")))
    refuse_secrets(spec, document)
    return LoadedSpec(spec, document)


def as_suite(members: Sequence[LoadedSpec]) -> LoadedSpec:
    return members[0]._replace(suite=tuple(members))


def _resolve(document: Document, folder: Path, point: MatrixPoint | None = None) -> LoadedSpec:
    """Validate one workload's spec, with what it inherits from the catalog and the baseline."""
    data = _without_empty_sections(document.data)
    keys = Spec.model_fields.keys() - {"folder", "point"} | {"matrix"}
    if unknown := [key for key in data if key not in keys]:
        raise document.error((unknown[0],), _unknown_key(unknown[0], keys, Spec))
    if "workload" not in data:
        raise document.error((), "no workload is given. Add a line such as 'workload: llama-tiny'.")
    workload = _workload(data["workload"], document, folder)
    baseline = _validate(Stack, data.get("baseline", {}), ("baseline",), document, folder)
    changes = _validate(Stack, data.get("candidate", {}), ("candidate",), document, folder)
    candidate = _candidate(baseline, changes, has_command=bool(workload.command))
    resolved = {"workload": workload, "baseline": baseline, "candidate": candidate}
    if baseline.command or changes.command:
        resolved["workload"] = _with_own_commands(workload, data["workload"])
    spec = _validate(Spec, data | resolved | {"folder": folder, "point": point}, (), document, folder)
    refuse_secrets(spec, document)
    return LoadedSpec(with_default_gpus(spec), document)


def _open(source: SpecSource) -> tuple[Document, Path]:
    if source is None:
        example = files(__package__).joinpath("example.yaml").read_bytes()
        return parse_document(example, name="the embedded example"), Path.cwd()
    if isinstance(source, Mapping):
        return Document(deepcopy(dict(source))), Path.cwd()
    path = Path(source)
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = "Give the path of a YAML spec."
        if str(source) in workload_catalog():
            hint = f"To use that workload with the example's arms, pass --set workload={source}."
        raise InputError(f"Cannot read {path}: {error.strerror}. {hint}") from None
    # A spec from a pipe has no folder of its own.
    folder = path.absolute().parent if path.is_file() and path.parts[:2] != ("/", "dev") else Path.cwd()
    return parse_document(text, name=str(path)), folder


def _without_empty_sections(data: dict[str, Any]) -> dict[str, Any]:
    """Drop keys with nothing after them, as are left when their entries are commented out."""
    return {
        key: {name: value for name, value in section.items() if value is not None or name not in _MAPPINGS}
        if isinstance(section, dict)
        else section
        for key, section in data.items()
        if section is not None
    }


def _workload(given: Any, document: Document, folder: Path) -> Workload:
    path: KeyPath = ("workload", "extends")
    if isinstance(given, str):
        given, path = {"extends": given}, ("workload",)
    if not isinstance(given, Mapping):
        raise document.error(("workload",), "this needs a catalog name or a mapping.")
    own = {key: value for key, value in given.items() if key != "extends"}
    workload = _validate(Workload, own, ("workload",), document, folder)
    if "extends" not in given:
        implied = "function" if workload.function else "command" if workload.command else workload.framework
        framework = own.get("framework", implied)
        return workload.model_copy(update={"framework": framework, "name": own.get("name", framework)})
    name = str(given["extends"]).lower()
    if name not in workload_catalog():
        raise document.error(path, f"no workload is named '{given['extends']}'. {suggest(name, workload_catalog())}")
    parent = _workload(workload_catalog()[name] | {"name": name}, document, folder)
    return _overlay(parent, workload)


def _with_own_commands(workload: Workload, given: Any) -> Workload:
    """Make a workload that names no framework a command, as its arms give theirs."""
    if isinstance(given, str) or given.keys() & {"framework", "extends", "function"}:
        return workload
    return workload.model_copy(update={"framework": "command", "name": given.get("name", "command")})


def _overlay(base: Model, changes: Model) -> Model:
    """Lay the fields that were given over `base`. Mappings merge by key, and whatever else is given replaces."""
    given = {key: getattr(changes, key) for key in changes.model_fields_set}
    merged = {key: getattr(base, key) | value if isinstance(value, dict) else value for key, value in given.items()}
    return base.model_copy(update=merged)


def _candidate(baseline: Stack, changes: Stack, *, has_command: bool) -> Stack:
    # The baseline's own command may be for its own ref.
    own = {"ref": None, "command": () if has_command else baseline.command}
    candidate = _overlay(baseline.model_copy(update=own), changes)
    if changes.packages:
        pins = {package_name(package): package for package in (*baseline.packages, *changes.packages)}
        return candidate.model_copy(update={"packages": tuple(pins.values())})
    if changes.python and "packages" not in changes.model_fields_set:
        # An interpreter alone names a whole environment, not a base for the baseline's pins.
        return candidate.model_copy(update={"packages": ()})
    return candidate


def _validate(model: type[Model], data: Any, path: KeyPath, document: Document, folder: Path) -> Model:
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        problems = [
            document.locate((*path, *map(str, detail["loc"])), _explain(detail, model, data))
            for detail in error.errors()[:10]
        ]
        raise InputError("\n".join(problems)) from None


def _explain(detail: ErrorDetails, model: type[BaseModel], data: Any) -> str:
    """Reword one of Pydantic's errors for the spec's author."""
    given = detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            for key in detail["loc"][:-1]:
                if key == "cluster":
                    model = model_of_kind(data[key])
                elif isinstance(key, str):
                    model = _section(model, key) or model
            keys = {*model.model_fields, *(["extends"] if model is Workload else [])}
            return _unknown_key(str(detail["loc"][-1]), keys, model)
        case "literal_error":
            choices = detail["ctx"]["expected"].split("'")[1::2]
            return f"'{given}' is not allowed here. {suggest(str(given), choices)}"
        case "value_error":
            return str(detail["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"this needs a mapping of keys to values, not {given!r}."
        case _:
            return f"{detail['msg'].replace('Input', 'this', 1)}, not {given!r}."


def _section(model: type[BaseModel], key: str) -> type[BaseModel] | None:
    """Return the model that a field holds, alone or in a container."""
    pending = [model.model_fields[key].annotation] if key in model.model_fields else []
    for kind in pending:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
        pending.extend(get_args(kind))
    return None


def _unknown_key(key: str, valid: set[str], model: type[BaseModel]) -> str:
    if model is Spec:
        for name in ("workload", "baseline", "cluster", "gate"):
            if (section := _section(Spec, name)) and key in section.model_fields:
                return f"unknown key. It belongs under '{name}'."
    hint = suggest(key, valid)
    if "options" in valid and not hint.startswith("Did"):
        hint += " A workload's own settings go under 'options'."
    return f"unknown key. {hint}"
