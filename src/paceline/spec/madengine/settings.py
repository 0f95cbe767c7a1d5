"""A card's variables and arguments, with each secret replaced by the name of a variable."""

import re
import shlex
from typing import NamedTuple

from paceline.agent.masking import MIN_LENGTH, holds_login, looks_secret, secret_values
from paceline.records.errors import InputError
from paceline.spec.madengine.cards import ModelCard
from paceline.spec.secrets import without_secrets

# Wider than what a spec refuses, since nobody reads each imported value: MAD_SECRETS_HFTOKEN, WANDB_KEY, DB_PASS.
_SECRET_NAME = re.compile(r"MAD_SECRET|(?:HF|AUTH|API)TOKEN$|(?:^|_)(?:KEY|PASS|PWD|PAT|AUTH|CREDENTIALS?)$", re.I)
_TOKEN = re.compile(
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|AKIA)[A-Za-z0-9_-]*[A-Za-z0-9]{16}|Bearer \S|PRIVATE KEY"
)
# A field of JSON, as in --config '{"api_key": "..."}'.
_FIELD = re.compile(r"""["']([\w-]{1,64})["']\s{0,9}:\s{0,9}["']([^"']{1,1000})""")
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.S)
_SHELL_SYNTAX = re.compile(r"[;&|<>`*~]|\$\(|\$\{\w+[^\w}]")


class CardSettings(NamedTuple):
    env: dict[str, str]
    # In these, $NAME is a variable and $$ a dollar sign.
    args: list[str]
    # The variables that the user must export.
    secrets: list[str]
    notes: dict[str, str]


def card_settings(card: ModelCard) -> CardSettings:
    """Split a card's `args` into words, and take the secrets out of them and of `env_vars`."""
    given = {name: value for name, value in card.env_vars.items() if value is not None}
    valid = {name: value for name, value in given.items() if re.fullmatch(r"[A-Za-z_]\w*", name, re.A)}
    secrets = [name for name, value in valid.items() if _is_secret(name, value)]
    known = [*secret_values(), *(valid[name] for name in secrets if len(valid[name]) >= MIN_LENGTH)]
    secrets += [name for name, value in valid.items() if name not in secrets and _holds(value, known)]
    args, from_args = _hide_secrets(_split(card.args), known)
    notes = {}
    if len(valid) < len(given):
        notes["env_vars"] = "Names that no variable can have are left out. Use letters, digits and underscores."
    if _SHELL_SYNTAX.search(_QUOTED.sub(_still_active, card.args)):
        notes["args"] = "No shell reads them, so only quotes and $NAME work. Move other shell syntax into the script."
    if names := [*secrets, *from_args]:
        notes["secrets"] = f"Their values are left out. Export {', '.join(names)} in your shell."
    return CardSettings({name: value for name, value in valid.items() if name not in secrets}, args, names, notes)


def _is_secret(name: str, value: str) -> bool:
    if not value:
        return False
    # A short password is one too.
    by_name = looks_secret(name, value.ljust(MIN_LENGTH)) or (_SECRET_NAME.search(name) and len(value) >= MIN_LENGTH)
    return (
        bool(by_name)
        or holds_login(value)
        or bool(_TOKEN.search(value))
        or any(looks_secret(field.replace("-", "_").upper(), text) for field, text in _FIELD.findall(value))
        or without_secrets(value).split() != value.split()
    )


def _holds(text: str, secrets: list[str]) -> bool:
    return any(secret in text for secret in secrets)


def _split(args: str) -> list[str]:
    try:
        return shlex.split(_QUOTED.sub(_escape_dollars, args))
    except ValueError as error:
        raise InputError(f"args: {error}. Correct that, and import again.") from None


def _escape_dollars(quoted: re.Match[str]) -> str:
    """Double each dollar sign that a shell would leave as it is."""
    text = quoted[0]
    if text.startswith("'"):
        return text.replace("$", "$$")
    return re.sub(r"\\.", lambda escape: "$$" if escape[0] == r"\$" else escape[0], text)


def _still_active(quoted: re.Match[str]) -> str:
    """Keep of a quoted text what a shell would still act on."""
    return re.sub(r"\\.|[;&|<>*~]", "", quoted[0]) if quoted[0].startswith('"') else ""


def _hide_secrets(words: list[str], known: list[str]) -> tuple[list[str], list[str]]:
    """Put a variable in the place of each secret value, and list those variables."""
    safe: list[str] = []
    names = []
    for before, word in zip(["", *words], words, strict=False):
        lead = re.match(r"(?:[\w.-]{1,64}=(?!=*$))?", word)[0]  # type: ignore[index]
        flag = before if before.startswith("-") and "=" not in before and not word.startswith("-") else ""
        name, value = re.sub(r"\W", "_", (lead[:-1] or flag).lstrip("-"), flags=re.A).upper(), word[len(lead) :]
        is_variable = re.fullmatch(r"\$\w+|\$\{\w+\}", value)
        if not is_variable and (_is_secret(name, value) or _holds(word.replace("$$", "$"), known)):
            names.append(f"MAD_SECRETS_ARG{len(safe) + 1}")
            safe.append(f"{lead}${{{names[-1]}}}")
        else:
            safe.append(word)
    return safe, names
