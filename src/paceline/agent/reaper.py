"""A process that outlives the agent just long enough to end what a killed agent left running.

A scheduler follows SIGTERM with SIGKILL, and neither reaches a container: its engine started it.
"""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from . import tree

_SUFFIX = ".running"


def register(marker: Path, session: int, cleanup: Sequence[str]) -> None:
    """Note a running rank, for the reaper to end if the agent dies first."""
    marker.with_suffix(_SUFFIX).write_text(json.dumps([session, str(marker), cleanup]))


def unregister(marker: Path) -> None:
    marker.with_suffix(_SUFFIX).unlink(missing_ok=True)


def remove_later(folder: Path, other: Path) -> None:
    """Have another folder removed with the agent's own."""
    (folder / f"{other.name}.remove").symlink_to(other)


def end_rank(session: int, marker: str, cleanup: Sequence[str]) -> None:
    """Remove a rank's container, and end all of its processes."""
    if cleanup:
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(cleanup, stdin=subprocess.DEVNULL, capture_output=True, timeout=20, start_new_session=True)
    tree.end(session, marker)


def start(folder: Path) -> None:
    """Fork the reaper, which wakes when this process ends, however it ends. Call it before any thread starts."""
    wake, held = os.pipe()
    if child := os.fork():
        os.close(wake)
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.close(held)
            _reap_after_agent(folder, wake)
    finally:
        os._exit(0)


def _reap_after_agent(folder: Path, wake: int) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):  # The controller waits for these to close.
        os.dup2(nothing, stream)
    os.read(wake, 1)
    with ThreadPoolExecutor(16) as pool:
        pool.map(lambda file: end_rank(*json.loads(file.read_text())), list(folder.glob(f"*{_SUFFIX}")))
    for link in folder.glob("*.remove"):
        shutil.rmtree(link.readlink(), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
