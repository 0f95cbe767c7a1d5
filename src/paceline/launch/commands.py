"""A launch's commands as shell text, for the run folder and for dry runs. What the ranks share is written once."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from paceline.agent.masking import Masker
from paceline.agent.protocol import RankPlan
from paceline.frameworks.launching import script_file
from paceline.frameworks.scripts.mpi import TOKEN
from paceline.records.base import Record
from paceline.store.folder import RunFolder

_WIDTH = 110
# Each limit's flag in bash's ulimit, and its unit there.
_ULIMITS = {"nofile": ("n", 1), "nproc": ("u", 1), "memlock": ("l", 1024), "stack": ("s", 1024)}


class RankCommand(Record, frozen=True):
    """What one rank runs, with no secret in it."""

    rank: int
    host: str
    argv: tuple[str, ...]
    # Laid over the agent's own environment. None unsets.
    env: dict[str, str | None]
    cwd: str
    limits: dict[str, int]
    # Made before it starts.
    folders: tuple[str, ...]
    # Run after it ends.
    cleanup: tuple[str, ...]


class ShellTemplate:
    """Writes the words of several alike commands as one, with a shell variable for each part that differs."""

    def __init__(self) -> None:
        # The name of each variable, by its values in the commands' order.
        self._names: dict[tuple[str, ...], str] = {}
        # The name of each word of several lines, such as a program that `python -c` is given.
        self.scripts: dict[str, str] = {}

    def words(self, commands: Sequence[Sequence[str]]) -> list[str]:
        """Return the quoted words that stand for those of every command."""
        return [self._word(column) for column in zip(*commands, strict=True)]

    def values(self, index: int) -> str:
        """Return the assignments that make the words those of one command."""
        return " ".join(f"{name}={shlex.quote(values[index])}" for values, name in self._names.items())

    def variable(self, values: tuple[str, ...], name: str) -> str:
        """Refer to the variable that has these values. A new one is called `name`, if that is free."""
        if values not in self._names:
            is_free = re.fullmatch(r"[a-z]\w*", name, re.ASCII) and name not in self._names.values()
            self._names[values] = name if is_free else f"part{len(self._names) + 1}"
        is_plain = re.fullmatch(r"[\w,]+", "".join(values)) and all(values)
        return f"${self._names[values]}" if is_plain else f'"${self._names[values]}"'

    def _word(self, column: tuple[str, ...]) -> str:
        first = column[0]
        if column.count(first) == len(column):
            if "\n" not in first:
                return shlex.quote(first)
            name = file.name.replace(".", "_") if (file := script_file(first)) else f"script{len(self.scripts) + 1}"
            return f'"${self.scripts.setdefault(first, name)}"'
        # Names, numbers and lists of numbers are at the even places, and what is between them at the odd ones.
        split = [re.split(r"((?:(?!(?<=\d),\d)\W)+)", word, flags=re.ASCII) for word in column]
        if any(parts[1::2] != split[0][1::2] for parts in split):
            start = os.path.commonprefix(column)  # noqa: RUF071 (these are not paths)
            return (start and shlex.quote(start)) + self.variable(tuple(word[len(start) :] for word in column), "")
        text = literal = ""
        for values in zip(*split, strict=True):
            if values.count(values[0]) == len(values):
                literal += values[0]
                continue
            assigned = re.search(r"([A-Z_]+)=$", literal)
            text += (literal and shlex.quote(literal)) + self.variable(values, assigned[1].lower() if assigned else "")
            literal = ""
        return text + (literal and shlex.quote(literal))


def rank_commands(ranks: Sequence[RankPlan]) -> list[RankCommand]:
    """Take from the ranks' plans what each runs, and mask the secrets in it."""
    mask = cache(Masker(ranks[0]["secrets"]))
    return [
        RankCommand(
            rank=plan["rank"],
            host=plan["host"],
            argv=tuple(map(mask, plan["argv"])),
            env={name: value and mask(value) for name, value in plan["env"].items() if name != TOKEN},
            cwd=plan["cwd"],
            limits=plan["limits"],
            folders=(*plan["folders"], str(Path(plan["marker"]).parent)),
            cleanup=tuple(plan["cleanup"]),
        )
        for plan in ranks
    ]


def alike_ranks(commands: Iterable[RankCommand]) -> list[list[RankCommand]]:
    """Group the ranks whose commands have one shape. Only nodes that differ make more than one group."""
    groups: dict[object, list[RankCommand]] = {}
    for each in commands:
        variables = tuple((name, value is None) for name, value in each.env.items())
        shape = (len(each.argv), len(each.cleanup), len(each.folders), variables, tuple(each.limits.items()))
        groups.setdefault(shape, []).append(each)
    return list(groups.values())


