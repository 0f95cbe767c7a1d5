"""XLA_FLAGS as XLA reads it (xla/parse_flags_from_env.cc), which is not as a shell would."""

import re
from collections.abc import Mapping
from pathlib import Path

from paceline.records.errors import InputError

# Quotes count only straight after the equals sign, and backslashes only inside double quotes.
_FLAG = re.compile(
    r"""\s*-+(?P<name>[\w-]+)
        (?:=(?:"(?P<double>(?:\\.|[^"\\])*)"|'(?P<single>[^']*)'|(?P<bare>(?!["'])\S*))|(?!\S))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
# Each use of one of these adds to a list. For all others the last use wins.
_CUMULATIVE = {"xla_disable_hlo_passes", "xla_enable_hlo_passes_only", "xla_backend_extra_options"}


def read_flags(text: str, *, folder: Path) -> dict[str, str]:
    """Flags by name. Text that does not start with a dash names a file of flags."""
    if text.strip() and not text.lstrip().startswith("-"):
        try:
            text = (folder / text).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise InputError(
                f"XLA takes '{text}' for a file name, as it does not start with a dash: {error.strerror}. "
                "Write each flag as --name=value."
            ) from None
    flags: dict[str, str] = {}
    position = 0
    while flag := _FLAG.match(text, position):
        name, position = flag["name"], flag.end()
        forms = (flag["double"] and re.sub(r"(?s)\\(.)", r"\1", flag["double"]), flag["single"], flag["bare"])
        value = next((form for form in forms if form is not None), "true")
        flags[name] = f"{flags[name]},{value}" if name in _CUMULATIVE and flags.get(name) else value
    if rest := text[position:].split():
        raise InputError(
            f"'{rest[0]}' is not a flag, and XLA would ignore all that follows it. "
            'Write each flag as --name=value or --name="two words".'
        )
    return flags


def write_flags(flags: Mapping[str, str]) -> str:
    return " ".join(f"--{name}={_quoted(value)}" for name, value in flags.items())


def _quoted(value: str) -> str:
    if not re.search(r"""\s|^["']""", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
