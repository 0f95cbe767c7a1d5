"""A process's CPU quota and how often it has run into it, from either version of cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .threads import read_small_file

_CGROUPS = Path("/sys/fs/cgroup")


class CpuQuota(NamedTuple):
    cores: float
    # In how many of the quota's periods the group has run so far, and in how many it used the quota up.
    periods: int
    throttled: int


def read_quota(pid: int) -> CpuQuota | None:
    """Return the tightest quota of a process's cgroup and of those above it, or None if there is none."""
    with suppress(OSError):
        return tightest_quota(read_small_file(f"/proc/{pid}/cgroup").decode(errors="replace"), _CGROUPS)
    return None


def tightest_quota(membership: str, root: Path) -> CpuQuota | None:
    """Do the same for the text of /proc/PID/cgroup, with the cgroups mounted at `root`."""
    return min(filter(None, map(_quota_of, _folders(membership, root))), default=None)


def _folders(membership: str, root: Path) -> Iterator[Path]:
    for line in membership.splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / controllers / each for each in (group, *group.parents))


def _quota_of(folder: Path) -> CpuQuota | None:
    def words(name: str) -> list[bytes]:
        return read_small_file(f"{folder}/{name}").split()

    with suppress(OSError, ValueError, KeyError):  # Version 2 writes `max` for no quota, and version 1 writes -1.
        is_version_2 = (folder / "cpu.max").exists()
        quota, period = map(
            int, words("cpu.max") if is_version_2 else words("cpu.cfs_quota_us") + words("cpu.cfs_period_us")
        )
        if quota > 0:
            stat = words("cpu.stat")
            counts = dict(zip(stat[::2], stat[1::2], strict=True))
            return CpuQuota(quota / period, int(counts[b"nr_periods"]), int(counts[b"nr_throttled"]))
    return None
