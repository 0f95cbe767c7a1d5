"""What Slurm's queue says of our jobs."""

import os
import time
from typing import NamedTuple

from paceline.clusters.slurm.commands import Refused, seconds, show, slurm
from paceline.records.errors import InputError
from paceline.spec.cluster import ClusterSpec

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"REVOKED", "SPECIAL_EXIT", "TIMEOUT"}


class Queued(NamedTuple):
    id: str
    state: str
    nodes: str
    reason: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def active(self) -> bool:
        """A job on a dead node can stay COMPLETING for hours."""
        return not self.ended and self.state != "COMPLETING"


class Held(NamedTuple):
    """Nodes of a running job."""

    job: str
    hosts: tuple[str, ...]
    # Where ranks reach the first.
    address: str
    # When Slurm takes them back, on the monotonic clock.
    until: float


def list_jobs(name: str, user: int) -> list[Queued]:
    """Oldest first. Slurm remembers an ended job for a few minutes."""
    query = (f"--name={name}", f"--user={user}", "--all", "--states=all", "--sort=i", "--format=%i|%T|%N|%r")
    return [Queued(*row.split("|", 3)) for row in slurm("squeue", "--noheader", *query).splitlines() if "|" in row]


def await_end(name: str, user: int, *, cancel: bool = False) -> list[Queued]:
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
    """The allocation that this process is in."""
    return os.environ.get("SLURM_JOB_ID")


def held_nodes(job: str, cluster: ClusterSpec) -> Held:
    try:
        rows = slurm("squeue", "--noheader", f"--jobs={job}", "--states=running,configuring", "--format=%A %L %N")
    except Refused:  # Slurm has forgotten it.
        rows = ""
    # One task of an array has the array's own ID, for which all of its tasks are listed.
    if not (row := next((row for row in map(str.split, rows.splitlines()) if row[0] == job), None)):
        raise InputError(f"SLURM_JOB_ID is {job}, and that job is not running. Unset it to submit a new one.")
    _, left, nodes = row
    excluded = _hosts(",".join(cluster.exclude)) if cluster.exclude else []
    hosts = [host for host in _hosts(nodes) if host not in excluded]
    if len(hosts) < cluster.nodes:
        raise InputError(
            f"cluster.nodes is {cluster.nodes}, and job {job}, which this is running in, has {len(hosts)} to use "
            f"({nodes}). Allocate more, or run this outside any allocation."
        )
    address = show("node", hosts[0])["NodeAddr"] if cluster.nodes > 1 else "127.0.0.1"
    return Held(job, tuple(hosts[: cluster.nodes]), address, time.monotonic() + seconds(left))


def _hosts(expression: str) -> list[str]:
    return slurm("scontrol", "--", "show", "hostnames", expression).split()
