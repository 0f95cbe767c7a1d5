"""Reads `cluster.pod_template`, in any of its forms, into one PodTemplateSpec, and merges such templates."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from paceline.records.errors import InputError, cause_of, suggest
from paceline.spec.document import MAX_BYTES, parse_document
from paceline.spec.values import as_list, as_text, from_spec_folder

# A Kubernetes object, or a part of one.
Manifest = dict[str, Any]

# The container that trains, the volume for what is sent to it, and the label that holds the Job's name.
CONTAINER = "paceline"
SCRATCH_VOLUME, SCRATCH = "paceline-scratch", "/var/paceline"
JOB_LABEL = "paceline/job"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("pod_templates").glob("*.yaml"))}

# Whole GPUs, and their partitions.
_ANY_GPU = re.compile(r"nvidia\.com/(gpu|mig-)|amd\.com/(gpu|[a-z]px_)")
# The field that identifies an entry in each of these lists.
_MERGE_KEYS = dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name") | {
    "volumeMounts": "mountPath"
}
_APPENDED = ("tolerations", "envFrom", "add", "requiredDuringSchedulingIgnoredDuringExecution")
_TEXT_MAPPINGS = ("labels", "annotations", "nodeSelector")
_MAPPINGS = ("metadata", "spec", "resources", "limits", "requests", "securityContext", *_TEXT_MAPPINGS)
# What Paceline depends on in each part of a template, and what to do instead.
_RESERVED = {
    "metadata": {"namespace": "Set cluster.namespace."},
    "labels": {QUEUE_LABEL: "Set cluster.queue.", JOB_LABEL: "The pods are found by it."},
    "spec": {
        "nodeName": "Choose nodes with nodeSelector or affinity.",
        "activeDeadlineSeconds": "The limit follows from gate.budget.",
        "restartPolicy": "A pod that fails ends the run.",
    },
    "container": dict.fromkeys(("command", "args"), "Use workload.command, or cluster.setup for what runs first.")
    | dict.fromkeys(("livenessProbe", "startupProbe", "restartPolicy"), "Paceline watches the ranks itself."),
}


def read_pod_template(given: object, info: ValidationInfo) -> Manifest | None:
    """Merge a mapping, a file or a shipped name, or a list of them. The spec keeps the result, so runs can resume."""
    template: Manifest = {}
    for layer in as_list(given) if isinstance(given, list | tuple) or not given else [given]:
        template = merge(template, _normalised(layer if isinstance(layer, Mapping) else _load(str(layer), info)))
    return template or None


def merge(base: Any, over: Any, field: str = "") -> Any:
    """Lay one part of a manifest over another. Lists of named things merge by name, as in Kubernetes' own patches."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merge(base.get(key), value, key) for key, value in over.items()}
    if not (isinstance(base, list) and isinstance(over, list)):
        return over
    if key := _MERGE_KEYS.get(field):
        entries = {entry[key]: entry for entry in base}
        for entry in over:
            # A variable or a volume has one source, so it is replaced whole.
            is_container = field in ("containers", "initContainers")
            entries[entry[key]] = merge(entries.get(entry[key]), entry) if is_container else entry
        return list(entries.values())
    return base + [entry for entry in over if entry not in base] if field in _APPENDED else over


def own_container(template: Manifest | None) -> Manifest:
    """Return the container that trains, which is empty if the template says nothing of it."""
    containers = (template or {}).get("spec", {}).get("containers", [])
    return next((container for container in containers if container["name"] == CONTAINER), {})


def gpus_in(template: Manifest | None) -> dict[str, int]:
    """Return the counts of GPUs that a template asks for, by resource."""
    resources = own_container(template).get("resources", {})
    named = resources.get("requests", {}) | resources.get("limits", {})
    return {name: int(count) for name, count in named.items() if _ANY_GPU.match(name) and str(count).isdigit()}


