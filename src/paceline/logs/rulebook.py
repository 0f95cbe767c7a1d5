"""Loads the rules in rules/, and says what a line is a sign of."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal, get_args

import re2

# Where a line matches several, the first kind here wins. docs/diagnosis.md says what each means.
Kind = Literal[
    "unstuck", "excuse", "harmless", "cause", "symptom", "hint", "progress", "remark", "echo", "death",
    "crash", "exit", "odd", "log",
]  # fmt: skip
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True, eq=False)
class FailureRule:
    """A known cause of failure, with what it means and what to do about it."""

    id: str
    meaning: str
    remedy: str
    infrastructure: bool = False
    # Whether it holds even though training goes on afterwards.
    lasting: bool = False
    # Whether the node at fault is the one that does not print it.
    blames_absent: bool = False
    # Whether it is a signal to every process, so that later errors follow from it.
    scheduler: bool = False


@dataclass(frozen=True, eq=False)
class Sign:
    """A pattern for lines, and what a line that matches it indicates. A general sign has no rule."""

    kind: Kind
    pattern: str
    rule: FailureRule | None = None
    # Its place in the order of precedence. Lower is nearer the root cause.
    rank: int = 0

    def search(self, text: str) -> Any:
        return re2.search(f"(?i){self.pattern}", text)


def load_rules(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("rules", f"{name}.toml").read_text(encoding="utf-8"))


@cache
def all_signs() -> tuple[Sign, ...]:
    """Every rule's signs and the general ones, in order of precedence."""
    general = load_rules("general")
    tables = {name: table for file in general["files"] for name, table in load_rules(file).items()}
    found: list[tuple[Kind, str, FailureRule | None]] = []
    for name in general["order"]:
        table = tables[name]
        rule = FailureRule(name, **{key: value for key, value in table.items() if key not in (*KINDS, "samples")})
        found += [(kind, each, rule) for kind in KINDS for each in table.get(kind, ())]
    found += [(kind, each, None) for kind in KINDS for each in general.get(kind, {}).get("patterns", ())]
    found.sort(key=lambda sign: KINDS.index(sign[0]))
    return tuple(Sign(*sign, rank=rank) for rank, sign in enumerate(found))


@cache
def _matcher() -> Any:
    # RE2 tries all patterns in one pass, and no line can make it slow.
    options = re2.Options()
    options.case_sensitive = False
    options.max_mem = 32 << 20
    matcher = re2.Set.SearchSet(options)
    for sign in all_signs():
        matcher.Add(sign.pattern)
    matcher.Compile()
    return matcher


def classify(text: str) -> list[Sign]:
    """What the line is a sign of, the decisive one first."""
    found = [all_signs()[index] for index in sorted(_matcher().Match(text) or ())]
    if found and found[0].kind == "harmless" and (crashes := [sign for sign in found if sign.kind == "crash"]):
        # An exception that quotes a harmless warning is not harmless, unlike a warning that quotes an exception.
        raised = min(sign.search(text).start() for sign in crashes)
        return [sign for sign in found if sign.kind != "harmless" or sign.search(text).start() <= raised]
    return found
