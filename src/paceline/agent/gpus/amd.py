"""AMD's GPUs, from what the kernel's driver shows in /sys."""

import errno
import os
from pathlib import Path

from .devices import FoundGpu

# By PCI device id, with the virtual functions'. A board's own name may be "AMD Radeon Graphics", or empty.
_MODELS = {
    "MI300X": (0x74A1, 0x74A9, 0x74B5, 0x74BD),
    "MI325X": (0x74A5, 0x74B9),
    "MI350X": (0x75A0, 0x75B0),
    "MI355X": (0x75A3, 0x75B3),
}
# The compute dies of each of those.
_DIES = 8


def amd_gpus(root: Path = Path("/")) -> list[FoundGpu]:
    """List the GPUs whose devices this process has. The topology shows all of a node's, even in a container."""
    gpus: list[FoundGpu] = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*"), key=lambda node: int(node.name)):
        properties = _properties(node)
        render = f"renderD{properties.get('drm_render_minor')}"
        # Two decimal digits each for the minor version and the stepping, which the name has in hex. CPUs have 0.
        version = properties.get("gfx_target_version")
        if not (version and _is_granted(root / "dev/kfd") and _is_granted(root / "dev/dri" / render)):
            continue
        arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
        device = root / "sys/class/drm" / render / "device"
        name = _model(properties) or _read(device / "product_name") or arch
        total = _properties(node / "mem_banks/0").get("size_in_bytes")
        used = _read(device / "mem_info_vram_used")
        uuid = f"GPU-{properties.get('unique_id', 0):016x}"
        used_bytes = int(used) if used.isdecimal() else None
        gpus.append(FoundGpu("rocm", name, arch, len(gpus), uuid, total, used_bytes, device))
    return gpus


def _model(properties: dict[str, int]) -> str | None:
    for model, ids in _MODELS.items():
        if properties.get("device_id") in ids:
            return f"AMD Instinct {model}" + (" partition" if properties.get("num_xcc", _DIES) < _DIES else "")
    return None


def _is_granted(device: Path) -> bool:
    """Tell whether a device exists here, and no cgroup forbids it."""
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        # Only the file's mode refuses this user, and a container may be given the group that it asks for.
        return error.errno == errno.EACCES
    return True


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _read(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:  # Not every card has every file, and those of a GPU outside this job's cgroup cannot be read.
        return ""
