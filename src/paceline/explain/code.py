"""One arm's own code: which frames are the user's, and under which names people know them."""

import ast
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from paceline.explain.hlo.program import CallStack, Frame

_LIBRARY = re.compile(
    r"-packages/|/lib/python\d|^<|/(jax|flax|optax|equinox)/(_src|nnx|linen|core)/|/paceline-\w+/(hook|lib)/"
)


def is_own(path: str) -> bool:
    """Guess from its path alone whether a file is the user's."""
    return bool(path) and not _LIBRARY.search(path)


def library_name(path: str) -> str:
    """Shorten the path of a library's file to the one inside its package."""
    return re.split(r"-packages/|/lib/(?:python[\d.]+/)?", path)[-1]


def bare_function(function: str) -> str:
    """Drop the functions around a nested one from its name."""
    return function.rpartition(".<locals>.")[2]


class CodeFile(NamedTuple):
    # As its process knew it, and as the user does: from the folder that the program runs in.
    path: str
    name: str
    module: str
    text: str


class Code:
    """The user's files that an arm had loaded. Without any, as for a trace from elsewhere, paths alone decide."""

    def __init__(self, files: Iterable[CodeFile] = ()) -> None:
        by_path = {file.path: file for file in files}
        self.files = {file.name: file for file in by_path.values()}
        self._names: dict[str, str | None] = {path: file.name for path, file in by_path.items()}
        self._lines = {name: file.text.split("\n") for name, file in self.files.items()}
        self._functions: dict[str, dict[int, str]] = {}
        # By the stack's identity, which is quicker to look up. The stack is kept so that this stays its own.
        self._own: dict[int, tuple[CallStack, CallStack]] = {}

    def lines(self, name: str) -> list[str]:
        return self._lines.get(name, [])

    def line(self, name: str, number: int) -> str:
        return "".join(self.lines(name)[number - 1 : number]).strip()

    def only_line_with(self, word: str) -> Frame | None:
        """Find the line of code that has a word, if just one does."""
        lines = ((name, number, line) for name, each in self._lines.items() for number, line in enumerate(each, 1))
        found = [Frame(name, number) for name, number, line in lines if word in line.partition("#")[0]]
        return found[0] if len(found) == 1 else None

    def own_frames(self, stack: CallStack) -> CallStack:
        """Return the user's frames of a stack, the innermost first, under their files' names."""
        if id(stack) not in self._own:
            named = ((self._name(frame.file), frame) for frame in stack)
            own = (
                Frame(name, frame.line, self.function_at(name, frame.line) or _short(frame.function))
                for name, frame in named
                if name
            )
            self._own[id(stack)] = stack, tuple(dict.fromkeys(own))
        return self._own[id(stack)][1]

    def function_at(self, name: str, line: int) -> str | None:
        """Name the function or method that a line is in, `<module>` outside all, or None without the source."""
        if name not in self._functions:
            self._functions[name] = _functions_by_line("\n".join(self.lines(name)))
        return self._functions[name].get(line)

    def is_own(self, path: str) -> bool:
        return self._name(path) is not None

    def _name(self, path: str) -> str | None:
        if path not in self._names:
            # A program from a compile cache has the paths of another copy of the same files.
            namesakes = (name for name in self.files if path.endswith(f"/{name}")) if self.files else [path]
            self._names[path] = max(namesakes, key=len, default=None) if is_own(path) else None
        return self._names[path]


def _short(function: str) -> str:
    return bare_function(function.removesuffix(".<locals>.<lambda>"))


def _functions_by_line(text: str) -> dict[int, str]:
    found: dict[int, str] = {}
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        found = dict.fromkeys(range(1, text.count("\n") + 2), "<module>") if text else {}
        classes = {
            id(child): f"{node.name}."
            for node in ast.walk(tree)
            if isinstance(node, ast.ClassDef)
            for child in node.body
        }
        # Outer functions come first, so inner ones overwrite them.
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first = min(each.lineno for each in (node, *node.decorator_list))
                name = classes.get(id(node), "") + node.name
                found |= dict.fromkeys(range(first, (node.end_lineno or first) + 1), name)
    return found
