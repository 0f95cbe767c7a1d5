"""The command after `--`, which several commands take in place of a spec."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from paceline.records.errors import InputError

if TYPE_CHECKING:
    from paceline.spec.one_line import OneLine

_COMMAND = "paceline.command"
_NOT_PROGRAMS = (".yaml", ".yml", ".json", ".pb")


class WithProgram(TyperCommand):
    """A command that keeps the words after `--` apart from its own arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args and not _is_own_argument(words := args[args.index("--") + 1 :]):
            ctx.meta[_COMMAND], args = words, args[: args.index("--")]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _is_own_argument(words: list[str]) -> bool:
    """Tell whether `--` only ends the options, before a spec or a trace."""
    if not words:
        return True
    path = Path(words[0])
    if path.suffix.lower() in _NOT_PROGRAMS:
        return True
    if path.suffix in (".py", ".sh") or not os.path.exists(path):  # noqa: PTH110 - a word may be too long for a path.
        return False
    if path.is_dir():
        return next(path.rglob("*.xplane.pb"), None) is not None
    return len(words) == 1 and not os.access(path, os.X_OK)


def one_line(context: typer.Context, *, function: str | None, against: str | None) -> "OneLine":
    """Gather what the command line says of the program."""
    from paceline.spec.one_line import OneLine

    command = context.meta.get(_COMMAND, ())
    if command and command[0].startswith("-"):
        raise InputError(f"{command[0]} is no command. Paceline's options go before --, and your command after it.")
    if command and command[0].endswith(".py") and not os.access(command[0], os.X_OK):
        raise InputError(f"{command[0]} is not executable. Write: -- python {command[0]}")
    return OneLine(command, function, against)
