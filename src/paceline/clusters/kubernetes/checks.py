"""Refuses a Job that could never run, before anything is built or queued."""

import json
import re
from contextlib import suppress

from paceline.clusters.kubernetes.kubectl import Kubectl, KubectlError
from paceline.records.errors import InputError, suggest
from paceline.spec.pod_template import Manifest, merge

# The verbs that a run needs, by API group and resource.
PERMISSIONS = {
    ("batch", "jobs"): ("create", "get", "delete"),
    ("", "pods"): ("get", "list", "watch", "patch", "delete"),
    ("", "pods/exec"): ("create",),
    ("", "events"): ("list",),
}
_UNITS = {"": 1.0, "m": 1e-3} | {unit: 1000.0**power for power, unit in enumerate("kMGTPE", 1)}
_UNITS |= {f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)}


def check_access(kubectl: Kubectl) -> None:
    """Raise InputError unless the API server answers, the namespace exists and the user may do all that is needed."""
    needs = [(group, resource, verb) for (group, resource), verbs in PERMISSIONS.items() for verb in verbs]
    reviews = {"apiVersion": "v1", "kind": "List", "items": [_review(kubectl.namespace, *need) for need in needs]}
    asked = ("create", "--filename=-", "--validate=false", "--output=jsonpath={.status.allowed} ")
    try:
        kubectl.run("get", "--raw=/api", seconds=20)
        answers = kubectl.run(*asked, given=reviews).split()
    except KubectlError as error:
        raise InputError(
            f"The Kubernetes API server of the context '{kubectl.context}' cannot be used: {error.said}. "
            "Check KUBECONFIG and your login, until `kubectl get pods` works."
        ) from None
    with suppress(KubectlError):  # A user of one namespace may not ask for it.
        if not kubectl.get("namespace", kubectl.namespace):
            raise InputError(
                f"The namespace '{kubectl.namespace}' does not exist. Create it, or set cluster.namespace."
            )
    missing = [f"{verb} {name}" for (_, name, verb), answer in zip(needs, answers, strict=True) if answer != "true"]
    if missing:
        raise InputError(
            f"In the namespace '{kubectl.namespace}' you lack the permission to {', '.join(missing)}. "
            "Check cluster.namespace, or ask for the Role in docs/kubernetes.md."
        )


def _review(namespace: str, group: str, name: str, verb: str) -> Manifest:
    resource, _, subresource = name.partition("/")
    asked = {"namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb}
    return {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": asked},
    }


def check_queue(kubectl: Kubectl, queue: str) -> None:
    """Raise InputError if there is no such LocalQueue. Without Kueue, its label would be silently ignored."""
    try:
        queues = [each["metadata"]["name"] for each in kubectl.items("localqueues.kueue.x-k8s.io")]
    except KubectlError as error:
        if "doesn't have a resource type" in error.said:
            raise InputError(f"cluster.queue is '{queue}', and this cluster has no Kueue. Remove the key.") from None
        return
    if queue not in queues:
        hint = suggest(queue, queues) if queues else "Create one, or set cluster.namespace."
        raise InputError(f"cluster.queue: the namespace '{kubectl.namespace}' has no LocalQueue '{queue}'. {hint}")


def check_job(kubectl: Kubectl, job: Manifest, *, queued: bool) -> None:
    """Have the API server try the Job and one of its pods, and compare all the pods with the namespace's quotas."""
    template = job["spec"]["template"]
    pod = merge(template, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": job["metadata"]["name"]}})
    dry_run = ("create", "--filename=-", "--dry-run=server", "--output=json")
    try:
        accepted = json.loads(kubectl.run(*dry_run, given=job))["spec"]["template"]
        if not any(container.get("restartPolicy") for container in accepted["spec"]["initContainers"]):
            raise InputError("This cluster has no sidecar containers. Paceline needs Kubernetes 1.29 or newer.")
        # Security policies and defaults apply to pods, which otherwise shows only once the Job makes them.
        accepted = json.loads(kubectl.run(*dry_run, given=pod))
    except KubectlError as error:
        if 'cannot create resource "pods"' not in error.said and not (queued and "exceeded quota" in error.said):
            remedy = (
                "Ask for less, or use another namespace." if "quota" in error.said else "Check cluster.pod_template."
            )
            raise InputError(f"Kubernetes refuses the Job: {error.said}. {remedy}") from None
        accepted = template
    with suppress(KubectlError):
        for quota in kubectl.items("resourcequotas"):
            _check_quota(quota, accepted["spec"], job["spec"]["parallelism"], queued=queued)


def _check_quota(quota: Manifest, pod: Manifest, pods: int, *, queued: bool) -> None:
    if quota["spec"].get("scopes") or quota["spec"].get("scopeSelector"):
        return
    for name, hard in quota["spec"].get("hard", {}).items():
        # A queue waits until others have made room.
        used = "0" if queued else quota.get("status", {}).get("used", {}).get(name, "0")
        needed = pods * _use_of(pod, name)
        if needed and round(needed + _quantity(used) - _quantity(hard), 6) > 0:
            raise InputError(
                f"The quota '{quota['metadata']['name']}' allows {hard} of {name}, of which {used} is in use, and "
                f"{pods} pod(s) need {needed:.12g}. Ask for less, wait, or use another namespace."
            )


def _use_of(pod: Manifest, name: str) -> float:
    """Return what one pod counts towards a quota's entry, such as `pods` or `requests.nvidia.com/gpu`."""
    if name in ("pods", "count/pods"):
        return 1
    resource, total = name.removeprefix("requests.").removeprefix("limits."), 0.0
    for container in (*pod["containers"], *(each for each in pod["initContainers"] if each.get("restartPolicy"))):
        resources = container.get("resources", {})
        requests = {} if name.startswith("limits.") else resources.get("requests", {})
        total += _quantity((resources.get("limits", {}) | requests).get(resource, 0))
    return total


def _quantity(text: object) -> float:
    found = re.fullmatch(r"(.*[\d.])([a-zA-Z]*)", str(text))
    return float(found[1]) * _UNITS[found[2]] if found else 0
