"""Asking Slurm for nodes, and refusing at once what it would never grant."""

import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.clusters.slurm.commands import Refused, seconds, show, slurm
from paceline.clusters.slurm.queue import cancel_jobs, list_jobs
from paceline.clusters.timetable import Timetable
from paceline.records.errors import InputError, PacelineError
from paceline.spec.cluster import ClusterSpec
from paceline.spec.units import format_duration

# What tells Slurm's commands how to reach it. Its other variables describe the job that we may be in.
_ACCESS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def request_options(cluster: ClusterSpec, timetable: Timetable) -> list[str]:
    """Each value is part of one argument, so it can be neither an option nor a command."""
    named = {
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "gres": cluster.gpus and f"gpu:{cluster.gpus}",
        "exclude": ",".join(cluster.exclude),
        # An exclusive job gets all of a node's cores, but not all of its memory.
        "mem": not any(option.startswith("--mem") for option in cluster.options) and "0",
    }
    return [
        *(f"--{name}={value}" for name, value in named.items() if value),
        *cluster.options,
        f"--nodes={cluster.nodes}",
        "--exclusive",
        f"--time={timetable.minutes}",
        # Slurm itself drops a job that can no longer end by then, so it never pends for ever, watched or not.
        f"--deadline=now+{math.ceil(timetable.queue) + 60 * timetable.minutes}",
    ]


def check_request(cluster: ClusterSpec, timetable: Timetable) -> None:
    options = request_options(cluster, timetable)
    try:
        slurm("sbatch", "--test-only", *options, script="#!/bin/sh\n", env=_outside_any_job())
    except Refused as refusal:
        partitions = slurm("sinfo", "--noheader", "--summarize", "--format=%P (%D nodes, time limit %l)").splitlines()
        raise InputError(
            f"Slurm refuses the job: {refusal}\nIt was asked for {shlex.join(options)}\n"
            f"{_obstacles(cluster, timetable) or 'Change the cluster section.'} "
            f"The partitions are: {', '.join(partitions)}."
        ) from None
    # By default Slurm accepts a job beyond its partition's limits, and lets it pend.
    if obstacles := _obstacles(cluster, timetable):
        raise InputError(obstacles)


def _obstacles(cluster: ClusterSpec, timetable: Timetable) -> str:
    """Empty if any of the partitions might run it."""
    if any(each.startswith(("-p", "--partition")) for each in cluster.options):
        return ""
    names = cluster.partition or os.environ.get("SBATCH_PARTITION") or _default_partition()
    try:
        found = [_obstacle(show("partition", name), cluster, timetable) or "" for name in names.split(",") if name]
    except Refused:  # There is no such partition, which sbatch says better.
        return ""
    return " ".join(found) if all(found) else ""


def _default_partition() -> str:
    names = slurm("sinfo", "--noheader", "--format=%P").split()
    return next((name.removesuffix("*") for name in names if name.endswith("*")), "")


def _obstacle(partition: Mapping[str, str], cluster: ClusterSpec, timetable: Timetable) -> str | None:
    name, least, most = (partition[key] for key in ("PartitionName", "MinNodes", "MaxNodes"))
    if partition["State"] != "UP":
        return f"Partition {name} is {partition['State']}, so the job would not start. Set another cluster.partition."
    # A QOS or a reservation may lift the limits, and then only Slurm can tell.
    if cluster.qos or any(option.startswith("--reservation") for option in cluster.options):
        return None
    if cluster.nodes < int(least) or (most.isdigit() and cluster.nodes > int(most)):
        limits = f"MinNodes={least} and MaxNodes={most}"
        return f"Partition {name} has {limits}, and cluster.nodes is {cluster.nodes}. Change one of the two."
    if 60 * timetable.minutes > (limit := seconds(partition["MaxTime"])):
        needs, fits = format_duration(60 * timetable.minutes), format_duration(limit + (timetable.set_aside or 0))
        return (
            f"Partition {name} has MaxTime={partition['MaxTime']}, and the budget needs {needs}. "
            f"Set gate.budget to {fits} or less, or set another cluster.partition."
        )
    return None


def submit_job(
    cluster: ClusterSpec, timetable: Timetable, argv: Sequence[str], *, name: str, log: Path, env: Mapping[str, str]
) -> str:
    """Have the first node run `argv`, in this environment plus `env`. Returns the job's id."""
    options = [
        *request_options(cluster, timetable),
        f"--job-name={name}",
        f"--output={_file_pattern(log)}",
        "--open-mode=append",
        "--export=ALL",
        "--no-requeue",
        # The controller outlives the loss of another node, to say which it was.
        "--no-kill",
    ]
    script = f"#!/bin/sh\nexec {shlex.join(argv)}\n"
    try:
        answer = slurm("sbatch", "--parsable", *options, script=script, env={**_outside_any_job(), **env})
    except Refused as refusal:
        raise InputError(f"Slurm refuses the job: {refusal}") from None
    # A site's wrapper may print first, and a federation adds the cluster's name.
    return answer.rpartition("\n")[2].partition(";")[0]


@contextmanager
def borrow_nodes(cluster: ClusterSpec, timetable: Timetable, *, name: str) -> Iterator[str]:
    """Hold nodes for this process. Gives the job's id."""
    options = [*request_options(cluster, timetable), f"--job-name={name}", "--no-shell"]
    try:
        try:
            wait = math.ceil(timetable.queue)
            slurm("salloc", *options, f"--immediate={wait}", env=_outside_any_job(), wait=wait)
        except Refused as refusal:
            raise PacelineError(f"No nodes came free within {format_duration(timetable.queue)}: {refusal}") from None
        yield list_jobs(name, os.getuid())[-1].id
    finally:
        cancel_jobs(name, os.getuid())


def _file_pattern(path: Path) -> str:
    """Slurm expands % in a file's name, unless the name has a backslash, and then it takes backslashes as escapes."""
    return str(path).replace("\\", "\\\\") if "\\" in str(path) else str(path).replace("%", "%%")


def _outside_any_job() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _ACCESS or not name.startswith("SLURM")}
