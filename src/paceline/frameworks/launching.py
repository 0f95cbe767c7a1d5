"""What the frameworks' command lines have in common."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from pydantic import JsonValue

from paceline.frameworks.base import Invocation, Placement
from paceline.spec.workload import Workload

# TensorFlow, which feeds several JAX trainers, otherwise asks Google Cloud's metadata server for a login.
NO_CLOUD_PROBE = {"NO_GCE_CHECK": "true"}


def base_command(workload: Workload, placement: Placement, *usual: str) -> tuple[str, ...]:
    """The workload's own command, or else the usual one. A leading `python` is the arm's interpreter."""
    first, *rest = workload.command or usual
    return (placement.python if first in ("python", "python3") else first, *rest)


@cache
def script_args(name: str) -> tuple[str, str]:
    """The arguments that make Python run one of scripts/."""
    return "-c", files(__package__).joinpath("scripts", f"{name}.py").read_text(encoding="utf-8")


def script_file(text: str) -> Path | None:
    """Find the file of scripts/ that holds this text."""
    scripts = Path(__file__).with_name("scripts").glob("*.py")
    return next((file for file in scripts if script_args(file.stem)[1] == text), None)


def jax_invocation(argv: Sequence[str], placement: Placement, env: Mapping[str, str]) -> Invocation:
    """The invocation of one JAX process. If the launch has several, they are joined before the trainer starts."""
    if placement.cluster.ranks > 1 and argv[0] == placement.python:
        return Invocation((argv[0], *script_args("distributed"), *argv[1:]), env)
    return Invocation(tuple(argv), env)


def option_text(value: JsonValue) -> str:
    """Write an option's value for a command line: text as it is, and anything else as JSON, which YAML reads too."""
    return value if isinstance(value, str) else json.dumps(value)


def assignments(options: Mapping[str, JsonValue], *, prefix: str = "--") -> list[str]:
    """One `--key=value` for each option. Null leaves the option out."""
    return [f"{prefix}{key}={option_text(value)}" for key, value in options.items() if value is not None]
