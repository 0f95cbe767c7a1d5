"""What this machine has, found without loading a GPU runtime."""

import hashlib
import os
import resource
import shutil
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from .gpus import read_gpus
from .gpus.devices import FoundGpu

_LIMITS = ("nofile", "nproc", "memlock", "stack")


class NodeInfo(TypedDict):
    """The fields of the record `Node`."""

    host: str
    cores: int
    available_bytes: int
    gpus: list[dict[str, object]]


class SurveyReply(TypedDict):
    machine: NodeInfo
    # The number and the bytes in use of each GPU on which something holds memory.
    busy_gpus: list[tuple[int, int]]
    # Why the GPUs' driver could not be asked, and the variables that hide some of them.
    gpu_error: str | None
    gpus_hidden_by: str
    # Soft and hard, under ulimit's names.
    limits: dict[str, tuple[int, int]]
    rdma: bool
    free_bytes: dict[str, int]
    # None for a path that is missing.
    fingerprints: dict[str, str | None]


def describe_node(host: str, gpus: Sequence[FoundGpu] = ()) -> NodeInfo:
    """Describe this machine. Only a survey lists its GPUs, as their driver can take a minute to answer."""
    cores, records = len(os.sched_getaffinity(0)), [gpu.as_record() for gpu in gpus]
    return NodeInfo(host=host, cores=cores, available_bytes=available_bytes(), gpus=records)


def find_gpus() -> list[dict[str, object]]:
    """List this machine's GPUs, each with the fields of the record `Gpu`. A broken driver shows none."""
    return [gpu.as_record() for gpu in read_gpus().gpus]


def _busy(gpus: Sequence[FoundGpu]) -> list[tuple[int, int]]:
    # An idle GPU's driver keeps a few hundred megabytes.
    return [
        (gpu.number, gpu.used_bytes)
        for gpu in gpus
        if gpu.used_bytes and gpu.used_bytes > max(1 << 30, 0.02 * (gpu.memory_bytes or 0))
    ]


def survey(host: str, work: str, paths: list[str], overridden: Sequence[str]) -> SurveyReply:
    """Report what may change from one job to the next. `work` is the folder that all nodes share."""
    # A quota shows only in a real write.
    with tempfile.NamedTemporaryFile(dir=work, buffering=0) as file:
        file.write(b"paceline")
        os.fsync(file.fileno())
    places = {"shm": "/dev/shm", "temporary": tempfile.gettempdir(), "work": work}
    reading = read_gpus({name: value for name, value in os.environ.items() if name not in overridden})
    return SurveyReply(
        machine=describe_node(host, reading.gpus),
        busy_gpus=_busy(reading.gpus),
        gpu_error=reading.error,
        gpus_hidden_by=reading.hidden_by,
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
    for line in Path("/proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        root, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
        group = Path("/sys/fs/cgroup", root, path.lstrip("/"))
        files = [folder / name for folder in (group, *group.parents) if (folder / name).exists()]
        limits += [int(text) for file in files if (text := file.read_text().strip()).isdigit()]
    return min(limits)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # The coordinator may listen on every interface. This socket never listens.
        return int(probe.getsockname()[1])
