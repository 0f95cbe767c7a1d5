"""Running Slurm's commands."""

import os
import re
import subprocess
from collections.abc import Mapping

from paceline.records.errors import InputError, PacelineError

_ANSWER_SECONDS = 120
# A user's defaults for these would hide the job from a query.
_FILTERS = ("SQUEUE_", "SCANCEL_")
_SILENT = re.compile(r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted")


class SlurmRefusal(InputError):
    """Slurm said no. The message is in its own words."""


def slurm(*argv: str, script: str = "", env: Mapping[str, str] | None = None, wait: float = 0) -> str:
    """Run one of Slurm's commands and return its output. `wait` is how long it is meant to block."""
    env = {name: value for name, value in (env or os.environ).items() if not name.startswith(_FILTERS)}
    try:
        done = subprocess.run(
            argv,
            input=script,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=wait + _ANSWER_SECONDS,
        )
    except FileNotFoundError:
        raise InputError(
            f"This needs Slurm, and {argv[0]} is not on PATH. Run it on a login node, or set cluster.kind to local."
        ) from None
    except subprocess.TimeoutExpired:
        raise PacelineError(f"Slurm did not answer {argv[0]} within {_ANSWER_SECONDS} s. Try again later.") from None
    if not done.returncode:
        return done.stdout.strip()
    words = "; ".join((done.stderr or done.stdout).strip().splitlines())
    if _SILENT.search(words):
        raise PacelineError(f"Slurm does not answer: {words}")
    raise SlurmRefusal(words)


def show(kind: str, name: str) -> dict[str, str]:
    """Return the fields of a node or a partition."""
    return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "--all", "--oneliner", "show", kind, name)))


def parse_time(duration: str) -> float:
    """Read Slurm's [DAYS-][HOURS:]MINUTES:SECONDS, or one of its words for no limit, in seconds."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)):
        return 0 if duration == "INVALID" else float("inf")  # INVALID is a time left below zero.
    return sum(int(part or 0) * size for part, size in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
