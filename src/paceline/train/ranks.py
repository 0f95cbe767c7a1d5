"""Joining the other processes of a launch."""

import os

import jax

from paceline.pipeline.processes import connect, initialize


def join_ranks(*, pipelined: bool = False, devices: int = 1) -> int:
    """Connect to the launch's other processes, and return how many devices there are in all.

    A CPU is split into virtual devices so that there are `devices`. Those do not count.
    """
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    flags = os.environ.get("XLA_FLAGS", "")
    count_is_set = "JAX_NUM_CPU_DEVICES" in os.environ or "host_platform_device_count" in flags
    per_rank = devices // ranks if not count_is_set and devices % ranks == 0 else 1
    if per_rank > 1:
        jax.config.update("jax_num_cpu_devices", per_rank)  # type: ignore[no-untyped-call, unused-ignore]
    if ranks > 1 and pipelined:
        initialize()
    elif ranks > 1:
        connect(os.environ["JAX_COORDINATOR_ADDRESS"], ranks, int(os.environ["RANK"]))
    return jax.device_count() // (per_rank if jax.default_backend() == "cpu" else 1)
