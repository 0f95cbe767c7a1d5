"""A Job's pods as the API server reports them, and a watch that keeps them up to date."""

import json
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from paceline.clusters.kubernetes.kubectl import Kubectl
from paceline.spec.pod_template import CONTAINER, JOB_LABEL, Manifest

# Runs a command until it ends or this process does, which closes the shell's input.
_WHILE_WE_LIVE = '"$@" </dev/null & exec >/dev/null; read -r _; kill $!; wait'


@dataclass(frozen=True)
class Pod:
    """One pod's object, with the parts of it that are asked for."""

    data: Manifest

    @property
    def name(self) -> str:
        return str(self.data["metadata"]["name"])

    @property
    def index(self) -> int:
        return int(self.data["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])

    @property
    def node(self) -> str:
        return str(self.data["spec"].get("nodeName", ""))

    @property
    def status(self) -> Manifest:
        return dict(self.data.get("status", {}))

    @property
    def address(self) -> str:
        """Its IP address, which is its node's with hostNetwork. Of two, IPv4 is what more programs listen on."""
        return str(min((each["ip"] for each in self.status["podIPs"]), key=lambda address: ":" in address))

    @property
    def containers(self) -> list[Manifest]:
        """The statuses of its containers, in the order in which they start."""
        return [*self.status.get("initContainerStatuses", ()), *self.status.get("containerStatuses", ())]

    @property
    def running(self) -> bool:
        return bool(self.running_id(CONTAINER) and self.status.get("podIPs"))

    @property
    def ending(self) -> bool:
        is_over = self.status.get("phase") in ("Failed", "Succeeded")
        return is_over or "deletionTimestamp" in self.data["metadata"] or "terminated" in self.state(CONTAINER)

    @property
    def unreachable(self) -> bool:
        """Whether its node has stopped reporting. The control plane then changes one condition and not the other."""
        ready, containers_ready = self.condition("Ready"), self.condition("ContainersReady")
        gates = self.data["spec"].get("readinessGates")
        return (ready.get("status"), containers_ready.get("status")) == ("False", "True") and not gates

    def container(self, name: str) -> Manifest:
        return next((each for each in self.containers if each["name"] == name), {})

    def state(self, container: str) -> Manifest:
        return dict(self.container(container).get("state", {}))

    def running_id(self, container: str) -> str | None:
        """Return a container's id while it runs. Each change of image makes a new one."""
        return self.container(container).get("containerID") if "running" in self.state(container) else None

    def condition(self, kind: str) -> Manifest:
        return next((each for each in self.status.get("conditions", ()) if each["type"] == kind), {})

    def run(self, kubectl: Kubectl, script: str, *, seconds: float, container: str = CONTAINER) -> str:
        """Return what a shell script prints in one of its containers."""
        return kubectl.run("exec", self.name, "-c", container, "--", "sh", "-c", script, seconds=seconds)


def list_pods(kubectl: Kubectl, job: str) -> list[Pod]:
    pods = map(Pod, kubectl.items("pods", f"--selector={JOB_LABEL}={job}"))
    return sorted(pods, key=lambda pod: pod.index)


class PodWatch:
    """The last known state of each pod. An evicted one is gone in a moment, and only a watch sees why."""

    def __init__(self, kubectl: Kubectl, job: str, uid: str) -> None:
        self.kubectl, self.job = kubectl, job
        self._selector = f"--selector=batch.kubernetes.io/controller-uid={uid}"
        self._pods: dict[str, Pod] = {}
        # In the order in which they began to end.
        self._ended: dict[str, Pod] = {}
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pods(self) -> list[Pod]:
        return sorted(self._pods.copy().values(), key=lambda pod: pod.index)

    @property
    def ended(self) -> list[Pod]:
        return list(self._ended.copy().values())

    def wait(self, seconds: float) -> None:
        """Wait until a pod changes, for at most so long."""
        self._changed.wait(seconds)
        self._changed.clear()

    @contextmanager
    def following(self) -> Iterator["PodWatch"]:
        thread = threading.Thread(target=self._follow, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            with self._lock:
                self._closed.set()
                if self._process and self._process.stdin:
                    self._process.stdin.close()
            thread.join(5)

    def _follow(self) -> None:
        watch = self.kubectl.command("get", "pods", self._selector, "--watch", "--output-watch-events", "--output=json")
        # The API server ends every watch after a while.
        while True:
            with self._lock:
                if self._closed.is_set():
                    return
                self._process = process = subprocess.Popen(
                    ["sh", "-c", _WHILE_WE_LIVE, "sh", *watch],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            with process:
                for line in process.stdout or ():
                    with suppress(ValueError):
                        self._note(json.loads(line))
            self._closed.wait(1)

    def _note(self, event: Manifest) -> None:
        if event["object"]["kind"] != "Pod":
            return
        if event["type"] == "DELETED":
            event["object"]["metadata"].setdefault("deletionTimestamp", "")
        pod = Pod(event["object"])
        self._pods[pod.name] = pod
        if pod.ending:
            self._ended[pod.name] = pod
        self._changed.set()
