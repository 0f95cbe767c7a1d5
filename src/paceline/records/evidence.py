"""What nodes and processes really had."""

import sys
from functools import lru_cache
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator

from paceline.records.base import Record

Part = TypeVar("Part")


@lru_cache(maxsize=256)
def _one_copy(part: Part) -> Part:
    """Return the first seen of all equal parts."""
    return part


def _same_strings(table: dict[str, str]) -> dict[str, str]:
    return {sys.intern(name): sys.intern(value) for name, value in table.items()}


# A thousand ranks have nearly the same of these in launch after launch, so equal parts are held once.
_Shared = Annotated[Part, AfterValidator(lambda part: _one_copy(part))]
_Table = Annotated[dict[str, str], AfterValidator(_same_strings)]


class Gpu(Record, frozen=True):
    vendor: Literal["cuda", "rocm"]
    name: str
    # gfx942, gfx950, sm_80, sm_90, sm_100...
    arch: str
    # The driver's total, or a slice's share of it.
    memory_bytes: int | None = None


class Node(Record, frozen=True):
    host: str
    cores: int
    available_bytes: int
    gpus: tuple[Gpu, ...] = ()


class Library(Record, frozen=True):
    """A mapped shared object, under the path that its process sees. Without a build-id it has a hash."""

    path: str
    build_id: str | None = None
    sha256: str | None = None


class Evidence(Record, frozen=True):
    """What one rank had, as seen from inside by the hook, from outside in /proc, or only as it was started."""

    rank: int
    host: str
    witness: Literal["hook", "proc", "start"]
    executable: str | None = None
    env: _Table = {}
    libraries: _Shared[tuple[Library, ...]] = ()
    # Version lines that collective libraries printed.
    banners: tuple[str, ...] = ()
    versions: _Table = {}
    platform: str | None = None
    devices: _Shared[tuple[str, ...]] = ()
    global_devices: int | None = None
    # How many Python files it loaded from its arm's private copy, and those among them in which the arms differ.
    source_files: int | None = None
    changed_sources: _Shared[tuple[str, ...]] = ()