def rank_lines(group: Sequence[RankCommand], template: ShellTemplate) -> list[str]:
    """Return the lines of bash that start any one of these alike ranks, given the template's variables."""
    if len(group) > 1:
        template.variable(tuple(str(each.rank) for each in group), "rank")
    env, argv = template.words([_env_words(each.env) for each in group]), template.words([each.argv for each in group])
    lines = [
        *wrapped(template.words([("mkdir", "-p", *each.folders) for each in group])),
        " ".join(template.words([("cd", each.cwd) for each in group])),
        *_limit_lines(group[0].limits),
    ]
    if cleanup := template.words([each.cleanup for each in group]):
        lines.append(f"trap {shlex.quote(' '.join(cleanup))} EXIT")
    return [*lines, *(wrapped(["env", *env], argv) if env else wrapped(argv))]


def wrapped(*parts: Sequence[str]) -> list[str]:
    """Fill lines with one command's quoted words. Each part, and each run of --env flags, starts a new line."""
    lines: list[str] = []
    for words in parts:
        for before, word in zip([None, *words], words, strict=False):
            if before is None or _is_env(before) != _is_env(word):
                lines.append(word)
            elif len(lines[-1]) + len(word) < _WIDTH or (re.fullmatch(r"-[\w-]+", before) and word[0] not in "-/"):
                lines[-1] += f" {word}"
            else:
                lines.append(word)
    indented = [lines[0], *(f"    {line}" for line in lines[1:])]
    return [*(f"{line} \\" for line in indented[:-1]), indented[-1]]


def request_lines(request: Sequence[str]) -> list[str]:
    """Write a scheduler's request, which is either a command's options or the lines of a document."""
    if all(word.startswith("-") for word in request):
        return [shlex.join(request)]
    return "\n".join(request).splitlines()


def save_commands(folder: RunFolder, ranks: Sequence[RankPlan]) -> None:
    """Keep a launch's commands in its folder, as a script that starts any one rank again."""
    launch, functions, scripts, cases = ranks[0]["launch"], [], [], []
    for number, group in enumerate(alike_ranks(rank_commands(ranks)), 1):
        template = ShellTemplate()
        functions += [f"start{number}() {{", *(f"    {line}" for line in rank_lines(group, template)), "}"]
        if template.scripts:
            scripts += [f"scripts{number}() {{"]
            scripts += [*(f"{name}={shlex.quote(text)}" for text, name in template.scripts.items()), "}"]
        start = f"scripts{number}; start{number}" if template.scripts else f"start{number}"
        for index, each in enumerate(group):
            case = "; ".join(filter(None, [template.values(index), start]))
            cases.append((each.rank, f"    {each.rank}) {case} ;;  # on {' '.join(each.host.split())}"))
    lines = [
        "#!/bin/bash",
        f"# What each rank of launch {launch} ran, with secrets masked. To start one again: bash commands.sh RANK",
        "set -e",
        *functions,
        *scripts,
        "case $1 in",
        *(case for _, case in sorted(cases)),
        f'    *) echo "Give a rank from 0 to {len(ranks) - 1}." >&2; exit 2 ;;',
        "esac",
    ]
    folder.save_commands(launch, "\n".join(lines) + "\n")


def save_request(folder: RunFolder, scheduler: str, request: Sequence[str]) -> None:
    """Add what a scheduler was asked for to the run folder."""
    folder.add_request(Masker()("\n".join([f"# Asked of {scheduler}:", *request_lines(request)])))


def save_agent_commands(folder: RunFolder, commands: Sequence[Sequence[str]]) -> None:
    """Add the commands that start the agents to the run folder."""
    mask, template = cache(Masker()), ShellTemplate()
    lines = wrapped(template.words([list(map(mask, argv)) for argv in commands]))
    scripts = [f"{name}={shlex.quote(text)}" for text, name in template.scripts.items()]
    values = [f"# node {node}: {template.values(node)}" for node in range(len(commands)) if len(commands) > 1]
    folder.add_request("\n".join(["# The agents' command:", *scripts, *lines, *values]))


def _is_env(word: str) -> bool:
    return word.lstrip("'").startswith("--env=")


def _env_words(env: Mapping[str, str | None]) -> list[str]:
    unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
    return [*unset, *(f"{name}={value}" for name, value in env.items() if value is not None)]


def _limit_lines(limits: Mapping[str, int]) -> Iterator[str]:
    """Raise each soft limit as the agent does: as far as the hard one allows."""
    for name, value in limits.items():
        flag, unit = _ULIMITS[name]
        yield f"ulimit -S{flag} {value // unit if value >= 0 else 'unlimited'} || ulimit -S{flag} hard  # {name}"
