"""Runs in a stack's own Python and prints what is installed there. Standard library only; imports no JAX."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

# In a process of its own, as a library may crash, and two copies cannot be loaded side by side.
ASK_VERSION = """
import ctypes, sys
version = ctypes.c_int()
ctypes.CDLL(sys.argv[1]).ncclGetVersion(ctypes.byref(version))
print(version.value)
"""
SITES = [Path(folder) for folder in sys.path if folder]
ROCM = [
    *(site / name for site in SITES for name in ("_rocm_sdk_core", "_rocm_sdk_devel")),
    Path(os.environ.get("ROCM_PATH") or "/opt/rocm"),
]


def output(*argv: str) -> str:
    try:
        return subprocess.run(argv, capture_output=True, text=True, timeout=60).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def first_text(*paths: Path) -> str:
    for path in paths:
        with contextlib.suppress(OSError):
            return path.read_text(errors="replace")
    return ""


def commit(folder: Path) -> str:
    """The commit that is checked out in `folder`, or nothing."""
    if not (folder / ".git").exists():
        return ""
    # Read directly, because git refuses a checkout that belongs to another user.
    head = first_text(folder / ".git/HEAD").strip()
    ref = head.replace("ref: ", "")
    packed = re.search(rf"^(\w+) {re.escape(ref)}$", first_text(folder / ".git/packed-refs"), re.M)
    found = first_text(folder / ".git" / ref) or (packed[1] if packed else head)
    return found[:12] if re.match(r"[0-9a-f]{40}", found) else ""


def packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for package in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        source = origin.get("vcs_info", {}).get("commit_id", "")[:12]
        if origin.get("dir_info", {}).get("editable"):
            source = commit(Path(origin["url"].replace("file://", "")))
        if name:
            found.setdefault(name, f"{package.version} ({source})" if source else package.version)
    return found


def from_header(paths: list[Path], prefix: str, parts: str) -> str:
    """Read a version from a C header's macros, each named `prefix` plus one of `parts`."""
    defined = dict(re.findall(rf"#define\s+{prefix}(\w+)\s+(\w+)", first_text(*paths)))
    version = ".".join(defined[part] for part in parts.split() if part in defined)
    return f"{version}-{defined['TWEAK']}" if "TWEAK" in defined else version


def system() -> dict[str, str]:
    """What is installed outside Python's packages."""
    name = re.search(r'^PRETTY_NAME="?([^"\n]*)', first_text(Path("/etc/os-release")), re.M)
    cuda = json.loads(first_text(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "version.json")) or "{}")
    cudnn = [Path("/usr/include", folder, "cudnn_version.h") for folder in ("", f"{platform.machine()}-linux-gnu")]
    hipblaslt = [root / "include/hipblaslt/hipblaslt-version.h" for root in ROCM]
    return {
        "os": name[1] if name else "",
        "python": platform.python_version(),
        "rocm": first_text(*(root / ".info/version" for root in ROCM)).strip(),
        "hipblaslt": from_header(hipblaslt, "HIPBLASLT_VERSION_", "MAJOR MINOR PATCH"),
        "cuda": os.environ.get("CUDA_VERSION") or cuda.get("cuda", {}).get("version", ""),
        "cudnn": from_header(cudnn, "CUDNN_", "MAJOR MINOR PATCHLEVEL"),
        "maxtext": commit(Path("/workspace/maxtext")) or commit(Path("/opt/maxtext")),
    }


def collective_libraries() -> dict[str, str]:
    """Every copy of NCCL and RCCL, with the version that it reports itself."""
    folders = [folder for site in SITES for depth in ("nvidia/*/lib", "_rocm*/lib") for folder in site.glob(depth)]
    folders += [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    folders += [ROCM[-1] / "lib", Path(sys.prefix, "lib"), Path(f"/usr/lib/{platform.machine()}-linux-gnu")]
    folders += [Path(path).parent for path in re.findall(r"=> (.*lib[nr]ccl\.so.*)", output("/sbin/ldconfig", "-p"))]
    files = (file.resolve() for folder in folders for file in sorted(folder.glob("lib[nr]ccl.so*")))
    versions = {}
    for file in dict.fromkeys(files):
        answer = output(sys.executable, "-S", "-c", ASK_VERSION, str(file)).rpartition("\n")[2]
        code = int(answer) if answer.isdigit() else 0
        # Up to NCCL 2.8 the major version counted thousands.
        major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
        versions[str(file)] = f"{major}.{rest // 100}.{rest % 100}" if code else "does not load"
    return versions


if __name__ == "__main__":
    manifests = [first_text(Path("/opt/manifest.d", name)) for name in ("manifest.yaml", "git-clone.yaml")]
    found = {"system": system(), "packages": packages(), "libraries": collective_libraries()}
    sys.stdout.write("\n" + json.dumps({**found, "manifests": manifests}))
