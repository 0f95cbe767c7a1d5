"""What this machine has, found without loading a GPU runtime."""

import hashlib
import os
import resource
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_DRM = Path("/sys/class/drm")
_LIMITS = ("nofile", "nproc", "memlock", "stack")


class NodeInfo(TypedDict):
    """The fields of the record `Node`."""

    host: str
    cores: int
    available_bytes: int
    gpus: list[dict[str, str]]


class SurveyReply(TypedDict):
    machine: NodeInfo
    # The number and the bytes in use of each GPU on which something holds memory.
    busy_gpus: list[tuple[int, int]]
    # Soft and hard, under ulimit's names.
    limits: dict[str, tuple[int, int]]
    rdma: bool
    free_bytes: dict[str, int]
    # None for a path that is missing.
    fingerprints: dict[str, str | None]


def describe_node(host: str) -> NodeInfo:
    return NodeInfo(host=host, cores=len(os.sched_getaffinity(0)), available_bytes=available_bytes(), gpus=find_gpus())


def find_gpus() -> list[dict[str, str]]:
    """List this machine's GPUs, each with the fields of the record `Gpu`."""
    return _nvidia_gpus() or _amd_gpus(_KFD_NODES)


def _nvidia_smi(columns: str) -> list[list[str]]:
    """Query two columns of each GPU. A missing or failing nvidia-smi gives no rows."""
    query = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, text=True, check=True, timeout=15).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [row.rsplit(", ", 1) for row in table.splitlines() if ", " in row]


def _nvidia_gpus() -> list[dict[str, str]]:
    rows = _nvidia_smi("name,compute_cap")
    return [{"vendor": "cuda", "name": name, "arch": "sm_" + cap.replace(".", "")} for name, cap in rows]


def _amd_devices(topology: Path) -> Iterator[tuple[str, Path]]:
    """Yield each AMD GPU's architecture and its driver's folder."""
    for file in sorted(topology.glob("*/properties"), key=lambda file: int(file.parent.name)):
        try:
            properties = dict(line.split()[:2] for line in file.read_text().splitlines())
        except PermissionError:  # outside this job's cgroup
            continue
        # Two decimal digits each for the minor version and the stepping, which the name has in hex. CPUs have 0.
        if version := int(properties.get("gfx_target_version", 0)):
            arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            yield arch, _DRM / f"renderD{properties.get('drm_render_minor')}" / "device"


def _amd_gpus(topology: Path) -> list[dict[str, str]]:
    return [
        {"vendor": "rocm", "name": _attribute(device / "product_name") or arch, "arch": arch}
        for arch, device in _amd_devices(topology)
    ]


def _attribute(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:  # Not every card has every one.
        return ""


def busy_gpus() -> list[tuple[int, int]]:
    """List the number and the bytes in use of each GPU of this job on which something holds memory."""
    memory, unit, variable = _nvidia_smi("memory.used,memory.total"), 1 << 20, "CUDA_VISIBLE_DEVICES"
    if not memory:
        devices = (device for _, device in _amd_devices(_KFD_NODES))
        memory = [[_attribute(device / f"mem_info_vram_{name}") for name in ("used", "total")] for device in devices]
        unit, variable = 1, "ROCR_VISIBLE_DEVICES"
    visible = os.environ.get(variable, "").split(",")
    # An idle GPU's driver keeps a few hundred megabytes.
    return [
        (index, int(used) * unit)
        for index, (used, total) in enumerate(memory)
        if (str(index) in visible or not visible[0].isdigit())
        and (used.isdigit() and total.isdigit())
        and int(used) * unit > max(1 << 30, 0.02 * int(total) * unit)
    ]


def survey(host: str, work: str, paths: list[str]) -> SurveyReply:
    """Report what may change from one job to the next. `work` is the folder that all nodes share."""
    # A quota shows only in a real write.
    with tempfile.NamedTemporaryFile(dir=work, buffering=0) as file:
        file.write(b"paceline")
        os.fsync(file.fileno())
    places = {"shm": "/dev/shm", "temporary": tempfile.gettempdir(), "work": work}
    return SurveyReply(
        machine=describe_node(host),
        busy_gpus=busy_gpus(),
        limits={name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}")) for name in _LIMITS},
        rdma=Path("/dev/infiniband").exists(),
        free_bytes={name: shutil.disk_usage(path).free if Path(path).exists() else 0 for name, path in places.items()},
        fingerprints={path: fingerprint(Path(path)) for path in paths},
    )


def fingerprint(path: Path) -> str | None:
    """Identify an image file by its size, header and closing tables, without reading its tens of gigabytes.

    It is empty for a folder or an unreadable file, and None for a path that is missing.
    """
    if not (os.access(path, os.R_OK) and path.is_file()):
        return "" if os.access(path, os.F_OK) else None
    with path.open("rb") as file:
        head, size = file.read(1 << 20), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - (1 << 20)))
        return f"{size}-{hashlib.sha256(head + file.read()).hexdigest()}"


def available_bytes() -> int:
    """Return the free memory, or less where a cgroup, such as a job's, sets a limit."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable:"]) * 1024]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        root, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
        group = Path("/sys/fs/cgroup", root, path.lstrip("/"))
        files = [folder / name for folder in (group, *group.parents) if (folder / name).exists()]
        limits += [int(text) for file in files if (text := file.read_text().strip()).isdigit()]
    return min(limits)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
