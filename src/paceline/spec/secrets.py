"""Keeps secrets out of specs. A spec is stored with its run, so it may name secrets but never hold one."""

import os
import re
from collections.abc import Iterator
from typing import Any

from paceline.agent.masking import hide_logins, holds_login, looks_secret, secret_values
from paceline.records.base import ARMS
from paceline.spec.document import Document, KeyPath
from paceline.spec.model import Spec

_LOGIN_REMEDY = "Export the URL in your shell and list its variable under 'secrets', or for a download use ~/.netrc."


def refuse_secrets(spec: Spec, document: Document) -> None:
    """Raise InputError if the document holds a secret, or names one that is not set."""
    for arm in ARMS:
        for name in spec.stack(arm).secrets:
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise document.error((arm, "secrets"), "list names only, and export the values in your shell.")
            if name not in os.environ:
                raise document.error((arm, "secrets"), f"{name} is not set. Export it, or take it off the list.")
    values = secret_values([*spec.baseline.secrets, *spec.candidate.secrets])
    # A pod template may have come from a file of its own.
    template = getattr(spec.cluster, "pod_template", None)
    for path, text in (*_texts(document.data, ()), *_texts(template, ("cluster", "pod_template"))):
        key = path[-1]
        if looks_secret(key, text):
            remedy = f"Export {key.upper()} in your shell and write 'secrets: [{key.upper()}]' instead."
            raise document.error(path, f"this looks like a secret, and the spec is stored with the run. {remedy}")
        if holds_login(text):
            raise document.error(path, f"this URL holds a login, and the spec is stored with the run. {_LOGIN_REMEDY}")
        if without_secrets(text) != " ".join(text.split()):
            raise document.error(path, "this passes a secret, and the spec is stored with the run. Use 'secrets'.")
        for value, name in values.items():
            if value in text and "secrets" not in path:
                raise document.error(path, f"this holds the value of {name}. Read it from the environment instead.")


def without_secrets(command: str) -> str:
    """Return a command without its URLs' logins, and the words that give a secret to a variable or a flag."""
    words = hide_logins(command).split()
    return " ".join(word for before, word in zip(["", *words], words, strict=False) if not _gives_secret(before, word))


def _gives_secret(before: str, word: str) -> bool:
    name, equals, value = word.partition("=")
    if not equals:
        name, value = before if before.startswith("-") and not word.startswith("-") else "", word
    return "$" not in value and looks_secret(name.lstrip("-").replace("-", "_"), value)


def _texts(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list | tuple) and path[-1] in ("command", "args"):
        yield path, " ".join(map(str, value))
    elif isinstance(value, dict) and "pod_template" in path and value.keys() >= {"name", "value"}:
        # $(NAME) stands for another of the pod's variables.
        yield (*path, str(value["name"])), re.sub(r"\$\(\w+\)", "$X", str(value["value"]))
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if path and holds_login(str(key)):
                yield path, str(key)
            yield from _texts(item, (*path, str(key)))
