"""What a tuning may change: for each key of a stack, the values to try."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from paceline.records.errors import InputError
from paceline.records.run import Run
from paceline.search.changes import Change, apply_changes
from paceline.search.points import assignments_of, split_values
from paceline.spec.load import LoadedSpec, load_resolved
from paceline.spec.stack import Stack
from paceline.spec.values import as_text
from paceline.stacks.datafiles import DATA, read_data
from paceline.train.layout import DEFAULT_BATCH

Space = dict[str, list[Any]]
Settings = Mapping[str, Any]

_KEY = re.compile(r"(env|xla_flags|options)\.(.+)")


def given_space(loaded: LoadedSpec, over: Sequence[str], file: Path | None) -> Space:
    """Read the space that --over and --space give."""
    space: Space = dict(split_values(text, "--over") for text in over)
    in_file = read_data(file, example="env.NAME: [1, 2]").data if file else {}
    for key, values in in_file.items():
        named = {f"{key}.{name}": own for name, own in values.items()} if isinstance(values, dict) else {key: values}
        space |= {name: own if isinstance(own, list) else [own] for name, own in named.items()}
    for key, values in space.items():
        if not _KEY.fullmatch(key) or not values or key == "env.XLA_FLAGS":
            raise InputError(f"Cannot tune '{key}'. Give values for env.NAME, xla_flags.NAME or options.NAME.")
        space[key] = [_checked(loaded, key, value) for value in values]
    return space


def _checked(loaded: LoadedSpec, key: str, value: Any) -> Any:
    """Return a value as the spec would hold it. A secret is refused, as it is there."""
    section, _, name = key.partition(".")
    if section == "options":
        if "://" in str(value):
            load_resolved(loaded.spec.model_dump(mode="json"), assignments_of(key, value))
        return yaml.safe_load(value) if isinstance(value, str) and re.fullmatch(r"[\w.+-]+", value) else value
    stack = load_resolved(loaded.spec.model_dump(mode="json"), assignments_of(key, value)).spec.candidate
    return getattr(stack, section)[name.lstrip("-")]


def default_space(first: Run, framework: str) -> Space:
    """Return the platform's space, for the nodes that the first trial found."""
    spaces, gpus = yaml.safe_load((DATA / "spaces.yaml").read_bytes()), first.manifest.nodes[0].gpus
    names = ["gpu", gpus[0].vendor, framework, f"{framework} on gpu"] if gpus else ["cpu", framework]
    workload = load_resolved(first.manifest.spec).spec.workload_of("baseline").on(gpus)
    devices = first.launches[0].evidence[0].global_devices or 1
    own = {"batch": math.ceil(DEFAULT_BATCH / devices) * devices} | workload.options
    space: Space = {}
    for key, values in ((key, values) for name in names for key, values in spaces.get(name, {}).items()):
        section, _, name = key.partition(".")
        if section != "options":
            space[key] = list(map(as_text, values))
        elif resolved := [each for value in values if (each := _resolved(value, own.get(name), len(gpus))) is not None]:
            space[key] = resolved
    return space


def _resolved(value: Any, own: Any, devices: int) -> Any:
    """Work out a value such as `x2`, which doubles the workload's own, or `devices`."""
    if factor := re.fullmatch(r"x(\d+)", str(value)):
        return own * int(factor[1]) if isinstance(own, int | float) else None
    return devices if value == "devices" else value


def with_settings(stack: Stack, settings: Settings) -> Stack:
    parts = ((*key.partition("."), value) for key, value in settings.items())
    return apply_changes(stack, (Change(key, name.lstrip("-"), value) for key, _, name, value in parts))
