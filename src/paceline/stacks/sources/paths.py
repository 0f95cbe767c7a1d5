"""The paths that a command line names, and where each leads in an arm's private copy."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from paceline.agent.masking import Masker
from paceline.agent.sources import in_project, place_in
from paceline.records.phrases import first_few
from paceline.records.stack import Source
from paceline.spec.document import map_texts
from paceline.spec.workload import Workload

SEARCH_PATHS = ("PYTHONPATH", "PATH", "LD_LIBRARY_PATH")

_SCRIPT = re.compile(r"([^\n]+?\.(?:py|sh|bash))(::?[^/]*)?")
_IN_TEXT = r"[^\s:=,;'\"`|&<>()\[\]{}]*"
_UPWARDS = re.compile(r"(?<![\w./~-])\.\./[\w./+-]+")
_QUOTED_PATH = re.compile(r"""["']((?:/|~/|\.\./|\w+://)[^"'{\n\0]+)""")
_IMPORT = re.compile(r"^\s*(?:import|from) (\w+)", re.M)
_PYTEST_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg", "conftest.py")
_MAX_SCRIPT_CHARACTERS = 1 << 20
_ISOLATED = re.compile(r"-[A-Za-z]*[IES][A-Za-z]*")
_BUCKET = re.compile(r"\b(?:gs|gcs|s3a?|az|abfss?|wasbs?|hdfs|oss|r2)://[^\s,;'\"?]+")
_TRACKER = re.compile(r"(?<![a-z])(wandb|mlflow|comet|neptune|clearml)(?![a-z])", re.I)
_OUTPUT_VARIABLE = re.compile(r"CKPT|CHECKPOINT|OUT(PUT)?_?(DIR|PATH)|(SAVE|LOG|WORK|MODEL|RUN|DATA)_?(DIR|PATH|ROOT)")


def words_of(workload: Workload) -> list[str]:
    """List the texts in which a workload may name a path."""
    words = [*workload.command, *filter(None, [workload.function])]
    map_texts(workload.options, lambda text: words.append(text) or text)  # type: ignore[func-returns-value]
    return words


def _value(word: str) -> tuple[str, str]:
    """Split a word such as --out=DIR into what leads up to its value, and that value."""
    key = re.match(r"[\w.+-]+=", word)
    return (key[0], word[key.end() :]) if key else ("", word)


def _values(words: Sequence[str]) -> list[str]:
    """List the words' values, and the paths inside them that start with `../`, as in a shell command."""
    return [value for word in words for value in (_value(word)[1], *_UPWARDS.findall(word)) if "\0" not in value]


def _absolute(folder: Path, path: str) -> Path:
    return Path(os.path.normpath(folder.resolve() / path))


def scripts_of(workload: Workload, folder: Path) -> Iterator[Path]:
    """Yield the scripts that a workload runs, and the files of its function or its tests."""
    for value in _values([*workload.command, workload.function or ""]):
        if (script := _SCRIPT.fullmatch(value)) and os.path.isfile(path := _absolute(folder, script[1])):  # noqa: PTH113
            yield path


def relative_paths(workload: Workload, folder: Path) -> set[Path]:
    """Return what a workload's words would name if they were relative paths. Scripts are not among them."""
    values = _values(words_of(workload)[bool(workload.command) :])
    paths = (value for value in values if value and not value.startswith("/"))
    return {_absolute(folder, path) for path in paths if not _SCRIPT.fullmatch(path)}


def text_of(scripts: Iterable[Path]) -> str:
    """Join the scripts' texts, as far as they can be read."""
    texts = []
    for script in scripts:
        with suppress(OSError), script.open(errors="replace") as file:
            texts.append(file.read(_MAX_SCRIPT_CHARACTERS))
    return "\n".join(texts)


def quoted_paths(text: str) -> list[str]:
    """List a script's strings that are URLs, or paths that start with `/`, `~/` or `../`."""
    return _QUOTED_PATH.findall(text)


def paths_above(workload: Workload, folder: Path, root: Path) -> set[Path]:
    """Return what a workload finds outside the root though its command does not name it.

    That is what its scripts name with `../`, and the files that pytest looks for in the folders above.
    """
    quoted = quoted_paths(text_of(scripts_of(workload, folder)))
    paths = {_absolute(folder, path) for path in quoted if path.startswith("../")}
    if workload.framework == "pytest":
        paths |= {parent / name for parent in root.parents for name in _PYTEST_FILES}
    return {path for path in paths if os.path.lexists(path) and not path.is_relative_to(root)}


def private_path(source: Source, path: str | Path) -> str:
    """Return where an absolute path is in the arm's copy, or the path itself if it is not the project's."""
    inside = in_project(str(path), str(source.root), tuple(map(str, source.excluded)))
    return f"{source.private}{inside}" if inside else str(path)


def map_paths(word: str, root: Path, change: Callable[[str], str]) -> str:
    """Apply `change` to each absolute path in a word, which may be a whole shell command."""
    key, value = _value(word)
    if value.startswith("/") and not re.search(r"[\s:,;=]/", value):
        return key + change(value)
    pattern = rf"(?<![\w./~$}})*-])(?:{re.escape(str(root))}|/(?!/)){_IN_TEXT}"
    return re.sub(pattern, lambda path: change(path[0]), word)


def private_workload(workload: Workload, source: Source, folder: Path) -> Workload:
    """Lead a workload's absolute paths into the arm's copy, and its scripts outside the project to where they are."""

    def outside(value: str, *, is_program: bool = False) -> str | None:
        script = _SCRIPT.fullmatch(value)
        path, rest = (script[1], script[2] or "") if script else (value, "")
        if not (script or is_program) or not path.startswith("../"):
            return None
        absolute = str(_absolute(folder, path))
        is_outside = os.path.isfile(absolute) and not place_in(absolute, str(source.root))  # noqa: PTH113
        return absolute + rest if is_outside else None

    def lead(word: str, *, is_program: bool = False) -> str:
        key, value = _value(word)
        if absolute := outside(value, is_program=is_program):
            return key + absolute
        word = map_paths(word, source.root, lambda path: private_path(source, path))
        return _UPWARDS.sub(lambda path: shlex.quote(found) if (found := outside(path[0])) else path[0], word)

    command = tuple(lead(word, is_program=not place) for place, word in enumerate(workload.command))
    if command and Path(command[0]).name.startswith("python") and _hides_hook(command[1:]):
        # An editable install may lead it to the user's tree, where it must leave no bytecode.
        command = (command[0], "-B", *command[1:])
    function = workload.function and lead(workload.function)
    options = map_texts(workload.options, lead)
    return workload.model_copy(update={"command": command, "function": function, "options": options})


def _hides_hook(arguments: Sequence[str]) -> bool:
    options = takewhile(lambda word: word.startswith("-") and word not in ("-m", "-c"), arguments)
    return any(map(_ISOLATED.fullmatch, options))


def private_search_path(value: str, source: Source, folder: Path) -> str:
    """Lead each entry of a variable such as PYTHONPATH into the arm's copy, or to its place outside the project."""
    entries = []
    for entry in value.split(":"):
        absolute = entry if entry.startswith("/") else str(_absolute(folder, entry))
        private = private_path(source, absolute)
        entries.append(entry if private != absolute and entry != absolute else private)
    return ":".join(entries)


def not_isolated(words: Sequence[str], scripts: str, given: Mapping[str, str], root: Path) -> str:
    """Say what private folders do not cover, with what the words, the scripts' text and the variables show of it."""
    shown: list[str] = []

    def note_path(path: str) -> str:
        is_program = _SCRIPT.fullmatch(path) or (os.path.isfile(path) and os.access(path, os.X_OK))  # noqa: PTH113
        if len(path) > 1 and not is_program and not path.startswith("/dev/") and not place_in(path, str(root)):
            shown.append(path)
        return path

    for word in words:
        map_paths(word, root, note_path)
        shown += [*_BUCKET.findall(word), *(name.lower() for name in _TRACKER.findall(word))]
        shown += re.findall(r"(?:^|=)(~/\S*)", word)
    for path in quoted_paths(scripts):
        # Many a string such as "/step" is only the end of a path.
        is_place = path.startswith("~/") or (path.startswith("/") and os.path.isdir("/" + path.split("/")[1]))  # noqa: PTH112
        shown += [path] if is_place and not re.match(r"/(dev|proc|sys)/|/+$", path) else _BUCKET.findall(path)
    shown += [tracker[0] for name in _IMPORT.findall(scripts) if (tracker := _TRACKER.match(name))]
    for name, value in (dict(os.environ) | dict(given)).items():
        is_output = value.startswith("/") and (name in given or _OUTPUT_VARIABLE.search(name))
        if tracker := _TRACKER.match(name):
            shown.append(tracker[0].lower())
        elif _BUCKET.match(value) or (is_output and name not in SEARCH_PATHS):
            shown.append(f"{name}={value.partition('?')[0]}")
    here = f" Here: {Masker()(first_few(list(dict.fromkeys(shown))))}." if shown else ""
    return f"Not isolated: absolute paths, buckets and trackers, which every launch shares and may write to.{here}"
