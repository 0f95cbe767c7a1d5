"""Decides each environment variable and XLA flag of an arm, and remembers who asked for it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from paceline.agent.masking import looks_secret
from paceline.records.evidence import Gpu
from paceline.records.stack import PreparedStack, Setting
from paceline.spec.stack import Stack
from paceline.spec.workload import Workload
from paceline.spec.xla_flags import read_flags, write_flags
from paceline.stacks.errors import StackError, about
from paceline.stacks.flag_check import Unchecked, find_jaxlib
from paceline.stacks.interpreters import find_python
from paceline.stacks.tuning import Entry, Profile, load_profile, pick_profile

RUNTIME_PREFIXES = ("XLA_", "JAX_", "NCCL_", "RCCL_", "NVTE_")
_PLACES = {"shell": "in your shell's XLA_FLAGS: ", "workload": "in the workload's settings: "}


def check_stack(stack: Stack, *, folder: Path) -> None:
    """The checks that take no time. Raises StackError."""
    with about("tuning"):
        load_profile(stack.tuning, folder=folder)
    with about("env"):
        read_flags(stack.env.get("XLA_FLAGS") or "", folder=folder)
    if stack.python and not stack.image:
        find_python(stack.python, folder=folder)


def settle(
    stack: Stack, workload: Workload, prepared: PreparedStack, gpus: Sequence[Gpu], *, folder: Path
) -> PreparedStack:
    """Fill in the settings, now that the node's GPUs are known."""
    given = prepared.inherited | workload.env | stack.env
    if (given.get("JAX_PLATFORMS") or "").lower().partition(",")[0] == "cpu":
        gpus = ()
    with about("tuning"):
        profile = load_profile(stack.tuning, folder=folder) or pick_profile(gpus)
    settings, dropped = _decide(stack, workload, prepared, profile, folder)
    notes = [*prepared.notes, *_fit(stack, profile, gpus), *dropped]
    if prepared.image:
        notes += _left_in_shell(stack, settings)
    elif gpus and stack.packages and _has_cpu_only_jax(Path(prepared.python).parent.parent):
        example = "jax[cuda13]==VERSION" if gpus[0].vendor == "cuda" else "jax-rocm7-plugin and jax-rocm7-pjrt"
        notes.append(f"These packages give a JAX that cannot use the {gpus[0].name}. List {example}.")
    return prepared.model_copy(update={"settings": tuple(settings), "notes": tuple(dict.fromkeys(notes))})


def settle_profile(tuning: str, prepared: PreparedStack, gpus: Sequence[Gpu], *, folder: Path) -> PreparedStack:
    """A profile alone, for use outside Paceline. One that is named may be meant for another machine."""
    stack = Stack(tuning=tuning)
    if not (profile := load_profile(tuning, folder=folder)):
        return settle(stack, Workload(), prepared, gpus, folder=folder)
    settings, dropped = _decide(stack, Workload(), prepared, profile, folder)
    return prepared.model_copy(update={"settings": tuple(settings), "notes": (*prepared.notes, *dropped)})


def check_flags(stack: Stack, workload: Workload, prepared: PreparedStack, *, folder: Path) -> None:
    """Refuse the user's own dead flags, which needs no knowledge of the nodes."""
    _decide(stack, workload, prepared, Profile(), folder)


def environment(prepared: PreparedStack) -> dict[str, str | None]:
    """What to lay over the inherited variables. None unsets one."""
    variables: dict[str, str | None] = {**prepared.activation}
    variables |= {setting.name: setting.value for setting in prepared.settings if setting.kind == "env"}
    if any(setting.kind == "xla_flag" for setting in prepared.settings):
        variables["XLA_FLAGS"] = write_flags(_flags(prepared.settings)) or None
    return variables


def _fit(stack: Stack, profile: Profile, gpus: Sequence[Gpu]) -> Iterator[str]:
    archs = sorted({gpu.arch.partition(":")[0] for gpu in gpus})
    if profile.gpus and set(archs).isdisjoint(profile.gpus):
        yield f"Profile {profile.name} is for other hardware than {' and '.join(archs) or 'a CPU'}."
    elif archs and not profile.gpus and stack.tuning.lower() == "auto":
        yield f"No profile is made for {' and '.join(archs)}, so the general one, {profile.name}, is used."


def _has_cpu_only_jax(prefix: Path) -> bool:
    return any(not (jax.parent / "jax_plugins").is_dir() for jax in prefix.glob("lib/*/site-packages/jaxlib"))


