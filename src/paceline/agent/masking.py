"""Keeps secrets out of whatever is written down."""

import os
import re
from collections.abc import Iterable

# Masking anything shorter would also mask the digits of step lines.
MIN_LENGTH = 6

_SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|(?:API|ACCESS|PRIVATE|SECRET)_?KEY)$", re.I)
_NOT_SECRET = re.compile(r"(?:^|_)(?:PAD|EOS|BOS|UNK|SEP|MASK|START|END|STOP|PER)_TOKEN$", re.I)


def looks_secret(name: str, value: str) -> bool:
    """Tell by its name whether a variable holds a token, a password or a key."""
    return len(value) >= MIN_LENGTH and bool(_SECRET_NAME.search(name)) and not _NOT_SECRET.search(name)


class Masker:
    """Replaces the values of the named variables, and of any whose name gives it away, by their names."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        named = set(names)
        # Output is masked by the line, so each line of a key file is a secret of its own.
        parts = {
            part: f"<{name}>"
            for name, value in os.environ.items()
            if name in named or looks_secret(name, value)
            for part in value.splitlines()
            if len(part) >= MIN_LENGTH
        }
        self._masks = sorted(parts.items(), key=lambda mask: -len(mask[0]))

    def __call__(self, text: str) -> str:
        for secret, mask in self._masks:
            text = text.replace(secret, mask)
        return text
