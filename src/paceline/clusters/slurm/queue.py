"""What Slurm's queue says of our jobs."""

import os
import time
from typing import NamedTuple

from paceline.clusters.base import Lease
from paceline.clusters.slurm.commands import SlurmRefusal, parse_time, show, slurm
from paceline.records.errors import InputError
from paceline.spec.cluster import SlurmSpec

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"REVOKED", "SPECIAL_EXIT", "TIMEOUT"}


class QueuedJob(NamedTuple):
    """One row of squeue."""

    id: str
    state: str
    nodes: str
    batch_host: str
    reason: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def active(self) -> bool:
        """Whether it may still do work. A job on a dead node can stay COMPLETING for hours, so that does not count."""
        return not self.ended and self.state != "COMPLETING"

    @property
    def lost_its_controller(self) -> bool:
        """Whether the node that ran its script has failed. With --no-kill, Slurm only takes it out of the job."""
        if self.state not in ("RUNNING", "FAILED") or not self.nodes:
            return self.state == "NODE_FAIL"
        return self.batch_host not in expand_hosts(self.nodes)


def list_jobs(name: str, user: int) -> list[QueuedJob]:
    """List a user's jobs of this name, oldest first. Slurm remembers an ended job for a few minutes."""
    query = (f"--name={name}", f"--user={user}", "--all", "--states=all", "--sort=i", "--format=%i|%T|%N|%B|%r")
    return [QueuedJob(*row.split("|", 4)) for row in slurm("squeue", "--noheader", *query).splitlines() if "|" in row]


def await_end(name: str, user: int, *, cancel: bool = False) -> list[QueuedJob]:
    """Give jobs that are ending a quarter of a minute to free their nodes."""
    for pause in (0.25, 0.5, 1, 2, 4, 8):
        # Each time, because a controller may just have submitted its replacement.
        if cancel:
            slurm("scancel", f"--name={name}", f"--user={user}")
        time.sleep(pause)
        jobs = list_jobs(name, user)
        if all(job.ended for job in jobs):
            break
    return jobs


def cancel_jobs(name: str, user: int) -> None:
    await_end(name, user, cancel=True)


def surrounding_job() -> str | None:
    """Return the id of the allocation that this process is in."""
    return os.environ.get("SLURM_JOB_ID")


def lease_of(job: str, cluster: SlurmSpec) -> Lease:
    """Choose the nodes to use among those of a running job."""
    try:
        rows = slurm("squeue", "--noheader", f"--jobs={job}", "--states=running,configuring", "--format=%A %L %N")
    except SlurmRefusal:  # Slurm has forgotten it.
        rows = ""
    # One task of an array has the array's own ID, for which all of its tasks are listed.
    if not (row := next((row for row in map(str.split, rows.splitlines()) if row[0] == job), None)):
        raise InputError(f"SLURM_JOB_ID is {job}, and that job is not running. Unset it to submit a new one.")
    _, left, nodes = row
    excluded = expand_hosts(",".join(cluster.exclude)) if cluster.exclude else []
    hosts = [host for host in expand_hosts(nodes) if host not in excluded]
    if len(hosts) < cluster.nodes:
        raise InputError(
            f"cluster.nodes is {cluster.nodes}, and job {job}, which this is running in, has {len(hosts)} to use "
            f"({nodes}). Allocate more, or run this outside any allocation."
        )
    address = show("node", hosts[0])["NodeAddr"] if cluster.nodes > 1 else "127.0.0.1"
    return Lease(tuple(hosts[: cluster.nodes]), address, deadline=time.monotonic() + parse_time(left), job=job)


def expand_hosts(expression: str) -> list[str]:
    return slurm("scontrol", "--", "show", "hostnames", expression).split()
