"""The value types of a spec: what each accepts, and the one form it is kept in."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, ValidationInfo

from paceline.spec.units import parse_duration, parse_fraction, parse_growth
from paceline.spec.xla_flags import parse_flags

_FLAG_WORDS = {"true": "true", "yes": "true", "false": "false", "no": "false"}


def as_text(value: object) -> str:
    """Write a value as a program expects it in its environment or on its command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def package_name(requirement: str) -> str:
    """Return the normalised project name of a requirement, or all of it if it is a path or a URL."""
    named = re.match(r"[A-Za-z0-9][\w.-]*(?=$|[\s\[<>=!~;@])", requirement)
    return re.sub(r"[-_.]+", "-", named[0]).lower() if named else requirement


def _texts(values: object) -> Any:
    """Check a mapping of names to values, and turn the values into text."""
    if not isinstance(values, Mapping):
        raise ValueError("this needs a mapping, such as {NAME: value}.")
    for name, value in values.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name)):
            raise ValueError(f"'{name}' is not a valid name. Write each entry as NAME: value.")
        if isinstance(value, list | tuple | dict) or "\0" in str(value):
            raise ValueError(f"{name} needs one text value. Put the value in quotes.")
    return {name: None if value is None else as_text(value) for name, value in values.items()}


def normalise_flags(flags: object) -> Any:
    """Turn a mapping of XLA flags, or flags pasted as a string or a list, into one mapping of texts."""
    if isinstance(flags, list | tuple):
        flags = " ".join(map(str, flags))
    if isinstance(flags, str):
        # They are pasted from a shell. The last of a name wins.
        flags = dict(parse_flags(shlex.split(flags)))
    if isinstance(flags, Mapping):
        flags = {str(name).lstrip("-"): value for name, value in flags.items()}
    return {name: value and _FLAG_WORDS.get(value.lower(), value) for name, value in _texts(flags).items()}


def _words(words: object) -> Any:
    """Turn a command, given as one string or as a list, into its words."""
    if isinstance(words, str):
        return shlex.split(words)
    if isinstance(words, list | tuple):
        return [as_text(word) if isinstance(word, int | float) else word for word in words]
    return words


def as_list(items: object) -> Any:
    """Wrap a lone item in a list."""
    return [items] if isinstance(items, str | Path | Mapping) else items or []


def from_spec_folder(path: str | Path, info: ValidationInfo) -> Path:
    """Make a path absolute, starting at the spec's folder."""
    # Links are kept: a virtual environment's python is one, and following it would leave the environment.
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / Path(path).expanduser()


def _program(name: str, info: ValidationInfo) -> str:
    return str(from_spec_folder(name, info)) if "/" in name else name


# Without its unit, a half or more would not be read back.
_AS_TYPED = PlainSerializer(lambda fraction: fraction if fraction < 0.5 else f"{100 * fraction}%", when_used="json")
Fraction = Annotated[float, BeforeValidator(parse_fraction), _AS_TYPED]
Growth = Annotated[float, BeforeValidator(parse_growth), _AS_TYPED]
Duration = Annotated[float, BeforeValidator(parse_duration)]
# In both, null removes the entry.
Env = Annotated[dict[str, str | None], BeforeValidator(_texts)]
XlaFlags = Annotated[dict[str, str | None], BeforeValidator(normalise_flags)]
Command = Annotated[tuple[str, ...], BeforeValidator(_words)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
LocalPath = Annotated[Path, AfterValidator(from_spec_folder)]
# A path, or a bare name to be found on PATH.
Program = Annotated[str, BeforeValidator(str), AfterValidator(_program)]
