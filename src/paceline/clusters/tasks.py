"""Finds this process's place among the tasks that the user's own srun or mpirun started."""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from paceline.agent.node import find_gpus, free_port
from paceline.records.errors import InputError, PacelineError

_WAIT_SECONDS = 120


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


@contextmanager
def rank_variables(task: LauncherTask) -> Iterator[dict[str, str]]:
    """Give the variables with which this task joins the others.

    The first task names itself the coordinator in a file, in the working directory that all share.
    """
    variables = {"RANK": str(task.rank), "WORLD_SIZE": str(task.ranks)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    each = (len(visible.split(",")) if visible else len(find_gpus())) // task.local_ranks
    if task.local_ranks > 1 and each:
        variables["JAX_LOCAL_DEVICE_IDS"] = ",".join(str(task.local_rank * each + index) for index in range(each))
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
