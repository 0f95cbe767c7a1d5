"""The processes that belong to one rank, wherever they have moved to."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

MARKER = "PACELINE_RANK"
GRACE_SECONDS = 2
_SCAN_PAUSE = 0.01
# enroot's helper, which stops itself on purpose and takes the container's root with it if it is woken.
FUSE_SHIM = "fuse-shim"


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    session: int
    name: str
    state: str
    pages: int
    cpu_seconds: float
    environ: bytes

    @cached_property
    def env(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.environ.decode(errors="replace").split("\0") if "=" in entry)

    @cached_property
    def marker(self) -> str | None:
        return self.env.get(MARKER) if MARKER.encode() in self.environ else None


class _ProcessTable:
    """Reads /proc, so that one reading serves all the ranks that are waiting for one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._began = self._ended = -1.0
        self._processes: list[Process] = []

    def since(self, moment: float) -> list[Process]:
        """Return a reading that began no earlier than `moment`."""
        with self._lock:
            if self._began < moment:
                time.sleep(max(0, self._ended + _SCAN_PAUSE - time.monotonic()))
                self._began = time.monotonic()
                self._processes = _scan()
                self._ended = time.monotonic()
            return self._processes


_PROCESS_TABLE = _ProcessTable()


def _scan() -> list[Process]:
    return [process for pid in os.listdir("/proc") if pid.isdigit() and (process := _read(int(pid)))]  # noqa: PTH208


def members(session: int, marker: str, *, max_age: float = 0) -> list[Process]:
    """Find a rank's processes by session and by descent, and by the marker variable for containers.

    The session's leader is the rank's keeper, from which all daemons descend. It is not listed.
    """
    return [process for process in _with_keeper(session, marker, max_age) if process.pid != session]


def _with_keeper(session: int, marker: str, max_age: float = 0) -> list[Process]:
    processes = _PROCESS_TABLE.since(time.monotonic() - max_age)
    found = {p.pid: p for p in processes if p.session == session or p.marker == marker}
    while children := {p.pid: p for p in processes if p.parent in found and p.pid not in found}:
        found |= children
    return list(found.values())


def _read(pid: int) -> Process | None:
    try:
        name, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").partition("(")[2].rpartition(")")
        fields = rest.split()
        if fields[0] == "Z" and int(fields[17]) <= 1:  # A zombie with threads left is still exiting.
            return None
        if fields[0] == "T" and Path(f"/proc/{pid}/cmdline").read_bytes() == f"{FUSE_SHIM}\0".encode():
            name = FUSE_SHIM
        environ = b""
        with suppress(OSError):  # another user's
            environ = Path(f"/proc/{pid}/environ").read_bytes()
    except (OSError, IndexError):  # gone
        return None
    # Its own, and that of the children that it has waited for.
    cpu_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return Process(pid, int(fields[1]), int(fields[3]), name, fields[0], int(fields[21]), cpu_seconds, environ)


def signal_all(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)


def end(session: int, marker: str) -> None:
    """End a rank's processes with SIGTERM and then SIGKILL, as a rank that hangs in a collective survives the first."""

    def send(number: int) -> None:
        # Both end by themselves: the keeper after its last child, and Podman's conmon once it has tidied up.
        signal_all((each for each in remaining if each.pid != session and each.name != "conmon"), number)

    remaining = _with_keeper(session, marker)
    send(signal.SIGTERM)
    # A stopped process acts on no signal but SIGKILL.
    signal_all((each for each in remaining if each.state == "T"), signal.SIGCONT)
    asked = time.monotonic()
    # A process stuck in a driver cannot be killed at all, and must not hold the agent for ever.
    while remaining and time.monotonic() < asked + 10 * GRACE_SECONDS:
        time.sleep(0.03)
        remaining = _with_keeper(session, marker)
        if time.monotonic() > asked + GRACE_SECONDS:
            send(signal.SIGKILL)
