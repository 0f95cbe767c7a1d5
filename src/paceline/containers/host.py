"""What a container's command needs to know of the node that runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from paceline.agent.container_host import describe_container_host


@dataclass(frozen=True)
class ContainerHost:
    """A node, as its agent's user sees it. The defaults are what a dry run assumes of a GPU node."""

    name: str = "NODE"
    user: int = 1000
    group: int = 1000
    groups: Sequence[int] = ()
    # The groups that own the devices of its GPUs and its network.
    device_groups: Sequence[int] = (44, 109)
    # By vendor, the device without which its GPUs cannot be used.
    driver_devices: Mapping[str, str] = field(default_factory=dict)
    network_devices: Sequence[str] = ("/dev/infiniband",)
    # The hard limits of the user, and of the user's own Docker engine. One that is -1 or absent is unlimited.
    limits: Mapping[str, int] = field(default_factory=lambda: {"nproc": 4194304})
    docker_limits: Mapping[str, int] = field(default_factory=dict)
    # Those of its variables that Apptainer would pass on in spite of --cleanenv.
    leaking_variables: Sequence[str] = ()
    # Whether XDG_RUNTIME_DIR is set and usable.
    has_runtime_folder: bool = True
    # Whether enroot can start a squashfs file as it is.
    mounts_squashfs: bool = True
    architecture: str = ""
    # Names its network namespace.
    network: str = ""
    # The agent's interpreter.
    python: str = ""

    # Its Docker or Podman, which need not be the one that prepared the image.
    engine: str | None = None
    # Whether its Docker engine runs as the user, who is then the containers' root.
    rootless: bool = False
    # By the ID that an image was prepared under, its ID in this node's store.
    image_ids: Mapping[str, str] = field(default_factory=dict)


ASSUMED_HOST = ContainerHost()
ASSUMED_HOST_NOTE = (
    "Container flags assume a node with /dev/infiniband, no hard limits, Docker running as root, squashfuse, "
    "user and group 1000, and groups 44 and 109 for its GPUs. A run asks each node."
)


def this_host(*, rootless: bool = False) -> ContainerHost:
    return ContainerHost(**describe_container_host(), rootless=rootless)
