"""The spec that a command line stands for, as in `paceline gate --against main -- python train.py`."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

from paceline.records.errors import InputError
from paceline.spec.document import Document

_PYTHON = re.compile(r"python[\d.]*")
_PYTEST = ("pytest", "py.test")
_VARIABLE = re.compile(r"[A-Za-z_]\w*=.*", re.S)
# Python's own options that take the next word as their value.
_WITH_VALUE = ("-W", "-X")


@dataclass(frozen=True)
class OneLine:
    """What the command line says in place of a spec, or over one."""

    command: Sequence[str] = ()
    function: str | None = None
    against: str | None = None

    @property
    def is_given(self) -> bool:
        return bool(self.command or self.function)


def lay_over(document: Document, program: OneLine) -> None:
    """Write a program and its baseline's ref into a spec's document. The spec's other keys stay."""
    if program.command and program.function:
        raise InputError("--function times a callable, and -- gives a command. Give one of them.")
    if program.against is not None:
        _section(document, "baseline")["ref"] = program.against
        document.places["baseline", "ref"] = "--against"
    if not program.is_given:
        return
    document.data.pop("workloads", None)
    workload, baseline = _section(document, "workload"), _section(document, "baseline")
    for key in ("extends", "options", "per_gpu", "command", "function"):
        workload.pop(key, None)
    # The program runs as it does from the user's shell.
    baseline.setdefault("keep_packages", True)
    baseline.setdefault("tuning", "none")
    document.places["workload",] = "--function" if program.function else "the command"
    if program.function:
        workload |= {"framework": "function", "function": program.function}
        workload.setdefault("name", program.function.rpartition(":")[2] or "function")
        return
    command = list(program.command)
    while command and _VARIABLE.fullmatch(command[0]):
        name, _, value = command.pop(0).partition("=")
        workload.setdefault("env", {})[name] = value
    if not command:
        raise InputError("After -- come only variables. Add the command, such as `python train.py`.")
    if _PYTHON.fullmatch(PurePosixPath(command[0]).name):
        if not _is_default_python(command[0]):
            baseline.setdefault("python", command[0])
        command[0] = "python"
    is_pytest = PurePosixPath(command[0]).name in _PYTEST
    if is_pytest and "/" in command[0]:
        baseline.setdefault("python", f"{command[0].rpartition('/')[0]}/python")
    if is_pytest or (command[0] == "python" and "-m" in command and _name_of(command) == "pytest"):
        workload |= {"framework": "pytest", "command": command}
        workload.setdefault("name", "pytest")
        return
    workload |= {"framework": "command", "command": command}
    workload.setdefault("name", _name_of(command))
    workload.setdefault("hook", "auto")


def _is_default_python(name: str) -> bool:
    """Tell whether a name stands for the interpreter that an arm takes anyway."""
    folders = {PurePosixPath(path).parent for path in map(shutil.which, ("python", "python3")) if path}
    return name == "python" or (name == "python3" and len(folders) < 2)


def _section(document: Document, key: str) -> dict[str, Any]:
    if key == "workload" and isinstance(document.data.get(key), str | list):
        del document.data[key]
    if document.data.get(key) is None:
        document.data[key] = {}
    if not isinstance(section := document.data[key], dict):
        raise document.error((key,), f"this needs a mapping of keys to values, not {section!r}.")
    return section


def _name_of(command: Sequence[str]) -> str:
    """Name a workload after its script or module, or else its program."""
    if command[0] == "python":
        for before, word in pairwise(command):
            if before == "-m":
                return word
            if before == "-c":
                break
            if not word.startswith("-") and before not in _WITH_VALUE:
                return PurePosixPath(word).stem or "python"
        return "python"
    scripts = (word for word in command if word.endswith((".py", ".sh")))
    return PurePosixPath(next(scripts, command[0])).stem or "command"