def _load(name: str, info: ValidationInfo) -> Manifest:
    path = SHIPPED.get(name.lower()) or from_spec_folder(name, info)
    try:
        with path.open("rb") as file:
            return parse_document(file.read(MAX_BYTES + 1), name=str(path)).data
    except OSError as error:
        shipped = suggest(name, SHIPPED)
        raise ValueError(f"cannot read {path}: {cause_of(error)}. Nor is it a shipped template. {shipped}") from None
    except InputError as error:
        raise ValueError(str(error).partition(" The smallest spec")[0]) from None


def _normalised(given: Mapping[str, Any]) -> Manifest:
    """Turn a Pod, a PodTemplate, a PodTemplateSpec or a bare pod spec into a checked PodTemplateSpec."""
    if given.get("kind", "Pod") not in ("Pod", "PodTemplate"):
        raise ValueError(f"this is a {given['kind']}. Give only its pod's template, which is under spec.template.")
    found = _typed(given.get("template", given), "spec")
    outer = ("apiVersion", "kind", "metadata", "spec", "status")
    bare = {key: value for key, value in found.items() if key not in outer}
    if bare and "spec" in found:
        raise ValueError(f"'{min(bare)}' is beside 'spec'. Indent it under 'spec' or 'metadata'.")
    metadata, spec = found.get("metadata", {}), found.get("spec", bare)
    containers = spec.get("containers", [])
    named = [container for container in containers if container.get("name", CONTAINER) == CONTAINER]
    ours = containers if len(containers) == 1 else named
    if containers and len(ours) != 1:
        raise ValueError(f"this has several containers. Name the one that trains '{CONTAINER}', and the others too.")
    container = ours[0] if ours else {}
    container["name"] = CONTAINER
    if spec.get("restartPolicy") == "Never":
        del spec["restartPolicy"]
    parts = {"metadata": metadata, "labels": metadata.get("labels", {}), "spec": spec, "container": container}
    for part, reserved in _RESERVED.items():
        for key in sorted(reserved.keys() & parts[part].keys()):
            raise ValueError(f"'{key}' is Paceline's to set, so remove it. {reserved[key]}")
    _refuse_shared_scratch(spec, container)
    return {"metadata": {key: metadata[key] for key in ("labels", "annotations") if key in metadata}, "spec": spec}


def _refuse_shared_scratch(spec: Manifest, container: Manifest) -> None:
    volumes = [volume for volume in spec.get("volumes", []) if volume["name"] == SCRATCH_VOLUME]
    mounts = [mount for mount in container.get("volumeMounts", []) if str(mount["mountPath"]).rstrip("/") == SCRATCH]
    if mounts or any(not volume.keys() & {"emptyDir", "ephemeral"} for volume in volumes):
        raise ValueError(
            f"{SCRATCH} must be each pod's own. To move it, name an emptyDir or ephemeral volume {SCRATCH_VOLUME}."
        )


def _typed(value: Any, field: str) -> Any:
    """Copy a part of a template, checking the shapes that merging needs, and typing its values as Kubernetes does."""
    if field in _MAPPINGS and not isinstance(value, Mapping):
        raise ValueError(f"'{field}' needs a mapping of keys to values.")
    if key := _MERGE_KEYS.get(field):
        unnamed = CONTAINER if field == "containers" else None
        entries = value if isinstance(value, list | tuple) else [None]
        if not all(isinstance(entry, Mapping) and isinstance(entry.get(key, unnamed), str) for entry in entries):
            raise ValueError(f"'{field}' needs a list whose entries each start like '- {key}: ...'.")
    if field in _TEXT_MAPPINGS:
        return {name: None if text is None else as_text(text) for name, text in value.items()}
    if isinstance(value, Mapping):
        # A section with nothing in it is left out. Any other null removes what an earlier template gave.
        empty = [name for name, item in value.items() if item is None and name in (*_MAPPINGS, *_MERGE_KEYS)]
        return {name: _typed(item, name) for name, item in value.items() if name not in empty}
    if isinstance(value, list | tuple):
        return [_typed(item, "") for item in value]
    if field == "optional":  # A spec's reader keeps all that is under `env` as text.
        return as_text(value).lower() == "true"
    return as_text(value) if field in ("value", "image") and value is not None else value
