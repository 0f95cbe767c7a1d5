"""A process's place among tasks, in the variables of srun and mpirun: read from the user's, and written for ranks."""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from paceline.agent.node import free_port
from paceline.records.errors import InputError, PacelineError
from paceline.spec.cluster import ClusterSpec

_WAIT_SECONDS = 120
# What a rank inherits from its agent and needs inside a container too, for JAX to know that it is under Slurm.
JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST", "SLURMD_NODENAME")


class LauncherTask(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    # The same for all tasks of one start.
    key: str


def this_task() -> LauncherTask | None:
    """Return this process's task, or None unless a launcher started several."""
    env = os.environ
    # mpirun's come first, since it may itself run under Slurm.
    for names in (
        [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
        ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ):
        if all(name in env for name in names) and int(env[names[1]]) > 1:
            rank, ranks, local_rank, local_ranks = (int(env[name]) for name in names)
            return LauncherTask(rank, ranks, local_rank, local_ranks, env.get("PMIX_NAMESPACE", ""))
    if (ranks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1 or "SLURM_PTY_PORT" in env:
        return None
    # Such as 2(x3),1.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    local_ranks = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))][int(env["SLURM_NODEID"])]
    key = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    return LauncherTask(int(env["SLURM_PROCID"]), ranks, int(env["SLURM_LOCALID"]), local_ranks, key)


def launcher_variables(cluster: ClusterSpec, rank: int) -> dict[str, str | None]:
    """Correct what a rank would inherit of Slurm's and Open MPI's variables, which describe its agent."""
    if not cluster.shares_files:
        return {}
    variables: dict[str, str | None] = dict.fromkeys(os.environ.keys() & {"OMPI_MCA_orte_hnp_uri"})
    # A lone local rank keeps the shell's, as its command may call srun.
    if cluster.kind != "slurm" and (cluster.ranks == 1 or "SLURM_PROCID" not in os.environ):
        return variables
    node, local_rank = divmod(rank, cluster.processes)
    per_node = f"{cluster.processes}(x{cluster.nodes})" if cluster.nodes > 1 else cluster.processes
    values = {
        "PROCID": rank,
        "LOCALID": local_rank,
        "NODEID": node,
        "NTASKS_PER_NODE": cluster.processes,
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), cluster.ranks),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), cluster.nodes),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), per_node),
    }
    return variables | {f"SLURM_{name}": str(value) for name, value in values.items()}


def device_ids(gpus: int, index: int, sharers: int) -> str:
    """Write JAX_LOCAL_DEVICE_IDS for one of the processes that share so many GPUs."""
    each = gpus // sharers
    return ",".join(map(str, range(index * each, (index + 1) * each))) or str(index % gpus)


def _has_own_gpus() -> bool:
    """Tell whether srun has given each task its own GPUs, so that it sees no other's."""
    env = os.environ
    if binding := re.search(r"gpu:([^+]+)", env.get("SLURM_TRES_BIND") or f"gpu:{env.get('SLURM_GPU_BIND', '')}"):
        return "none" not in binding[1]
    return "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


@contextmanager
def rank_variables(task: LauncherTask, gpus: int) -> Iterator[dict[str, str]]:
    """Give the variables with which this task, which sees so many GPUs, joins the others.

    The first task names itself the coordinator in a file, in the working directory that all share.
    """
    variables = dict.fromkeys(("RANK", "JAX_PROCESS_ID"), str(task.rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "JAX_NUM_PROCESSES"), str(task.ranks))
    if gpus:
        share = (0, 1) if _has_own_gpus() else (task.local_rank, task.local_ranks)
        variables["JAX_LOCAL_DEVICE_IDS"] = device_ids(gpus, *share)
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        yield variables
        return
    if not task.key:
        raise InputError("This mpirun does not name its job. Export JAX_COORDINATOR_ADDRESS=HOST:PORT of rank 0.")
    note = Path(".paceline-coordinator-" + re.sub(r"[^\w.]", "-", task.key))
    try:
        if task.rank == 0:
            host = "127.0.0.1" if task.local_ranks == task.ranks else socket.gethostname()
            note.write_text(f"{host}:{free_port()}\n")
        yield variables | {"JAX_COORDINATOR_ADDRESS": _read(note)}
    finally:
        if task.rank == 0:
            note.unlink(missing_ok=True)


def _read(note: Path) -> str:
    """Wait for the coordinator's address to appear in this file."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        # Listing the folder makes NFS look again.
        if note in Path().iterdir() and (text := note.read_text()).endswith("\n"):
            return text.strip()
        time.sleep(0.1)
    raise PacelineError(
        f"Rank 0 wrote no {note.absolute()} within {_WAIT_SECONDS} s. Start in a folder that the nodes share, "
        "or export JAX_COORDINATOR_ADDRESS=HOST:PORT."
    )
