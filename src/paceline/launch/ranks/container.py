"""A rank's command inside its arm's image."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from paceline.clusters.tasks import JOB_VARIABLES
from paceline.containers import container_command
from paceline.containers.commands import ContainerCommand
from paceline.launch.ranks.slot import RankSlot
from paceline.records.base import Arm
from paceline.records.image import Image
from paceline.spec.model import Spec


def in_container(
    image: Image,
    spec: Spec,
    arm: Arm,
    slot: RankSlot,
    argv: Sequence[str],
    *,
    env: Mapping[str, str | None],
    secrets: Sequence[str],
    mounts: Sequence[str],
    workdir: Path,
    limits: Mapping[str, int],
) -> ContainerCommand:
    """Wrap a rank's command, with the agent's folder, the work folder and the arm's own mounts added to `mounts`."""
    stack = spec.stack(arm)
    return container_command(
        image,
        argv,
        env=env,
        secrets=[*secrets, *stack.secrets, *(JOB_VARIABLES if spec.cluster.shares_files else ())],
        mounts=[*mounts, str(slot.agent_folder), str(slot.work), *stack.mounts],
        folder=spec.folder,
        workdir=workdir,
        gpus=slot.machine.gpus,
        name=f"{slot.agent_folder.name}-{slot.launch}-{slot.rank}",
        limits=limits,
        host=slot.container_host,
        options=spec.cluster.container_options,
    )
