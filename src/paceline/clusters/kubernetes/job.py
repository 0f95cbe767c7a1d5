"""Creates, finds and deletes a run's Job."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paceline.clusters.base import JobState
from paceline.clusters.kubernetes.causes import why_waiting
from paceline.clusters.kubernetes.kubectl import Kubectl, KubectlError
from paceline.clusters.kubernetes.pods import list_pods
from paceline.spec.pod_template import Manifest

# Runs a command if its input ends without a line, as it does when this process is killed.
_GUARDIAN = 'read -r _ || exec "$@"'
_DELETE = ("delete", "job", "--ignore-not-found", "--wait=false", "--")
_ENDING_SECONDS = 12


@contextmanager
def created_job(kubectl: Kubectl, manifest: Manifest) -> Iterator[str]:
    """Create a Job and give its uid. It is deleted on leaving, or by a guardian if this process cannot."""
    name, quiet = manifest["metadata"]["name"], subprocess.DEVNULL
    argv = ["sh", "-c", _GUARDIAN, "sh", *kubectl.command(*_DELETE, name)]
    guardian = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    assert guardian.stdin
    is_ours = True
    try:
        yield kubectl.run("create", "--filename=-", "--output=jsonpath={.metadata.uid}", given=manifest)
    except KubectlError as error:
        is_ours = "AlreadyExists" not in error.said
        raise
    finally:
        # If the API server is out of reach the results still count, and the pods end by themselves.
        with guardian.stdin, suppress(KubectlError, BrokenPipeError):
            if is_ours:
                delete_job(kubectl, name)
            guardian.communicate(b"\n")


def delete_job(kubectl: Kubectl, name: str) -> None:
    """Delete a Job if there is one, and wait until its pods are gone."""
    kubectl.run(*_DELETE, name, seconds=20)
    deadline = time.monotonic() + _ENDING_SECONDS
    while pods := list_pods(kubectl, name):
        if time.monotonic() > deadline or all(pod.unreachable for pod in pods):
            # A lost node never confirms that its pod has ended. If it comes back, its kubelet ends it.
            names = [pod.name for pod in pods]
            kubectl.run("delete", "pods", *names, "--ignore-not-found", "--force", "--grace-period=0", "--wait=false")
            return
        time.sleep(0.3)


def job_state(kubectl: Kubectl, name: str) -> JobState | None:
    """Return the state of the Job of this name, or None if there is none."""
    if not (job := kubectl.get("job", name)):
        return None
    pods = list_pods(kubectl, name)
    conditions = [each for each in job["status"].get("conditions", ()) if each["status"] == "True"]
    if ends := [each for each in conditions if each["type"] in ("Failed", "FailureTarget", "Complete")]:
        is_over = all(pod.status.get("phase") in ("Failed", "Succeeded") for pod in pods)
        return JobState(name, "ended" if is_over else "ending", ends[-1].get("reason", ends[-1]["type"]))
    if "deletionTimestamp" in job["metadata"] or any(pod.ending for pod in pods):
        return JobState(name, "ending", "Terminating")
    if len(pods) == job["spec"]["parallelism"] and all(pod.status.get("phase") == "Running" for pod in pods):
        return JobState(name, "running", f"on {', '.join(pod.node for pod in pods)}")
    return JobState(name, "queued", f"waiting ({why_waiting(kubectl, job, pods).reason})")
