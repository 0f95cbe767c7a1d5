"""Works out whether the built-in trainer will fit, by arithmetic, without JAX or a node."""

from paceline.agent.node import find_gpus
from paceline.clusters.registry import cluster_of
from paceline.frameworks.peaks import gpu_named, memory_of, memory_table
from paceline.launch.plan import arm_workload
from paceline.records.base import Record
from paceline.records.evidence import Gpu
from paceline.spec.load import LoadedSpec
from paceline.train.config import parse_config
from paceline.train.errors import ConfigError
from paceline.train.estimate import estimate
from paceline.train.layout import batch_size, fewest_devices, lay_out

# The GPU profiles give XLA this much, or more.
USABLE_SHARE = 0.9


class Sizing(Record, frozen=True):
    parameters: int
    trained_parameters: int
    flops_per_token: float
    flops_per_step: float
    devices: int
    batch: int
    seq_len: int
    layout: dict[str, int]
    bytes_per_device: int
    # The same, by use.
    memory: dict[str, int]
    # By the name of a GPU.
    fits_on: dict[str, bool]
    # On the GPU that was named, or that this machine has.
    fits: bool | None


def estimate_size(loaded: LoadedSpec, *, devices: int | None, gpu: str | None) -> Sizing:
    """Estimate the trainer's work and memory, for these devices or else for those that the spec or this machine has."""
    cluster = loaded.spec.cluster
    here = [] if cluster_of(loaded.spec).remote else list(map(Gpu.model_validate, find_gpus()))
    room = gpu_named(gpu).memory_bytes if gpu else next(map(memory_of, here), None)
    try:
        config = parse_config(arm_workload(loaded.spec, "baseline", ()).options)
        known = devices or (cluster.gpus or 0) * cluster.nodes or len(here)
        count = known or max(cluster.ranks, fewest_devices(config))
        layout = lay_out(config, count, batch=batch_size(config, known or cluster.ranks))
    except ConfigError as error:
        raise loaded.document.error(("baseline", "options", error.option), str(error)) from None
    found = estimate(config, layout)
    total = sum(found.memory.values())
    return Sizing(
        **vars(found),
        flops_per_step=found.flops_per_token * layout.batch * config.seq_len,
        devices=count,
        batch=layout.batch,
        seq_len=config.seq_len,
        layout={"stages": layout.stages, **layout.mesh, "microbatches": layout.microbatches},
        bytes_per_device=total,
        fits_on={name: total <= USABLE_SHARE * size for name, size in memory_table().items()},
        fits=total <= USABLE_SHARE * room if room else None,
    )
