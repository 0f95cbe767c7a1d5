"""A stack's settings as text that a shell or a container runtime reads."""

import shlex
from collections.abc import Iterator

from paceline.records.errors import InputError
from paceline.records.stack import PreparedStack
from paceline.stacks.settings import environment


def export_lines(prepared: PreparedStack, *, env_file: bool) -> Iterator[str]:
    """Write the settings for `eval`, or for Docker's --env-file, where quotes would become part of a value."""
    for name, value in environment(prepared.model_copy(update={"activation": {}})).items():
        if not env_file:
            yield f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        elif value is None:
            yield f"# {name} should be unset, which an env file cannot say."
        elif "\n" in value or "\r" in value:
            raise InputError(f"{name} holds a line break, which an env file cannot. Use --format shell.")
        else:
            yield f"{name}={value}"
