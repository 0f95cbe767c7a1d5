"""Agents in pods, each at the end of a `kubectl exec`."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress

from paceline.agent.protocol import AgentError, Command, Event
from paceline.clusters.base import FileAllocation, SentFile
from paceline.clusters.kubernetes.causes import diagnosis_of, why_ended
from paceline.clusters.kubernetes.kubectl import Kubectl, KubectlError
from paceline.clusters.kubernetes.lease import HeldPods
from paceline.clusters.kubernetes.manifest import AGENT_FILE
from paceline.clusters.pipes import receiving_arguments
from paceline.records.diagnosis import Diagnosis
from paceline.spec.pod_template import CONTAINER, SCRATCH

# Runs the first of two interpreters that the image has. Without the variable, JAX does not take the Job for a cluster
# of its own, with one process in each pod.
_START_AGENT = (
    f"unset KUBERNETES_SERVICE_HOST; [ -w /tmp ] || export TMPDIR={SCRATCH}; echo $$ >{AGENT_FILE}; "
    'for python in "$0" "$1"; do if command -v "$python" >/dev/null; then shift; exec "$python" "$@"; fi; done; '
    'echo "the image has no $0" >&2; exit 127'
)
# The kernel's count for the container, under cgroup v2 and v1.
_READ_OOM_KILLS = "cat /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control 2>/dev/null; true"
# A pod's status follows the end of its processes by a moment.
_STATUS_SECONDS = 4


def agent_command(kubectl: Kubectl, pod: str, node: int, host: str, python: str | None) -> list[str]:
    start = ("sh", "-c", _START_AGENT, python or "python3", python or "python")
    return kubectl.command("exec", "-i", pod, "-c", CONTAINER, "--", *start, *receiving_arguments(node, host))


class PodAgents:
    """A `FileAllocation` that adds what the cluster knows to the loss of an agent."""

    def __init__(self, pipes: FileAllocation, held: HeldPods, image_id: str) -> None:
        self._pipes, self._held, self._image_id = pipes, held, image_id
        self._pods = held.watch.pods
        self._losses: dict[int, Diagnosis | None] = {}

    def send(self, node: int, command: Command) -> None:
        self._pipes.send(node, command)

    def send_files(self, node: int, files: Iterable[SentFile]) -> None:
        self._pipes.send_files(node, files)

    def receive(self, timeout: float) -> Event | None:
        event = self._pipes.receive(timeout)
        if not event or event["event"] != "error":
            return event
        node, self._held.has_agents = event["node"], False
        self._losses[node] = found = self._await_cause(node, 0 if self._losses else _STATUS_SECONDS)
        if not found or not found.meaning:
            return event
        return AgentError(event="error", node=node, message=f"t{found.meaning[1:-1]}")

    def diagnose(self, node: int) -> Diagnosis | None:
        return self._losses.get(node) or why_ended(self._held.watch) or self._oom_kill(node)

    def image_id(self) -> str | None:
        return self._image_id

    def _await_cause(self, node: int, seconds: float) -> Diagnosis | None:
        deadline, found = time.monotonic() + seconds, self.diagnose(node)
        while not found and time.monotonic() < deadline:
            self._held.watch.wait(0.5)
            found = why_ended(self._held.watch)
        return found

    def _oom_kill(self, node: int) -> Diagnosis | None:
        """Look for a new OOM kill of a single process, which a pod's status does not show."""
        pod, kills = self._pods[node], self._held.oom_kills
        with suppress(KubectlError):
            count = re.search(r"^oom_kill (\d+)", pod.run(self._held.watch.kubectl, _READ_OOM_KILLS, seconds=5), re.M)
            if count and int(count[1]) > kills.get(pod.running_id(CONTAINER), 0):
                kills[pod.running_id(CONTAINER)] = int(count[1])
                return diagnosis_of(pod, "host-oom", "ran out of memory, and the kernel killed a process (OOMKilled)")
        return why_ended(self._held.watch)
