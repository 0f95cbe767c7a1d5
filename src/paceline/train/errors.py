"""The trainer's error for bad options, and helpers that word it."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from importlib import import_module
from typing import Any


class ConfigError(ValueError):
    """An option that the trainer refuses. `option` names it."""

    def __init__(self, message: str, *, option: str) -> None:
        super().__init__(message)
        self.option = option


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or all of them if none is near."""
    choices = sorted(valid)
    nearest = get_close_matches(word.lower(), choices, cutoff=0.5)
    # Of those that are equally near, one that starts alike is likelier.
    nearest.sort(key=lambda each: (-SequenceMatcher(None, each, word.lower()).ratio(), each[:1] != word[:1].lower()))
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def import_optional(module: str, *, option: str) -> Any:
    """Import a module that only `option` needs, or say how to install it."""
    try:
        return import_module(module)
    except ImportError:
        package = "orbax-checkpoint" if module.startswith("orbax") else module.partition(".")[0]
        raise ConfigError(
            f"'{option}' needs {package}. Run pip install 'paceline[train]', or add it to the stack's packages.",
            option=option,
        ) from None
