"""Reads and writes XLA_FLAGS as XLA does (xla/parse_flags_from_env.cc), which is not as a shell would."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from paceline.records.errors import InputError

# Quotes count only straight after the equals sign, and backslashes only inside double quotes.
_WORD = re.compile(
    r"""\s*(?P<name>-+[\w-]+)
        (?:=(?:"(?P<double>(?:\\.|[^"\\])*)"|'(?P<single>[^']*)'|(?P<bare>(?!["'])\S*))|(?!\S))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
# Each use of one of these adds to a list. For all others the last use wins.
_CUMULATIVE = {"xla_disable_hlo_passes", "xla_enable_hlo_passes_only", "xla_backend_extra_options"}


def parse_flags(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each word such as `--name=value`. A bare flag is true."""
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        yield name, value if equals else "true"


def split_flags(text: str) -> tuple[list[str], str]:
    """Split text into unquoted words as XLA does. Also returns the rest, from the first word that is no flag."""
    words, position = [], 0
    while word := _WORD.match(text, position):
        position = word.end()
        if word["double"] is not None:
            value = re.sub(r"(?s)\\(.)", r"\1", word["double"])
        else:
            value = word["bare"] if word["single"] is None else word["single"]
        words.append(word["name"] if value is None else f"{word['name']}={value}")
    return words, text[position:]


def read_flags(text: str, *, folder: Path) -> dict[str, str]:
    """Read the flags that XLA would take from XLA_FLAGS. Text that does not start with a dash names a file of flags."""
    if text.strip() and not text.lstrip().startswith("-"):
        try:
            text = (folder / text).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise InputError(
                f"XLA takes '{text}' for a file name, as it does not start with a dash: {error.strerror}. "
                "Write each flag as --name=value."
            ) from None
    words, rest = split_flags(text)
    if rest.strip():
        raise InputError(
            f"'{rest.split()[0]}' is not a flag, and XLA would ignore all that follows it. "
            'Write each flag as --name=value or --name="two words".'
        )
    flags: dict[str, str] = {}
    for name, value in parse_flags(words):
        flags[name] = f"{flags[name]},{value}" if name in _CUMULATIVE and flags.get(name) else value
    return flags


def write_flags(flags: Mapping[str, str]) -> str:
    return " ".join(f"--{name}={_quoted(value)}" for name, value in flags.items())


def _quoted(value: str) -> str:
    if not re.search(r"""\s|^["']""", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
