"""Says why pods wait and why they ended, from their statuses and the cluster's events."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from paceline.clusters.kubernetes.kubectl import Kubectl, KubectlError
from paceline.clusters.kubernetes.manifest import ABANDONED
from paceline.clusters.kubernetes.pods import Pod, PodWatch
from paceline.records.diagnosis import Diagnosis
from paceline.spec.pod_template import CONTAINER, QUEUE_LABEL, Manifest

_AGAIN = "Go on with --resume."
# By the ids of the rules for logs, where there is one.
_REMEDIES = {
    "host-oom": "Raise the memory limit in cluster.pod_template, or lower what the workload and /dev/shm hold.",
    "eviction": f"`kubectl describe node` says whether it is drained, or short of memory or disk. {_AGAIN}",
    "preemption": f"{_AGAIN} For a new run, give the pods a higher priorityClassName in cluster.pod_template.",
    "node-failure": f"See `kubectl describe node`. {_AGAIN}",
    "time-limit": "Raise gate.budget.",
    "cancelled": _AGAIN,
    "container-start": "Check cluster.pod_template, and that the image has sh and sleep.",
}
# By the reason in a pod's DisruptionTarget condition. Any other is an eviction.
_DISRUPTIONS = {
    "PreemptionByScheduler": ("preemption", "was preempted"),
    "DeletionByTaintManager": ("node-failure", "was removed from its tainted node"),
    "DeletionByPodGC": ("node-failure", "lost its node"),
}
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "StartError", "Error", "CrashLoopBackOff")
# The kubelet tries again, and these may pass.
_PASSING = re.compile(
    r"QPS exceeded|too ?many ?requests|connection reset|unexpected EOF|: 50\d |timed out waiting", re.I
)
PULL_REMEDY = "Check the image's name, that the nodes reach its registry, and imagePullSecrets in cluster.pod_template."


class Wait(NamedTuple):
    """Why pods do not run yet. With a `remedy`, waiting will not help."""

    reason: str
    remedy: str | None = None


def why_waiting(kubectl: Kubectl, job: Manifest, pods: Sequence[Pod]) -> Wait:
    """Explain a Job whose pods do not all run."""
    if job["spec"].get("suspend"):
        return Wait(f"not yet admitted by the queue {job['metadata']['labels'].get(QUEUE_LABEL, '')}".strip())
    if len(pods) < job["spec"]["parallelism"]:
        refusals = [event["message"] for event in kubectl.events(job) if event["reason"] == "FailedCreate"]
        if refusals and "forbidden" in refusals[-1]:
            remedy = "Ask for less, change cluster.pod_template, or use another namespace."
            return Wait(f"the Job cannot create its pods: {refusals[-1].removeprefix('Error creating: ')}", remedy)
        return Wait(refusals[-1] if refusals else "the pods are being created")
    waiting = [pod for pod in pods if not pod.running] or pods
    return why_pod_waits(kubectl, next((pod for pod in waiting if _failure(pod)), waiting[0]))


def why_pod_waits(kubectl: Kubectl, pod: Pod, image: str | None = None) -> Wait:
    """Explain a pod of which a container has yet to start, or to change to this image."""
    if not pod.node:
        scheduled = pod.condition("PodScheduled")
        return Wait(f"{scheduled['reason']}: {scheduled.get('message', '')}" if scheduled else "not yet scheduled")
    events = kubectl.events(pod.data)
    name, reason, said = _failure(pod) or ("", "", "")
    # A failed change of image shows only in the events, and an older kubelet's back-off does not repeat the error.
    for event in events:
        is_of_image = f'"{image}"' in event.get("message", "") if image else said.endswith('"')
        if is_of_image and re.match(r"Failed to (pull|inspect|apply)|.* of Never$", event.get("message", "")):
            reason, said = reason or "ErrImagePull", event["message"]
    if not reason:
        return Wait(f"on {pod.node}: {events[-1].get('message') if events else 'starting'}")
    if reason in _PULL_FAILURES:
        problem, remedy = f"node {pod.node} cannot pull the image", PULL_REMEDY
    else:
        problem, remedy = f"node {pod.node} cannot start {name}", _REMEDIES["container-start"]
    return Wait(f"{problem} ({reason}: {said})", None if _PASSING.search(said) else remedy)


def _failure(pod: Pod) -> tuple[str, str, str] | None:
    """Return the name of a container that has failed to start, with the kubelet's reason and message."""
    for container in pod.containers:
        states = (*container.get("lastState", {}).values(), *container.get("state", {}).values())
        for state in () if pod.running_id(container["name"]) else states:
            if state.get("reason") in (*_PULL_FAILURES, *_START_FAILURES):
                return container["name"], state["reason"], state.get("message", "")
    return None


def why_ended(watch: PodWatch) -> Diagnosis | None:
    """Explain the first loss among a Job's pods. The Job then deletes the others, which says nothing of them."""
    for pod in (*watch.ended, *watch.pods):
        if found := _own_cause(pod):
            return diagnosis_of(pod, *found)
    if not watch.ended:
        return None
    pod = watch.ended[0]
    with suppress(KubectlError):
        job = watch.kubectl.get("job", watch.job, seconds=10)
        if not job or "deletionTimestamp" in job["metadata"]:
            return diagnosis_of(pod, "cancelled", "was deleted with its Job, from outside")
        if job["spec"].get("suspend"):
            return diagnosis_of(pod, "preemption", "was taken back, as its Job was suspended or preempted in its queue")
        if any(each.get("reason") == "DeadlineExceeded" for each in job["status"].get("conditions", ())):
            return diagnosis_of(pod, "time-limit", "reached its Job's time limit")
    return diagnosis_of(pod, "cancelled", "was deleted from outside")


def diagnosis_of(pod: Pod, cause: str, what: str) -> Diagnosis:
    where = f" on {pod.node}" if pod.node else ""
    return Diagnosis(
        cause=cause,
        node=pod.node or None,
        meaning=f"The pod {pod.name}{where} {what.rstrip('. ')}.",
        remedy=_REMEDIES[cause],
        infrastructure=cause != "host-oom",
    )


def _own_cause(pod: Pod) -> tuple[str, str] | None:
    """Return the cause and the words for what happened to this very pod, unless it was only deleted."""
    ended, disruption = pod.state(CONTAINER).get("terminated", {}), pod.condition("DisruptionTarget")
    if pod.status.get("reason") == "Evicted":
        return "eviction", f"was evicted: {pod.status.get('message', '')}"
    if disruption.get("status") == "True":
        cause, what = _DISRUPTIONS.get(disruption["reason"], ("eviction", "was evicted"))
        return cause, f"{what} ({disruption['reason']}: {disruption.get('message', '')})"
    if ended.get("reason") == "OOMKilled" and ended["exitCode"] == 137:
        return "host-oom", "ran out of memory (OOMKilled)"
    if ended.get("exitCode") == ABANDONED:
        return "cancelled", "ended, as it had not heard from this machine for a minute"
    if pod.unreachable:
        return "node-failure", "is out of reach, as its node is not ready (NodeNotReady)"
    if "deletionTimestamp" in pod.data["metadata"] or not pod.ending:
        return None
    if pod.status.get("reason"):
        return "node-failure", f"was refused by its node ({pod.status['reason']}: {pod.status.get('message', '')})"
    for container in (pod.container(CONTAINER), *pod.containers):
        if stop := container.get("state", {}).get("terminated"):
            said = f"{stop.get('reason')}: {stop.get('message') or 'exit code ' + str(stop['exitCode'])}"
            return "container-start", f"lost its container {container['name']} ({said})"
    return None
