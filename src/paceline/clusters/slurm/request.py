"""Asking Slurm for nodes, and refusing at once what it would never grant."""

import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.clusters.slurm.commands import SlurmRefusal, parse_time, show, slurm
from paceline.clusters.slurm.queue import cancel_jobs, list_jobs
from paceline.clusters.timetable import Timetable
from paceline.records.errors import InputError, PacelineError
from paceline.spec.cluster import SlurmSpec
from paceline.spec.gpus import asks_for_gpus
from paceline.spec.units import format_duration

# What tells Slurm's commands how to reach it. Its other variables describe the job that we may be in.
_ACCESS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def request_options(cluster: SlurmSpec, timetable: Timetable) -> list[str]:
    """Write the options of sbatch and salloc. Each value is part of one argument, so it cannot be an option itself."""
    named = {
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "exclude": ",".join(cluster.exclude),
        # An exclusive job gets all of a node's cores, but not all of its memory.
        "mem": None if any(re.match(r"--mem(=|-per-)", option) for option in cluster.options) else "0",
    }
    return [
        *(f"--{name}={value}" for name, value in named.items() if value),
        *_with_gpus(cluster.options, cluster.gpus),
        f"--nodes={cluster.nodes}",
        "--exclusive",
        f"--time={timetable.minutes}",
        # Slurm itself drops a job that can no longer end by then, so it never pends for ever, watched or not.
        f"--deadline=now+{math.ceil(timetable.queue) + 60 * timetable.minutes}",
    ]


def _with_gpus(options: Sequence[str], gpus: int | None) -> list[str]:
    """Add the GPUs to the user's options, unless those ask for some. Of two --gres, Slurm would keep only the last."""
    if not gpus or asks_for_gpus(options):
        return list(options)
    gres = [option.removeprefix("--gres=") for option in options if option.startswith("--gres=")]
    others = [option for option in options if not option.startswith("--gres=")]
    return ["--gres=" + ",".join([f"gpu:{gpus}", *gres[-1:]]), *others]


def check_request(cluster: SlurmSpec, timetable: Timetable) -> None:
    """Raise InputError if Slurm refuses the job, or would let it pend for ever."""
    options = request_options(cluster, timetable)
    try:
        slurm("sbatch", "--test-only", *options, script="#!/bin/sh\n", env=_outside_any_job())
    except SlurmRefusal as refusal:
        partitions = slurm("sinfo", "--noheader", "--summarize", "--format=%P (%D nodes, time limit %l)").splitlines()
        remedy = "Change the cluster section."
        if cluster.gpus:
            remedy += f" It asks for {cluster.gpus} GPUs a node: set cluster.gpus to the nodes' number, or to null."
        raise InputError(
            f"Slurm refuses the job: {refusal}\nIt was asked for {shlex.join(options)}\n"
            f"{_obstacles(cluster, timetable) or remedy} "
            f"The partitions are: {', '.join(partitions)}."
        ) from None
    # By default Slurm accepts a job beyond its partition's limits, and lets it pend.
    if obstacles := _obstacles(cluster, timetable):
        raise InputError(obstacles)


def _obstacles(cluster: SlurmSpec, timetable: Timetable) -> str:
    """Say why none of the partitions can run the job. It is empty if any of them might."""
    if any(each.startswith(("-p", "--partition")) for each in cluster.options):
        return ""
    names = cluster.partition or os.environ.get("SBATCH_PARTITION") or _default_partition()
    try:
        found = [_obstacle(show("partition", name), cluster, timetable) or "" for name in names.split(",") if name]
    except SlurmRefusal:  # There is no such partition, which sbatch says better.
        return ""
    return " ".join(found) if all(found) else ""


def _default_partition() -> str:
    names = slurm("sinfo", "--noheader", "--format=%P").split()
    return next((name.removesuffix("*") for name in names if name.endswith("*")), "")


def _obstacle(partition: Mapping[str, str], cluster: SlurmSpec, timetable: Timetable) -> str | None:
    name, least, most = (partition[key] for key in ("PartitionName", "MinNodes", "MaxNodes"))
    if partition["State"] != "UP":
        return f"Partition {name} is {partition['State']}, so the job would not start. Set another cluster.partition."
    # A QOS or a reservation may lift the limits, and then only Slurm can tell.
    if cluster.qos or any(option.startswith("--reservation") for option in cluster.options):
        return None
    if cluster.nodes < int(least) or (most.isdigit() and cluster.nodes > int(most)):
        limits = f"MinNodes={least} and MaxNodes={most}"
        return f"Partition {name} has {limits}, and cluster.nodes is {cluster.nodes}. Change one of the two."
    if 60 * timetable.minutes > (limit := parse_time(partition["MaxTime"])):
        needs, fits = format_duration(60 * timetable.minutes), format_duration(limit + (timetable.queue_wait or 0))
        return (
            f"Partition {name} has MaxTime={partition['MaxTime']}, and the budget needs {needs}. "
            f"Set gate.budget to {fits} or less, or set another cluster.partition."
        )
    return None


def submit_job(
    cluster: SlurmSpec, timetable: Timetable, argv: Sequence[str], *, name: str, log: Path, env: Mapping[str, str]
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
    except SlurmRefusal as refusal:
        raise InputError(f"Slurm refuses the job: {refusal}") from None
    # A site's wrapper may print first, and a federation adds the cluster's name.
    return answer.rpartition("\n")[2].partition(";")[0]


@contextmanager
def allocate(cluster: SlurmSpec, timetable: Timetable, *, name: str) -> Iterator[str]:
    """Wait for nodes and hold them, as salloc does. Gives the job's id."""
    options = [*request_options(cluster, timetable), f"--job-name={name}", "--no-shell"]
    try:
        try:
            wait = math.ceil(timetable.queue)
            slurm("salloc", *options, f"--immediate={wait}", env=_outside_any_job(), wait=wait)
        except SlurmRefusal as refusal:
            raise PacelineError(f"No nodes came free within {format_duration(timetable.queue)}: {refusal}") from None
        yield list_jobs(name, os.getuid())[-1].id
    finally:
        cancel_jobs(name, os.getuid())


def _file_pattern(path: Path) -> str:
    """Escape a path for --output.

    Slurm expands % in a file's name, unless the name has a backslash, and then it takes backslashes as escapes.
    """
    return str(path).replace("\\", "\\\\") if "\\" in str(path) else str(path).replace("%", "%%")


def _outside_any_job() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _ACCESS or not name.startswith("SLURM")}