def _decide(
    stack: Stack, workload: Workload, prepared: PreparedStack, profile: Profile, folder: Path
) -> tuple[list[Setting], list[str]]:
    settings = _merged(stack, workload, prepared, profile, folder)
    # These decide which jaxlib the workload imports. Relative entries start at its working directory.
    paths = {
        each.name: os.pathsep.join(str(folder / part) for part in (each.value or "").split(os.pathsep) if part)
        for each in settings
        if each.name in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }
    try:
        return _checked(settings, prepared.model_copy(update={"activation": prepared.activation | paths}))
    except StackError as error:
        if not workload.command or stack.python or stack.packages or stack.image:
            raise
        hint = f"That is the jaxlib of {prepared.python}. If the command uses another, name it under 'python'."
        raise StackError(f"{error}\n{hint}", key=error.key) from None


def _flags(settings: Iterable[Setting]) -> dict[str, str]:
    return {each.name: each.value for each in settings if each.kind == "xla_flag" and each.value is not None}


def _merged(stack: Stack, workload: Workload, prepared: PreparedStack, profile: Profile, folder: Path) -> list[Setting]:
    given = prepared.inherited | workload.env | stack.env
    wanted = {
        name: entry
        for name, entry in profile.env.items()
        if not given.get(entry.unless or "") and name not in stack.secrets
    }
    source = f"profile {profile.name}"
    tuned = [*_tuned("env", wanted, source), *_tuned("xla_flag", profile.xla_flags, source)]
    relevant = {
        name: value
        for name, value in prepared.inherited.items()
        if name == "XLA_FLAGS" or (name in wanted and not looks_secret(name, value))
    }
    inherited = _given(relevant, {}, "image" if prepared.image else "shell", folder)
    if given.get("XLA_FLAGS", "") is None:
        # XLA_FLAGS: null asks for none of the inherited flags.
        dropped = [each for each in inherited if each.kind == "xla_flag"]
        inherited = [each for each in inherited if each not in dropped]
        tuned[:0] = [each.model_copy(update={"value": None, "source": "spec"}) for each in dropped]
    weakest_first = [*inherited, *tuned] if prepared.image else [*tuned, *inherited]
    weakest_first += _given(workload.env, workload.xla_flags, "workload", folder)
    weakest_first += _given(stack.env, stack.xla_flags, "spec", folder)
    winners: dict[tuple[str, str], Setting] = {}
    for setting in weakest_first:
        loser = winners.get((setting.kind, setting.name))
        if loser and loser.value != setting.value and not setting.reason:
            lost = "leaves it unset" if loser.value is None else f"has '{loser.value}'"
            setting = setting.model_copy(update={"reason": f"Overrides the {loser.source}, which {lost}."})
        winners[setting.kind, setting.name] = setting
    return sorted(winners.values(), key=lambda setting: setting.kind)


def _tuned(kind: Literal["env", "xla_flag"], entries: Mapping[str, Entry], source: str) -> Iterator[Setting]:
    for name, entry in entries.items():
        yield Setting(kind=kind, name=name, value=entry.value, source=source, reason=entry.reason)


def _given(env: Mapping[str, str | None], flags: Mapping[str, str | None], source: str, folder: Path) -> list[Setting]:
    with about("env", _PLACES.get(source, "")):
        flags = {**read_flags(env.get("XLA_FLAGS") or "", folder=folder), **flags}
    return [
        *(Setting(kind="env", name=name, value=env[name], source=source) for name in env if name != "XLA_FLAGS"),
        *(Setting(kind="xla_flag", name=name, value=value, source=source) for name, value in flags.items()),
    ]


def _checked(settings: list[Setting], prepared: PreparedStack) -> tuple[list[Setting], list[str]]:
    """The settings without the dead flags of a profile or an image, and notes on those."""
    flags = _flags(settings)
    if not flags or not (jaxlib := find_jaxlib(prepared)):
        return settings, []
    try:
        refused = jaxlib.refused(flags)
        dead = [each for each in settings if each.kind == "xla_flag" and each.name in refused]
        errors = [
            f"{_PLACES.get(each.source, '')}{refused[each.name]} {jaxlib.advice(each.name, flags[each.name])}"
            for each in dead
            if each.source in ("spec", "workload", "shell")
        ]
    except Unchecked as error:
        return settings, [f"XLA flags were not checked, as jaxlib {jaxlib.version} does not load here: {error}"]
    if errors:
        raise StackError("\n".join(errors), key="xla_flags")
    notes = [f"Dropped a flag of the {each.source}: {refused[each.name]}" for each in dead]
    return [
        each.model_copy(update={"value": None, "reason": refused[each.name]}) if each in dead else each
        for each in settings
    ], notes


def _left_in_shell(stack: Stack, settings: Sequence[Setting]) -> list[str]:
    decided = {setting.name for setting in settings if setting.source in ("spec", "workload")}
    exported = {name for name in os.environ if name.startswith(RUNTIME_PREFIXES)}
    names = sorted(exported - decided - set(stack.secrets))
    if not names:
        return []
    return [f"Your shell's {', '.join(names)} will not reach the container. Put what it needs under 'env'."]
