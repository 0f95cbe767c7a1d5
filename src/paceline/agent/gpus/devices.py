"""A GPU as its driver reports it, and the variables that hide it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

VISIBILITY = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}


class FoundGpu(NamedTuple):
    vendor: str
    name: str
    arch: str
    # Its number in the vendor's tool.
    number: int
    uuid: str = ""
    memory_bytes: int | None = None
    used_bytes: int | None = None
    # Its folder in /sys, for AMD's.
    device: Path | None = None

    def as_record(self) -> dict[str, object]:
        """Return the fields of the record `Gpu`."""
        return {"vendor": self.vendor, "name": self.name, "arch": self.arch, "memory_bytes": self.memory_bytes}


def visible(vendor: str, uuids: Sequence[str], env: Mapping[str, str]) -> list[int]:
    """List the places of the GPUs that the vendor's runtime shows, in its order.

    HIP chooses among those that ROCr has left, and takes CUDA's variable if its own is unset.
    """
    names = [name for name in VISIBILITY[vendor] if name in env]
    if "HIP_VISIBLE_DEVICES" in names and "CUDA_VISIBLE_DEVICES" in names:
        names.remove("CUDA_VISIBLE_DEVICES")
    places = list(range(len(uuids)))
    for name in names:
        places = [places[at] for at in _listed(env[name], [uuids[place] for place in places])]
    return places


def _listed(value: str, uuids: Sequence[str]) -> list[int]:
    """Read a list of numbers and beginnings of UUIDs. It ends at the first entry that names no GPU, such as -1."""
    places: list[int] = []
    for entry in map(str.strip, value.lower().split(",")):
        if entry.isdecimal():
            named = [int(entry)] if int(entry) < len(uuids) else []
        else:
            named = [at for at, uuid in enumerate(uuids) if entry and uuid.lower().startswith(entry)]
        if len(named) != 1 or named[0] in places:
            break
        places += named
    return places
