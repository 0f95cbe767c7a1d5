"""Tuning profiles: settings as data, each with its reason and source."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, JsonValue

from paceline.agent.masking import holds_login, looks_secret
from paceline.records.errors import InputError, suggest
from paceline.records.evidence import Gpu
from paceline.spec.values import Names
from paceline.stacks.datafiles import DATA, read_data, validate


class TuningEntry(BaseModel, frozen=True, extra="forbid"):
    """One variable or XLA flag of a profile. A value of None unsets it."""

    value: str | None
    reason: str | None = None
    source: str | None = None
    # Left out where this variable is set, because the two cannot be used together.
    unless: str | None = None


def _entries(given: object) -> object:
    if not isinstance(given, dict):
        return given
    entries = {}
    for name, entry in given.items():
        if not re.fullmatch(r"-*[A-Za-z_]\w*", name):
            raise ValueError(f"'{name}' is not a valid name. Write each entry as NAME: value.")
        entries[name.lstrip("-")] = entry if isinstance(entry, dict) else {"value": entry}
        if "\0" in str(entries[name.lstrip("-")].get("value")):
            raise ValueError(f"the value of {name} holds a NUL character, which no program can be given.")
    return entries


class TuningProfile(BaseModel, frozen=True, extra="forbid"):
    """A named set of variables and XLA flags, built in or from the user's file."""

    name: str = ""
    description: str = ""
    extends: str | None = None
    # The architectures for which `auto` picks it.
    gpus: Names = ()
    env: Annotated[dict[str, TuningEntry], BeforeValidator(_entries)] = {}
    xla_flags: Annotated[dict[str, TuningEntry], BeforeValidator(_entries)] = {}
    # Of the workload that it was tuned for.
    options: dict[str, JsonValue] = {}


@cache
def builtin_profiles() -> dict[str, TuningProfile]:
    return {file.stem: _read(file, name=file.stem) for file in sorted((DATA / "tuning").glob("*.yaml"))}


def load_profile(tuning: str, *, folder: Path) -> TuningProfile | None:
    """The profile that a name or a path stands for. None for `auto`, which only a node can answer."""
    name = tuning.lower()
    if name == "auto":
        return None
    if name in ("none", "off"):
        return TuningProfile(name="none")
    if name in builtin_profiles():
        return builtin_profiles()[name]
    path = folder / Path(tuning).expanduser()
    if "/" in tuning or path.suffix in (".yaml", ".yml", ".json") or path.is_file():
        return _read(path, name=tuning)
    hint = suggest(name, ["auto", "none", *builtin_profiles()])
    raise InputError(f"no tuning profile is named '{tuning}'. {hint} The path of a profile file works too.")


def pick_profile(gpus: Sequence[Gpu]) -> TuningProfile:
    """The profile for these GPUs, else their vendor's general one. No GPUs means the CPU."""
    profiles = builtin_profiles()
    if not gpus:
        return profiles["cpu"]
    # ROCm appends features, as in gfx942:sramecc+:xnack-.
    archs = {gpu.arch.partition(":")[0] for gpu in gpus}
    return next((each for each in profiles.values() if archs <= set(each.gpus)), profiles[gpus[0].vendor])


def _read(path: Path, *, name: str) -> TuningProfile:
    document = read_data(path, example="env: {NAME: value}")
    profile = validate(TuningProfile, document.data, document, ())
    for variable, entry in profile.env.items():
        if variable == "XLA_FLAGS":
            raise document.error(("env", variable), "in a profile, list the flags under 'xla_flags'.")
        if looks_secret(variable, entry.value or "") or holds_login(entry.value or ""):
            remedy = f"Export it, and write 'secrets: [{variable}]' in the spec."
            raise document.error(("env", variable), f"this looks like a secret, and results show it. {remedy}")
    for flag, entry in profile.xla_flags.items():
        if holds_login(entry.value or ""):
            raise document.error(("xla_flags", flag), "this URL holds a login, and results show it. Leave that out.")
    if profile.extends is None:
        return profile.model_copy(update={"name": name})
    files = {file.stem: file for file in (DATA / "tuning").glob("*.yaml")}
    if not (file := files.get(profile.extends.lower())):
        hint = suggest(profile.extends, list(files))
        raise document.error(("extends",), f"no built-in profile is named '{profile.extends}'. {hint}")
    parent = _read(file, name=file.stem)
    merged = {"env": parent.env | profile.env, "xla_flags": parent.xla_flags | profile.xla_flags}
    return profile.model_copy(update={"name": name, **merged})
