"""The variables that tell a rank who it is, where the others are, and which GPUs are its own."""

from collections.abc import Mapping

from paceline.frameworks.base import Placement
from paceline.launch.ranks.slot import RankSlot


def rank_variables(slot: RankSlot, place: Placement, given: Mapping[str, str]) -> Mapping[str, str | None]:
    """Return a rank's variables. `given` are those that its stack has, and None unsets one."""
    cluster = place.cluster
    node, local_rank = divmod(slot.rank, cluster.processes)
    variables = {
        "RANK": slot.rank,
        "WORLD_SIZE": cluster.ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": cluster.processes,
        "NODE_RANK": node,
        "NNODES": cluster.nodes,
        "MASTER_ADDR": slot.coordinator_host,
        "MASTER_PORT": slot.coordinator_port,
        "JAX_COORDINATOR_ADDRESS": f"{slot.coordinator_host}:{slot.coordinator_port}",
        "JAX_NUM_PROCESSES": cluster.ranks,
        "JAX_PROCESS_ID": slot.rank,
        "JAX_COMPILATION_CACHE_DIR": place.compile_cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        # Steps held back in a buffer would look like a hang.
        "PYTHONUNBUFFERED": 1,
    }
    index, sharers = slot.share
    if sharers > 1 and (each := len(slot.machine.gpus) // sharers):
        variables["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(index * each, (index + 1) * each)))
    return {name: str(value) for name, value in variables.items()}
