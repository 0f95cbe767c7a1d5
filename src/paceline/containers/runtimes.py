"""Container runtimes on this machine."""

import os
import shutil
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from paceline.containers.commands import container_command
from paceline.records.errors import InputError
from paceline.records.image import Image

# Each succeeds only where containers can be started: `docker --version` would answer without an engine.
# Docker's also says "rootless" if its engine is.
PROBES = {
    "docker": ("docker", "info", "--format={{with .ServerVersion}}{{.}} {{$.SecurityOptions}}{{end}}"),
    "podman": ("podman", "info", "--format={{.Version.Version}}"),
    "apptainer": ("apptainer", "version"),
    "enroot": ("enroot", "version"),
}


def runtime_problem(runtime: str) -> str | None:
    """Say why a runtime cannot start containers here. None if it can."""
    if not shutil.which(runtime):
        return "not installed"
    try:
        done = subprocess.run(PROBES[runtime], capture_output=True, text=True, errors="replace", timeout=30)
    except subprocess.TimeoutExpired:
        return "no answer in 30 s"
    # Some Docker clients exit with 0 and print no version when they reach no engine.
    if done.returncode == 0 and done.stdout.strip():
        return None
    return done.stderr.strip().partition("\n")[0] or f"exit code {done.returncode}"


def pick_runtime(asked: str) -> str:
    """Return the runtime asked for or, given "auto", the first that works."""
    problems = []
    for runtime in PROBES if asked == "auto" else [asked]:
        if not (problem := runtime_problem(runtime)):
            return runtime
        problems.append(f"\n  {runtime}: {problem}")
    raise InputError(
        f"An image needs a container runtime, and cluster.runtime ({asked}) gives none that works:"
        f"{''.join(problems)}\nInstall or start one, or change cluster.runtime."
    )


def capture(
    image: Image, argv: Sequence[str], *, env: Mapping[str, str | None] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a short command in the image, with no GPUs."""
    name = f"paceline-{uuid.uuid4().hex[:12]}"
    command = container_command(
        image, argv, env=env or {}, secrets=(), mounts=(), workdir=Path("/"), gpus=(), name=name, limits={}
    )
    host_env = {key: value for key, value in (os.environ | command.env).items() if value is not None}
    run = partial(subprocess.run, env=host_env, input="", capture_output=True, text=True, errors="replace")
    try:
        if command.unpack and (unpacked := run(command.unpack)).returncode:
            return unpacked
        return run(command.argv)
    except BaseException:
        if command.cleanup:
            subprocess.run(command.cleanup, capture_output=True)
        raise
