"""NVIDIA's GPUs, from nvidia-smi."""

import re
import subprocess

from .devices import FoundGpu

# Without persistence mode each call sets up every GPU anew, which takes half a minute on a node of eight.
ANSWER_SECONDS = 120
_ROW = re.compile(r"(.+?), *(\d+)\.(\d)(?:, *([^,]+), *([^,]+)(?:, *([^,]+))?)?")
# The last alternative is a GPU that cannot tell its own architecture.
_FAULT = re.compile(r"Unable to determine|Unknown Error|ERR!|GPU is lost|requires reset|^[^,]+, *\[N/A\]", re.I)
_LISTED = re.compile(r"GPU \d+:|MIG (\S+) +Device +\d+: \(UUID: (\S+)\)")
_NONE = "No devices were found"


class DriverError(Exception):
    """nvidia-smi is installed, and does not work."""


def nvidia_gpus(wanted: str) -> list[FoundGpu]:
    """List the GPUs, or their MIG slices. `wanted` is CUDA_VISIBLE_DEVICES. Raises DriverError."""
    columns = "name,compute_cap,memory.used,memory.total" + (",uuid" if "GPU-" in wanted.upper() else "")
    lines = _nvidia_smi(f"--query-gpu={columns}", "--format=csv,noheader,nounits")
    rows = [row.groups("") for line in lines if (row := _ROW.fullmatch(line))]
    if faults := list(filter(_FAULT.search, lines)):
        raise DriverError(f"nvidia-smi reports a faulty GPU: {_quote(faults)}")
    if lines and not rows:
        raise DriverError(f"nvidia-smi printed no table of GPUs: {_quote(lines)}")
    gpus = [
        FoundGpu("cuda", name, f"sm_{major}{minor}", number, uuid, _bytes(total), _bytes(used))
        for number, (name, major, minor, used, total, uuid) in enumerate(rows)
    ]
    # Whoever has only a slice of a GPU may not ask for the whole one's memory.
    if gpus and ("MIG-" in wanted or any("Permissions" in line for line in lines)):
        slices = _slices(gpus)
        # Old drivers name a slice otherwise than they list it.
        unlisted = [
            uuid for uuid in re.findall(r"MIG-[^,\s]+", wanted) if not any(s.uuid.startswith(uuid) for s in slices)
        ]
        return slices + [FoundGpu("cuda", f"{gpus[0].name} MIG", gpus[0].arch, 0, uuid) for uuid in unlisted] or gpus
    return gpus


def _slices(gpus: list[FoundGpu]) -> list[FoundGpu]:
    """List the MIG slices of these GPUs, which no query shows."""
    try:
        listing = "\n".join(_nvidia_smi("-L"))
    except DriverError:
        return []
    slices, number = [], -1
    for profile, uuid in _LISTED.findall(listing):
        if not profile:
            number += 1
        elif 0 <= number < len(gpus):
            gpu, size = gpus[number], re.search(r"(\d+)gb", profile)
            total = int(size[1]) << 30 if size else None
            slices.append(FoundGpu("cuda", f"{gpu.name} MIG {profile}", gpu.arch, number, uuid, total))
    return slices


def _nvidia_smi(*arguments: str) -> list[str]:
    """Return the lines that nvidia-smi prints. There are none if it is not installed, or finds no device."""
    pipe = subprocess.PIPE
    try:
        tool = subprocess.Popen(["nvidia-smi", *arguments], stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    # The second is for a folder on PATH that may not be searched.
    except (FileNotFoundError, PermissionError):
        return []
    except OSError as error:
        raise DriverError(f"nvidia-smi does not start: {error.strerror}") from None
    try:
        output, errors = map(_lines, tool.communicate(timeout=ANSWER_SECONDS))
    except subprocess.TimeoutExpired:
        # It is not waited for: a process that is stuck in the driver does not die.
        tool.kill()
        raise DriverError(f"nvidia-smi did not answer within {ANSWER_SECONDS} s") from None
    if _NONE in output + errors:
        return []
    if tool.returncode:
        words = [line for line in output + errors if not _ROW.fullmatch(line)]
        raise DriverError(f"nvidia-smi failed with code {tool.returncode}: {_quote(words) or 'it gave no reason'}")
    return output


def _lines(output: bytes) -> list[str]:
    return [line.strip() for line in output.decode(errors="replace").splitlines() if line.strip()]


def _quote(lines: list[str]) -> str:
    return "".join(filter(str.isprintable, " ".join(lines[:2])))[:300].rstrip(".")


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.isdecimal() else None
