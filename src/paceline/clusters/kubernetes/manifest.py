"""The Indexed Job that holds a run's nodes."""

from dataclasses import dataclass
from typing import Any

from paceline.agent.masking import looks_secret
from paceline.clusters.timetable import Timetable
from paceline.spec.cluster import KubernetesSpec
from paceline.spec.pod_template import (
    CONTAINER,
    JOB_LABEL,
    QUEUE_LABEL,
    SCRATCH,
    SCRATCH_VOLUME,
    Manifest,
    merge,
    own_container,
)

# A sidecar that is given each image first. The kubelet never restarts the main container after a failed pull.
PULLER = "paceline-puller"
# The controller creates the first file to say that it is there, and an agent's process id is in the second.
BEAT_FILE, AGENT_FILE = f"{SCRATCH}/.beat", f"{SCRATCH}/.agent"
BEAT_SECONDS = 10
# The exit code of a pod that has heard nothing from the controller.
ABANDONED = 75

# The main container's first process. A shell reaps orphans while it waits. An agent ends by itself once the controller
# is silent, so the pod waits for 30 s after an agent, and otherwise for 60 s after a beat. It never succeeds, so that
# the end of one pod fails the Job and frees the other nodes.
_HOLD_POD = f"""\
trap 'exit 143' TERM
rm -f {AGENT_FILE}
left=60
while [ $left -gt 0 ]; do
  sleep 5 & wait $!
  left=$((left - 5))
  if [ -e {BEAT_FILE} ]; then rm -f {BEAT_FILE}; left=60; fi
  if [ $left -lt 30 ] && read -r agent <{AGENT_FILE} && kill -0 "$agent"; then left=30; fi 2>/dev/null
done
echo "Paceline's controller has gone." >&2
exit {ABANDONED}
"""
_IDLE = "trap 'exit 0' TERM; while :; do sleep 3600 & wait $!; done"
_PULLER_RESOURCES = {"cpu": "100m", "memory": "64Mi"}
_KEPT_SECONDS = 30


@dataclass(frozen=True)
class GpuRequest:
    """What each pod asks of a device plugin."""

    resource: str
    count: int


def active_seconds(timetable: Timetable) -> int:
    """Return the Job's time limit, which also runs while its pods wait."""
    return round(timetable.queue) + 60 * timetable.minutes


def job_manifest(
    spec: KubernetesSpec, timetable: Timetable, *, name: str, image: str, gpus: GpuRequest | None, afresh: bool
) -> Manifest:
    """Return the Job whose pods start in this image, with the spec's template merged in.

    `afresh` pulls even an image that a node has, whose tag may have moved since.
    """
    template = spec.pod_template or {}
    pod = merge(merge(_defaults(template, afresh), template), _essentials(name, image, gpus))
    # Another container would keep a pod and its GPUs after ours has ended, unless it is a sidecar.
    others = [each | {"restartPolicy": "Always"} for each in pod["spec"]["containers"] if each["name"] != CONTAINER]
    pod["spec"]["initContainers"] += others
    pod["spec"]["containers"] = [_with_secrets_marked(own_container(pod))]
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": pod["metadata"]["labels"] | {QUEUE_LABEL: spec.queue}},
        "spec": {
            "completionMode": "Indexed",
            "completions": spec.nodes,
            "parallelism": spec.nodes,
            "backoffLimit": 0,
            "activeDeadlineSeconds": active_seconds(timetable),
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": pod,
        },
    }
    return dict(_without_nulls(job))


def _defaults(template: Manifest, afresh: bool) -> Manifest:
    """Return what a template may change."""
    given = own_container(template)
    puller = {
        "name": PULLER,
        "imagePullPolicy": given.get("imagePullPolicy", "Always" if afresh else "IfNotPresent"),
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": _PULLER_RESOURCES, "limits": _PULLER_RESOURCES},
        "securityContext": given.get("securityContext"),
    }
    shared_memory = {"name": "shm", "mountPath": "/dev/shm"}
    stay = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    return {
        "metadata": {"annotations": stay},
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 5,
            "dnsPolicy": "ClusterFirstWithHostNet" if template.get("spec", {}).get("hostNetwork") else None,
            "initContainers": [puller],
            "containers": [{"name": CONTAINER, "imagePullPolicy": "IfNotPresent", "volumeMounts": [shared_memory]}],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}, {"name": SCRATCH_VOLUME, "emptyDir": {}}],
        },
    }


def _essentials(name: str, image: str, gpus: GpuRequest | None) -> Manifest:
    """Return what is laid over any template."""
    container: Manifest = {
        "name": CONTAINER,
        "image": image,
        "command": ["sh", "-c", _HOLD_POD],
        "volumeMounts": [{"name": SCRATCH_VOLUME, "mountPath": SCRATCH}],
    }
    # Timings need a node to themselves, so the namespace's other runs are kept off it too.
    ours = {"matchExpressions": [{"key": JOB_LABEL, "operator": "Exists"}]}
    apart = {"labelSelector": ours, "topologyKey": "kubernetes.io/hostname"}
    spec = {
        "restartPolicy": "Never",
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "initContainers": [{"name": PULLER, "image": image, "command": ["sh", "-c", _IDLE], "restartPolicy": "Always"}],
        "containers": [container],
    }
    if gpus:
        container["resources"] = {kind: {gpus.resource: gpus.count} for kind in ("requests", "limits")}
        spec["tolerations"] = [{"key": gpus.resource, "operator": "Exists", "effect": "NoSchedule"}]
    return {"metadata": {"labels": {JOB_LABEL: name}}, "spec": spec}


def _with_secrets_marked(container: Manifest) -> Manifest:
    """Repeat each variable that comes from a Secret under a name that ends in _SECRET, by which agents mask it."""
    marked = [
        {"name": f"{each['name']}_SECRET", "valueFrom": source}
        for each in container.get("env", ())
        if isinstance(source := each.get("valueFrom"), dict)
        and source.get("secretKeyRef")
        and not looks_secret(each["name"], "any value")
    ]
    return dict(merge({"env": marked}, container)) if marked else container


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
