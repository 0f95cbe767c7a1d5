"""The GPUs that a job holds. A step gets only those that were requested, unless it asks for them."""

import re
from collections import Counter
from collections.abc import Sequence

from paceline.clusters.slurm.commands import slurm
from paceline.clusters.slurm.queue import expand_hosts

_NODES = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.M)
# Such as gpu:h100:8(IDX:0-7), or gpu(CNT:8) where gres.conf names no device files.
_HELD = re.compile(r"(\w+)(?::[^:(,]+)?(?::(\d+)\(IDX:|\(CNT:(\d+))")


def gres_options(job: str, hosts: Sequence[str], wanted: int | None) -> list[str]:
    """Write srun's options for the GPUs that the job holds on each of these hosts, or for `wanted` of them."""
    details = slurm("scontrol", "--details", "show", "job", job)
    # One task of an array has the array's own ID, for which all of its tasks are shown.
    own = next((each for each in re.split(r"^(?=JobId=)", details, flags=re.M) if each.startswith(f"JobId={job} ")), "")
    held = [held_gres(gres) for nodes, gres in _NODES.findall(own) if set(expand_hosts(nodes)) & set(hosts)]
    common = held[0] if held else Counter()
    for each in held:
        common &= each
    if not common["gpu"]:
        return []
    common["gpu"] = min(common["gpu"], wanted or common["gpu"])
    return ["--gres=" + ",".join(f"{name}:{count}" for name, count in common.items())]


def held_gres(gres: str) -> Counter[str]:
    """Count one node's GPUs and other devices, such as network cards, which a step that names GPUs would lose."""
    counts: Counter[str] = Counter()
    for name, devices, plain in _HELD.findall(gres):
        # A share of a GPU cannot be asked for together with whole ones.
        if name == "gpu" or (devices and name not in ("mps", "shard")):
            counts[name] += int(devices or plain)
    return counts
