"""Finds the cluster that a spec names. This is the only file that knows every kind."""

from paceline.clusters.base import Cluster, Scheduler
from paceline.clusters.kubernetes.cluster import KubernetesCluster
from paceline.clusters.local import LocalCluster
from paceline.clusters.slurm.cluster import SlurmCluster
from paceline.clusters.ssh import SshCluster
from paceline.clusters.timetable import Timetable, timetable_of
from paceline.records.errors import InputError
from paceline.spec.cluster import KubernetesSpec, SlurmSpec, SshSpec
from paceline.spec.model import Spec


def cluster_of(spec: Spec, timetable: Timetable | None = None) -> Cluster:
    """Return the spec's cluster, without contacting it. By default its time limits follow from the budget."""
    if isinstance(spec.cluster, SlurmSpec):
        return SlurmCluster(spec.cluster, timetable or timetable_of(spec))
    if isinstance(spec.cluster, SshSpec):
        return SshCluster(spec.cluster, spec.folder)
    if isinstance(spec.cluster, KubernetesSpec):
        return KubernetesCluster(spec, timetable or timetable_of(spec))
    return LocalCluster(spec.cluster.nodes)


def scheduler_of(spec: Spec) -> Scheduler:
    """Return the scheduler of a spec that runs as a job."""
    if not (scheduler := cluster_of(spec).scheduler):
        raise InputError(f"A {spec.cluster.kind} cluster has no jobs. Was the run folder's run.json edited?")
    return scheduler
