"""What a container's command depends on, found on the node that runs it."""

import os
import platform
import re
import resource
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

# RDMA, GDRCopy, NVLink between nodes, and Slingshot. No runtime passes these on by itself.
_NETWORK_DEVICES = ("infiniband", "gdrdrv", "nvidia-caps-imex-channels", "cxi[0-9]*")
# No GPU can be used without opening one of these.
_DRIVER_DEVICES = {"rocm": "kfd", "cuda": "nvidiactl"}
_PASS_CLEANENV = re.compile(r"(APPTAINER|SINGULARITY)ENV_.*|(?i:(https?|ftp|all|no)_proxy)")
_DEVICES = Path("/dev")


class ContainerFacts(TypedDict):
    """The fields of `containers.host.ContainerHost`, which says what they mean."""

    name: str
    user: int
    group: int
    groups: list[int]
    device_groups: list[int]
    driver_devices: dict[str, str]
    network_devices: list[str]
    limits: dict[str, int]
    docker_limits: dict[str, int]
    leaking_variables: list[str]
    has_runtime_folder: bool
    mounts_squashfs: bool
    architecture: str
    network: str
    python: str


def describe_container_host() -> ContainerFacts:
    """Describe this node. A runtime folder that it lacks is dropped from the agent's environment."""
    # A job inherits the login node's, without which rootless Podman and enroot do not start.
    if not os.access(os.environ.get("XDG_RUNTIME_DIR", ""), os.W_OK):
        os.environ.pop("XDG_RUNTIME_DIR", None)
    runtime_folder = os.environ.get("XDG_RUNTIME_DIR")
    # An engine refuses a folder without devices.
    network = [path for name in _NETWORK_DEVICES for path in sorted(_DEVICES.glob(name)) if _devices_at(path)]
    guarded = [device for name in ("kfd", "dri", "nvidia*", *_NETWORK_DEVICES) for device in _DEVICES.glob(name)]
    limits = docker_limits = _hard_limits(0)
    with suppress(OSError, ValueError):  # No rootless Docker runs.
        docker_limits = _hard_limits(int(Path(f"{runtime_folder}/docker.pid").read_text()))
    return ContainerFacts(
        name=platform.node(),
        user=os.getuid(),
        group=os.getgid(),
        groups=os.getgroups(),
        device_groups=sorted({device.stat().st_gid for path in guarded for device in _devices_at(path)} - {0}),
        driver_devices={vendor: str(path) for vendor, name in _DRIVER_DEVICES.items() for path in _DEVICES.glob(name)},
        network_devices=list(map(str, network)),
        limits=limits,
        docker_limits=docker_limits,
        leaking_variables=list(filter(_PASS_CLEANENV.fullmatch, os.environ)),
        has_runtime_folder=bool(runtime_folder),
        mounts_squashfs=os.access(_DEVICES / "fuse", os.W_OK)
        and all(map(shutil.which, ("squashfuse", "fuse-overlayfs"))),
        architecture=platform.machine(),
        network=str(Path("/proc/self/ns/net").readlink()),
        python=sys.executable,
    )


def _devices_at(path: Path) -> list[Path]:
    return [each for each in (path, *path.glob("*")) if each.is_char_device()]


def _hard_limits(pid: int) -> dict[str, int]:
    names = ("memlock", "nofile", "nproc", "stack")
    limits = {name: resource.prlimit(pid, getattr(resource, f"RLIMIT_{name.upper()}"))[1] for name in names}
    # Podman first lowers its own to the number of process IDs.
    process_ids = int(Path("/proc/sys/kernel/pid_max").read_text())
    if not 0 <= limits["nproc"] <= process_ids:
        limits["nproc"] = process_ids
    return limits
