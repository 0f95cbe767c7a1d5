"""Running the container runtimes' own commands, and naming what they make."""

import json
import os
import shutil
import signal
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.agent import tree
from paceline.agent.masking import Masker
from paceline.records.errors import PacelineError
from paceline.stacks.cache import cache_folder

ENGINES = ("docker", "podman")


def run(
    argv: Sequence[str | Path],
    failure: str,
    *,
    env: Mapping[str, str] | None = None,
    error: type[PacelineError] = PacelineError,
    secrets: Sequence[str] = (),
) -> str:
    """Run a command and return its output. If it fails, raise `failure` with the tail of what it said."""
    if not shutil.which(argv[0]):
        raise PacelineError(f"{failure}: {argv[0]} is not on PATH. Install it.")
    pipe, marker = subprocess.PIPE, uuid.uuid4().hex
    with subprocess.Popen(
        argv, env={**os.environ, **(env or {}), tree.MARKER: marker}, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
    ) as process:
        try:
            out, err = (output.decode(errors="replace") for output in process.communicate())
        except BaseException:
            # Asked to stop rather than killed, a builder tidies up. It does not always end the step that it is running.
            started = tree.members(-1, marker)
            process.terminate()
            process.wait(30)
            tree.signal_all(started, signal.SIGKILL)
            raise
    if process.returncode:
        tail = "".join(f"\n  {line}" for line in (err or out).strip().splitlines()[-15:])
        raise error(Masker(secrets)(f"{failure}. {argv[0]} said:{tail}"))
    return out


def inspect(runtime: str, name: str) -> dict[str, Any] | None:
    """What Docker or Podman knows of an image in its store."""
    if not shutil.which(runtime):
        return None
    done = subprocess.run([runtime, "image", "inspect", "--", name], capture_output=True)
    if done.returncode:
        return None
    details: dict[str, Any] = json.loads(done.stdout)[0]
    return details | {"Id": "sha256:" + details["Id"].removeprefix("sha256:")}


def short_id(id: str) -> str:
    return id.removeprefix("sha256:")[:16]


def cache_path(name: str) -> Path:
    return cache_folder("images") / name
