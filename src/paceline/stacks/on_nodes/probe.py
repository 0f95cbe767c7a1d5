"""Describes the Python that runs this file's text on a node. Standard library only, Python 3.10."""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

_METADATA = ("", "METADATA", "PKG-INFO", "requires.txt", "direct_url.json")


class NodePython(TypedDict):
    executable: str
    version: list[int]
    machine: str
    # Empty with musl.
    glibc: list[int]
    # The folders that it imports from, and the files in them that describe their packages.
    sites: list[str]
    metadata: list[str]
    # Changes whenever a package does.
    fingerprint: str


def describe_python() -> NodePython:
    sites = [entry for entry in dict.fromkeys(sys.path) if entry.startswith("/")]
    infos = [info for site in sites for kind in ("dist", "egg") for info in sorted(Path(site).glob(f"*.{kind}-info"))]
    digest = hashlib.sha256(ascii((sys.executable, sys.version, list(map(str, infos)))).encode())
    for info in infos:
        with suppress(OSError):
            # In any order, and without bytecode, a wheel's files are the same on every node that installed it.
            lines = (info / "RECORD").read_bytes().splitlines()
            digest.update(b"\n".join(sorted(line for line in lines if b",sha256=" in line)))
    glibc = []
    with suppress(OSError, ValueError, IndexError):
        glibc = [int(part) for part in (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1].split(".")[:2]]
    return NodePython(
        executable=sys.executable,
        version=list(sys.version_info[:3]),
        machine=platform.machine(),
        glibc=glibc,
        sites=sites,
        metadata=[str(info / name) for info in infos for name in _METADATA if os.path.isfile(info / name)],  # noqa: PTH113
        fingerprint=digest.hexdigest(),
    )
