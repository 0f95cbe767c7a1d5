"""A Kubernetes cluster: one Indexed Job holds a pod on each node for the whole run."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import yaml

from paceline.clusters.base import Allocation, Lease
from paceline.clusters.kubernetes.agents import PodAgents, agent_command
from paceline.clusters.kubernetes.causes import PULL_REMEDY
from paceline.clusters.kubernetes.checks import check_access, check_job, check_queue
from paceline.clusters.kubernetes.job import created_job
from paceline.clusters.kubernetes.kubectl import Kubectl
from paceline.clusters.kubernetes.lease import HeldPods, PodLease, PullFailed
from paceline.clusters.kubernetes.manifest import active_seconds, job_manifest
from paceline.clusters.kubernetes.nodes import eligible_nodes, gpu_request, shortage
from paceline.clusters.kubernetes.pods import PodWatch
from paceline.clusters.kubernetes.scheduler import KubernetesScheduler
from paceline.clusters.pipes import piped_agents
from paceline.clusters.timetable import Timetable
from paceline.records.base import ARMS
from paceline.records.errors import InputError, PacelineError
from paceline.records.progress import QUIET, Progress
from paceline.spec.cluster import KubernetesSpec
from paceline.spec.gpus import meant_for_cpu
from paceline.spec.model import Spec
from paceline.spec.pod_template import SCRATCH, Manifest, own_container


class KubernetesCluster:
    """The spec's images must be named as a kubelet takes them."""

    remote = True
    needs_job = True

    def __init__(self, spec: Spec, timetable: Timetable) -> None:
        assert isinstance(spec.cluster, KubernetesSpec)
        self._spec, self._cluster, self._timetable = spec, spec.cluster, timetable
        self._template_image: str | None = own_container(spec.cluster.pod_template).get("image")
        self.scheduler = KubernetesScheduler(self)

    @cached_property
    def kubectl(self) -> Kubectl:
        return Kubectl.current(self._cluster.namespace)

    def request(self) -> list[str]:
        """Return the lines of the Job's manifest, without asking the cluster."""
        job, _ = self._plan("paceline-RUN", None, afresh=self._has_tags)
        notes = [f"# The pods also pull {image}, and change to it for its launches." for image in self._images()[1:]]
        if not self._cluster.gpus and not meant_for_cpu(self._spec) and not gpu_request(self._spec, "", None):
            notes.append("# As cluster.gpus is not set, each pod will ask for all the GPUs that the nodes advertise.")
        return [*notes, *yaml.dump(job, Dumper=_ManifestDumper, sort_keys=False, width=1000).splitlines()]

    def check(self, *, detach: bool = False) -> None:
        self._images()
        check_access(self.kubectl)
        if self._cluster.queue:
            check_queue(self.kubectl, self._cluster.queue)
        job, lacking = self._plan(_new_name(), eligible_nodes(self.kubectl, self._cluster), afresh=self._has_tags)
        if lacking and not (self._cluster.queue or self._cluster.queue_wait):
            raise InputError(f"{lacking}. Ask for less or, if an autoscaler adds nodes, set cluster.queue_wait.")
        check_job(self.kubectl, job, queued=bool(self._cluster.queue))

    @contextmanager
    def lease(
        self, progress: Progress = QUIET, *, name: str | None = None, kubectl: Kubectl | None = None
    ) -> Iterator[Lease]:
        """Create the Job, and hold its pods once they run and their nodes have both arms' images."""
        name, kubectl = name or _new_name(), kubectl or self.kubectl
        nodes = eligible_nodes(kubectl, self._cluster)
        if nodes is None and not meant_for_cpu(self._spec) and not gpu_request(self._spec, "", None):
            progress.say("The pods ask for no GPUs, as you may not list the nodes. For GPUs, set cluster.gpus.")
        notes = []
        if self._cluster.setup and len(self._images()) > 1:
            notes.append("cluster.setup runs once. A change of image undoes all that it did outside the pods' volumes.")
        with ExitStack() as job:
            try:
                lease = job.enter_context(self._held(name, kubectl, nodes, progress, afresh=self._has_tags))
            except PullFailed as failure:
                # A new Job would lose its place in a queue.
                has_policy = "imagePullPolicy" in own_container(self._cluster.pod_template)
                if self._cluster.queue or has_policy or not self._has_tags:
                    raise
                lease = job.enter_context(self._held(name, kubectl, nodes, progress, afresh=False))
                why = str(failure).removesuffix(f" {PULL_REMEDY}")
                notes.append(f"An image could not be pulled, so the nodes' copies ran. They may be old. {why}")
            yield replace(lease, notes=tuple(notes))

    @contextmanager
    def _held(
        self, name: str, kubectl: Kubectl, nodes: list[Manifest] | None, progress: Progress, *, afresh: bool
    ) -> Iterator[PodLease]:
        job, lacking = self._plan(name, nodes, afresh=afresh)
        latest = time.monotonic() + active_seconds(self._timetable)
        with created_job(kubectl, job) as uid, PodWatch(kubectl, name, uid).following() as watch:
            held = HeldPods(watch, wait_seconds=self._timetable.queue, status=progress.status)
            with held.kept_alive():
                held.await_start(self._cluster.nodes, self._images()[0], lacking)
                self._check_advertised_gpus(held, nodes)
                for image in self._images():
                    held.pull(image)
                yield PodLease(
                    hosts=tuple(pod.node for pod in watch.pods),
                    coordinator_host=watch.pods[0].address,
                    deadline=min(latest, time.monotonic() + 60 * self._timetable.minutes),
                    job=name,
                    scratch=SCRATCH,
                    held=held,
                )

    def _check_advertised_gpus(self, held: HeldPods, nodes: list[Manifest] | None) -> None:
        """Refuse pods that hold GPUs and cannot see them. Preflight only checks a count that the spec gives."""
        gpus = gpu_request(self._spec, self._images()[0], nodes)
        if self._cluster.gpus or not (gpus and gpus.count) or meant_for_cpu(self._spec):
            return
        if hosts := held.nodes_without_gpus():
            raise PacelineError(
                f"The pods on {', '.join(hosts)} were given {gpus.count} of {gpus.resource}, and have no GPU device. "
                "Check the device plugin, and whether cluster.pod_template needs a runtimeClassName. "
                "Set JAX_PLATFORMS=cpu in baseline.env if the CPU is meant."
            )

    @property
    def _has_tags(self) -> bool:
        """Whether an image may be a registry's tag, and not a digest or one that was loaded onto the nodes."""
        return not all(image.startswith("localhost/") or "@" in image for image in self._images())

    def agent_commands(self, lease: Lease, agent: Path) -> list[list[str]]:
        if isinstance(lease, PodLease):
            kubectl, pods = lease.held.watch.kubectl, [pod.name for pod in lease.held.watch.pods]
        else:
            kubectl = Kubectl(namespace=self._cluster.namespace or "")
            pods = [f"{lease.job}-{node}-xxxxx" for node in range(len(lease.hosts))]
        python = self._cluster.python
        return [agent_command(kubectl, pods[node], node, host, python) for node, host in enumerate(lease.hosts)]

    @contextmanager
    def agents(self, lease: Lease, agent: Path, image: str | None) -> Iterator[Allocation]:
        assert isinstance(lease, PodLease)
        held = lease.held
        image = image or self._template_image or next(iter(held.image_ids))
        held.use(image)
        with piped_agents(self.agent_commands(lease, agent), send=agent) as pipes:
            held.has_agents = True
            try:
                yield PodAgents(pipes, held, held.image_ids[image])
            finally:
                held.has_agents = False

    def _images(self) -> list[str]:
        """List the arms' images, each once."""
        images = {arm: self._spec.stack(arm).image or self._template_image for arm in ARMS}
        for arm, image in images.items():
            if not image:
                raise InputError(
                    f"On Kubernetes each arm runs in an image, and the {arm} has none. Set {arm}.image, or give the "
                    "container in cluster.pod_template an image."
                )
        return list(dict.fromkeys(filter(None, images.values())))

    def _plan(self, name: str, nodes: list[Manifest] | None, *, afresh: bool) -> tuple[Manifest, str | None]:
        """Return the Job for these nodes, if they are known, and what they lack for it."""
        image = self._images()[0]
        gpus = gpu_request(self._spec, image, nodes)
        job = job_manifest(self._cluster, self._timetable, name=name, image=image, gpus=gpus, afresh=afresh)
        return job, None if nodes is None else shortage(nodes, self._cluster.nodes, gpus)


class _ManifestDumper(yaml.SafeDumper):
    """Writes a script as a block of lines."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _new_name() -> str:
    return f"paceline-{secrets.token_hex(4)}"
