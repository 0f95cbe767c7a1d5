"""The variables that tell a rank who it is, where the others are, and which GPUs are its own."""

import re
from collections.abc import Iterable, Mapping, Sequence

from paceline.agent.gpus.devices import VISIBILITY
from paceline.clusters.tasks import device_ids, launcher_variables
from paceline.frameworks.base import Placement
from paceline.launch.ranks.slot import RankSlot
from paceline.records.evidence import Gpu

# JAX gives one GPU to each process that these start.
_LAUNCHER = re.compile(
    r"""
    (?: ^ | [;&|(] ) \s*              # A word of the command, or a command in a shell's script,
    (?: (?: exec | \w+=\S* ) \s+ )*   # after any `exec` and NAME=VALUE.
    (?: [^\s=]*/ )? (?: mpirun | mpiexec | srun ) (?!\S)
    """,
    re.M | re.X,
)


def rank_variables(slot: RankSlot, place: Placement, argv: Iterable[str]) -> Mapping[str, str | None]:
    """Return the variables of a rank with this command. None unsets one."""
    cluster = place.cluster
    node, local_rank = divmod(slot.rank, cluster.processes)
    host = f"[{slot.coordinator_host}]" if ":" in slot.coordinator_host else slot.coordinator_host
    variables = {
        "RANK": slot.rank,
        "WORLD_SIZE": cluster.ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": cluster.processes,
        "NODE_RANK": node,
        "NNODES": cluster.nodes,
        "MASTER_ADDR": slot.coordinator_host,
        "MASTER_PORT": slot.coordinator_port,
        "JAX_COORDINATOR_ADDRESS": f"{host}:{slot.coordinator_port}",
        "JAX_NUM_PROCESSES": cluster.ranks,
        "JAX_PROCESS_ID": slot.rank,
        "JAX_COMPILATION_CACHE_DIR": place.compile_cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        # Steps held back in a buffer would look like a hang.
        "PYTHONUNBUFFERED": 1,
    }
    if place.gpus and not any(map(_LAUNCHER.search, argv)):
        variables["JAX_LOCAL_DEVICE_IDS"] = device_ids(len(place.gpus), *slot.share)
    return {**launcher_variables(cluster, slot.rank), **{name: str(value) for name, value in variables.items()}}


def gpus_left_by(env: Mapping[str, str | None], gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Return as many of a node's GPUs as an arm's own *_VISIBLE_DEVICES list."""
    count = len(gpus)
    for name in VISIBILITY[gpus[0].vendor] if gpus else ():
        if (value := env.get(name)) is not None:
            entries = [entry.strip() for entry in value.split(",")]
            count = min(count, next((at for at, entry in enumerate(entries) if entry in ("", "-1")), len(entries)))
    return tuple(gpus[:count])
