"""Kubernetes as a scheduler: a run's Job behind the `NodeScheduler` interface."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import TYPE_CHECKING

from paceline.clusters.base import JobState, Lease
from paceline.clusters.kubernetes.job import delete_job, job_state
from paceline.clusters.kubernetes.kubectl import Kubectl
from paceline.records.progress import Progress
from paceline.records.run import Job

if TYPE_CHECKING:
    from paceline.clusters.kubernetes.cluster import KubernetesCluster


class KubernetesScheduler:
    name = "Kubernetes"

    def __init__(self, cluster: "KubernetesCluster") -> None:
        self._cluster = cluster

    def request(self) -> list[str]:
        return self._cluster.request()

    def place(self) -> dict[str, str]:
        return asdict(self._cluster.kubectl)

    def lease(self, job: Job, progress: Progress) -> AbstractContextManager[Lease]:
        return self._cluster.lease(progress, name=job.name, kubectl=_kubectl_of(job))

    def state(self, job: Job) -> JobState | None:
        return job_state(_kubectl_of(job), job.name)

    def cancel(self, job: Job) -> None:
        delete_job(_kubectl_of(job), job.name)


def _kubectl_of(job: Job) -> Kubectl:
    return Kubectl(job.place.get("context", ""), job.place.get("namespace", ""))
