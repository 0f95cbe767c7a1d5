"""The differences between two stacks, as changes that can be made one at a time."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from paceline.records.base import Say
from paceline.spec.stack import Stack
from paceline.spec.values import as_text, package_name
from paceline.stacks.diff import Sections, diff_stacks
from paceline.stacks.inspection import describe_stack

_WHOLE = ("image", "python", "keep_packages", "ref", "command", "tuning", "mounts", "secrets")
_BY_NAME = ("env", "xla_flags", "options", "packages", "libraries")


class Change(NamedTuple):
    """A new value for one key of a stack, or for one name under it."""

    key: str
    # Empty for a key that changes as a whole.
    name: str
    # None removes it.
    value: Any

    def __str__(self) -> str:
        if self.key in ("packages", "libraries"):
            return f"{self.key}: {getattr(self.value, 'source', self.value) or f'no {self.name}'}"
        if self.key == "ref" and self.value is None:
            return "the working tree"
        if self.key == "command":
            return f"command: {shlex.join(self.value)}" if self.value else "the workload's command"
        path = f"{self.key}.{self.name}" if self.name else self.key
        return f"{path}={'null' if self.value is None else as_text(self.value)}"


def changes_between(good: Stack, bad: Stack) -> list[Change]:
    """List the changes that turn one stack into the other."""
    return [Change(key, name, value) for key, name, _, value in diff_stacks(_sections(good), _sections(bad))]


def changes_between_images(good: str, bad: str, *, runtime: str, say: Say) -> Iterator[Change]:
    """Yield what can be carried from the bad image into the good one: Python packages, variables and flags."""
    images = (describe_stack(image, runtime=runtime, pull=True, say=say) for image in (good, bad))
    sections = ({"packages": each.packages, "env": each.env, "xla_flags": each.xla_flags} for each in images)
    for key, name, _, value in diff_stacks(*sections):
        if key != "packages":
            yield Change(key, name, value)
        elif value is not None:
            yield Change(key, package_name(name), f"{name}=={value} --no-deps")


def apply_changes(stack: Stack, changes: Iterable[Change]) -> Stack:
    for key, name, value in changes:
        if name:
            named = _by_name(stack, key) | {name: value}
            # A variable or a flag is unset by a null, also where an image or a profile sets it.
            named = {each: own for each, own in named.items() if own is not None or key in ("env", "xla_flags")}
            value = tuple(named.values()) if key in ("packages", "libraries") else named
        stack = stack.model_copy(update={key: value})
    return stack


def _sections(stack: Stack) -> Sections:
    return {key: {"": getattr(stack, key)} for key in _WHOLE} | {key: _by_name(stack, key) for key in _BY_NAME}


def _by_name(stack: Stack, key: str) -> dict[str, Any]:
    if key == "packages":
        return {package_name(each): each for each in stack.packages}
    if key == "libraries":
        # Two builds of one library have the same name, in different folders.
        return {each.source.rpartition("/")[2]: each for each in stack.libraries}
    return dict(getattr(stack, key))
