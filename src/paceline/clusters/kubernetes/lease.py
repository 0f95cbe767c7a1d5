"""Holds a Job's pods: waits for them, tells them that the controller is there, and changes their image."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from paceline.clusters.base import Lease
from paceline.clusters.kubernetes.causes import PULL_REMEDY, Wait, why_ended, why_pod_waits, why_waiting
from paceline.clusters.kubernetes.kubectl import KubectlError
from paceline.clusters.kubernetes.manifest import BEAT_FILE, BEAT_SECONDS, PULLER
from paceline.clusters.kubernetes.pods import Pod, PodWatch
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError
from paceline.spec.pod_template import CONTAINER
from paceline.spec.units import format_duration

_ASKING_SECONDS = 2
_RESET_SECONDS = 30
_AT_ONCE = 16
# The shortest has 14 digits. It is an odd number, so that two images that alternate each get them all.
_ID_PREFIXES = 51
# An autoscaler has said something of a pod by then.
_AUTOSCALER_SECONDS = 40
_AUTOSCALER_EVENTS = ("TriggeredScaleUp", "NotTriggerScaleUp", "Nominated")
_FIND_GPU = "if [ -e /dev/nvidiactl ] || [ -e /dev/kfd ] || command -v nvidia-smi; then echo found; fi"


class PullFailed(PacelineError):
    """A node cannot pull an image."""


class NoSuchImage(PullFailed, InputError):
    """The registry has no such image. As on any cluster that is bad input, which a bisection skips."""


class HeldPods:
    """The pods of one lease, which outlast its agents."""

    def __init__(self, watch: PodWatch, *, wait_seconds: float, status: Say) -> None:
        self.watch, self._kubectl = watch, watch.kubectl
        self._wait_seconds, self._status = wait_seconds, status
        # While agents run they keep their pods alive, and nothing else is run beside the ranks.
        self.has_agents = False
        # The ID of each image that the nodes have pulled, by its name.
        self.image_ids: dict[str, str] = {}
        # The kernel's OOM kills that have been reported, by container.
        self.oom_kills: dict[str | None, int] = {}
        # The digest that all main containers run. It is unknown after a change that failed halfway.
        self._running: str | None = None
        self._changes = 0
        self._puller_is_stuck = False

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        done = threading.Event()
        threading.Thread(target=self._beat_until, args=(done,), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def await_start(self, count: int, image: str, shortage: str | None) -> None:
        """Wait until so many pods run their first image. `shortage` says what the cluster's nodes lack for them."""
        began = time.monotonic()

        def explain() -> Wait:
            if not (job := self._kubectl.get("job", self.watch.job)):
                raise PacelineError(f"The Job {self.watch.job} was deleted before its pods had started.")
            wait = why_waiting(self._kubectl, job, self.watch.pods)
            considered = re.match(r"Unschedulable: 0/(\d+) nodes", wait.reason)
            too_few = considered and (shortage or int(considered[1]) < count)
            if too_few and time.monotonic() > began + _AUTOSCALER_SECONDS and not self._is_autoscaled():
                return Wait(f"{shortage or 'the cluster has too few nodes'} ({wait.reason})", "Ask for less.")
            return wait

        self._await(lambda pods: sum(pod.running for pod in pods) == count, explain, "start", self._wait_seconds)
        self.image_ids[image] = self._common_id(CONTAINER, image)
        self._running = _digest(self.image_ids[image])

    def nodes_without_gpus(self) -> list[str]:
        """List the nodes whose pod has no sign of a GPU."""
        pods = self.watch.pods
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            found = pool.map(lambda pod: pod.run(self._kubectl, _FIND_GPU, seconds=60), pods)
            return [pod.node for pod, said in zip(pods, found, strict=True) if not said]

    def pull(self, image: str) -> None:
        """Have each node pull an image, unless it has in this lease. The pods outlive a failure."""
        if image in self.image_ids:
            return
        if self._puller_is_stuck:
            raise PacelineError(f"The pods cannot pull {image}, as they are still pulling another image.")
        self._puller_is_stuck = True
        try:
            self._set_image(PULLER, image)
        except PacelineError:
            # The kubelet would go on trying, and a late success would be taken for the next image.
            with suppress(PacelineError):
                first = next(iter(self.image_ids.values()))
                self._set_image(PULLER, self._new_name(first), seconds=_RESET_SECONDS)
                self._puller_is_stuck = _digest(self._common_id(PULLER, image)) != _digest(first)
            raise
        self._puller_is_stuck = False
        self._check_same_user(image)
        self.image_ids[image] = self._common_id(PULLER, image)

    def use(self, image: str) -> None:
        """Have the main containers run an image as it was first pulled, wherever its tag has moved since."""
        self.pull(image)
        wanted = self.image_ids[image]
        if _digest(wanted) != self._running:
            self._running = None
            self._set_image(CONTAINER, self._new_name(wanted))
            self._running = _digest(self._common_id(CONTAINER, image))
        if _digest(wanted) != self._running:
            raise PacelineError(f"{image} was {wanted}, and the pods now run {self._running}. Name it by its digest.")

    def _check_same_user(self, image: str) -> None:
        """Refuse the puller's image if it has another user, who could not use what the pods have been sent."""
        pod = self.watch.pods[0]
        with suppress(KubectlError):  # An image need not have `id`.
            old, new = (pod.run(self._kubectl, "id -u", seconds=20, container=each) for each in (CONTAINER, PULLER))
            if old != new:
                raise InputError(
                    f"{image} runs as user {new.strip()}, and the other image as {old.strip()}. "
                    "Give both the same with securityContext.runAsUser in cluster.pod_template."
                )

    def _new_name(self, image_id: str) -> str:
        """Name an image anew: by its digest under a tag that runtimes ignore or, if it has none, by a part of its ID.

        A kubelet delays a container that returns to an image name, as if it had crashed, and then never starts it.
        """
        repository, at, digest = image_id.partition("@")
        self._changes += 1
        if not at:
            return image_id[: len(image_id) - self._changes % _ID_PREFIXES]
        return f"{repository}:paceline-{self._changes}@{digest}"

    def _set_image(self, container: str, image: str, *, seconds: float | None = None) -> None:
        """Restart a container of every pod in this image. Given `seconds`, earlier failures are waited out so long."""
        before = {pod.name: pod.running_id(container) for pod in self.watch.pods}
        self._raise_if_ended()
        self._kubectl.run("set", "image", "pods", *before, f"{container}={image}")

        def unchanged(pods: list[Pod]) -> list[Pod]:
            return [pod for pod in pods if pod.running_id(container) in (None, before.get(pod.name))]

        def explain() -> Wait:
            wait = why_pod_waits(self._kubectl, (unchanged(self.watch.pods) or self.watch.pods)[0], image)
            return Wait(wait.reason) if seconds else wait

        self._await(lambda pods: not unchanged(pods), explain, f"start {image}", seconds or self._wait_seconds)

    def _await(
        self, is_done: Callable[[list[Pod]], bool], explain: Callable[[], Wait], what: str, seconds: float
    ) -> None:
        deadline, wait = time.monotonic() + seconds, Wait("no reason is known")
        next_asking = time.monotonic() + _ASKING_SECONDS
        while True:
            self._raise_if_ended()
            if is_done(self.watch.pods):
                return
            if time.monotonic() > min(next_asking, deadline):
                with suppress(KubectlError):
                    wait = explain()
                reason, next_asking = wait.reason.rstrip(". "), time.monotonic() + _ASKING_SECONDS
                if wait.remedy:
                    raise _error_of(wait)(f"The pods cannot {what}: {reason}. {wait.remedy}")
                if time.monotonic() > deadline:
                    raise PacelineError(
                        f"The pods did not {what} within {format_duration(seconds)}: {reason}. "
                        "To wait longer, set cluster.queue_wait, and raise gate.budget by as much."
                    )
                self._status(f"Waiting for pods ({reason})")
            self.watch.wait(0.5)

    def _raise_if_ended(self) -> None:
        if found := why_ended(self.watch):
            raise PacelineError(f"{found.meaning} {found.remedy}")

    def _common_id(self, container: str, image: str) -> str:
        ids = {pod.node: pod.container(container)["imageID"].rpartition("://")[2] for pod in self.watch.pods}
        if len(set(map(_digest, ids.values()))) > 1:
            listed = ", ".join(f"{node} has {_digest(image_id)}" for node, image_id in ids.items())
            raise PacelineError(f"{image} differs between the nodes: {listed}. Name it by its digest.")
        return str(next(iter(ids.values())))

    def _is_autoscaled(self) -> bool:
        events = [event for pod in self.watch.pods if not pod.node for event in self._kubectl.events(pod.data)]
        return any(event["reason"] in _AUTOSCALER_EVENTS for event in events)

    def _beat_until(self, done: threading.Event) -> None:
        def beat(pod: Pod) -> None:
            with suppress(KubectlError):
                pod.run(self._kubectl, f": >{BEAT_FILE}", seconds=10)

        while not done.wait(BEAT_SECONDS):
            if not self.has_agents:
                with ThreadPoolExecutor(_AT_ONCE) as pool:
                    pool.map(beat, [pod for pod in self.watch.pods if pod.running])


@dataclass(frozen=True)
class PodLease(Lease):
    """A lease with its pods, which any `KubernetesCluster` can start agents in."""

    held: HeldPods = field(kw_only=True, compare=False)


def _error_of(wait: Wait) -> type[PacelineError]:
    if wait.remedy != PULL_REMEDY:
        return PacelineError
    # As containerd and CRI-O say it.
    return NoSuchImage if re.search(": not found|manifest unknown", wait.reason) else PullFailed


def _digest(image_id: str) -> str:
    return image_id.rpartition("@")[2]
