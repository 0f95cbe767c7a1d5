"""The frameworks by name: Paceline's own, and those that other packages add."""

from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from paceline.frameworks import (
    big_vision,
    builtin,
    collectives,
    command,
    function,
    levanter,
    maxtext,
    megatron,
    paxml,
    pytest,
    t5x,
    torchtitan,
)
from paceline.frameworks.base import Framework, LogFormat, OptionError
from paceline.frameworks.nodes import probe
from paceline.records.errors import suggest

_GROUP = "paceline.frameworks"
_TRAINERS = (maxtext, builtin, levanter, megatron, torchtitan, t5x, paxml, big_vision)
_MODULES = (*_TRAINERS, collectives, command, function, pytest, probe)
_OWN = {
    each.name: each
    for each in (*(module.FRAMEWORK for module in _MODULES), collectives.RCCL_TESTS, builtin.COLLECTIVES)
}


@cache
def _plugins() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=_GROUP) if point.name not in _OWN}


def framework(name: str) -> Framework:
    """Find a framework by its name. Raises OptionError if there is none, or its plugin is broken."""
    if name in _OWN:
        return _OWN[name]
    if name not in _plugins():
        raise OptionError(f"no framework is named '{name}'. {suggest(name, [*_OWN, *_plugins()])}")
    return _load(_plugins()[name])


@cache
def log_formats() -> tuple[LogFormat, ...]:
    """Every known format once, Paceline's own first."""
    frameworks = [each for each in _OWN.values() if each not in (pytest.FRAMEWORK, probe.FRAMEWORK)]
    for point in _plugins().values():
        # A broken plugin is reported to whoever names it.
        with suppress(OptionError):
            frameworks.append(_load(point))
    formats: dict[str, LogFormat] = {}
    for each in frameworks:
        for log_format in each.formats:
            formats.setdefault(log_format.name, log_format)
    return tuple(formats.values())


def _load(point: EntryPoint) -> Framework:
    remedy = "Repair or remove the package that provides it."
    try:
        loaded = point.load()
    except Exception as error:
        raise OptionError(f"framework '{point.name}' ({point.value}) fails with {error!r}. {remedy}") from error
    if not isinstance(loaded, Framework):
        raise OptionError(f"framework '{point.name}' ({point.value}) is not a Framework. {remedy}")
    return loaded
