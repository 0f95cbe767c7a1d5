"""Leads a process's imports to its arm's private copy of the project, and reports which sources it imported."""

import json
import os
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypedDict

# The path of a file with a SourceMap.
SOURCE_MAP = "PACELINE_SOURCE_MAP"
_HOOK_FOLDER = str(Path(__file__).parent.parent.parent) if __package__ == "_paceline_agent" else None


class SourceMap(TypedDict):
    """What a launch in a private folder knows of its arm's source."""

    # The copy of a path under `root` is that path under `private`, unless it is under one of `excluded`.
    private: str
    root: str
    excluded: list[str]
    # The files in which the arms differ, from the root, and for each module with one of them, how its path ends.
    changed: list[str]
    modules: dict[str, str]
    # Where the environment alone finds the project's top-level modules.
    installed: dict[str, str]
    # The dates of ignored files that both arms got, though they may be built from files that differ.
    stale_builds: dict[str, int]


class SourceUse(TypedDict):
    imported: bool
    # The file that Python took in place of one of the tree's modules.
    hidden_by: str | None
    # The rest is only for a private copy: the files that were loaded from it, by their paths from its root...
    files: list[str]
    # ...one that was loaded from the user's own tree, and whether any child process has run.
    escaped: str | None
    had_children: bool
    # The interpreters that ran, and whether each loaded any of those files.
    pythons: dict[str, bool]


def place_in(path: str, root: str) -> str | None:
    """Spell an absolute path as one under `root`, or return None if it does not lead there, even through a link."""
    parts = Path(os.path.normpath(path)).parts
    for count in range(1, len(parts) + 1):
        with suppress(ValueError):  # It has a null byte.
            if (start := Path(os.path.realpath(Path(*parts[:count])))).is_relative_to(root):
                return str(start.joinpath(*parts[count:]))
    return None


def in_project(path: str, root: str, excluded: Sequence[str]) -> str | None:
    """Like `place_in`, but also return None for a relative path, and for one that no private copy has."""
    if not path.startswith("/") or "\0" in path or not (inside := place_in(path, root)):
        return None
    folders = tuple(f"{folder}/" for folder in excluded)
    if f"{inside}/".startswith(folders) or f"{os.path.realpath(inside)}/".startswith(folders):
        return None
    return f"{inside}/" if path.endswith("/") else inside


@cache
def _source_map() -> SourceMap | None:
    try:
        source_map: SourceMap = json.loads(Path(os.environ[SOURCE_MAP]).read_text())
    except (KeyError, OSError):
        return None
    # The file is beside the copy, which a node may have under a root of its own.
    source_map["private"] = os.environ[SOURCE_MAP].removesuffix(".json")
    source_map["excluded"].append(source_map["private"])
    # The hook and the interpreter may be in the project's folder, if that is /tmp or a home folder.
    for folder in filter(None, (_HOOK_FOLDER, sys.prefix, sys.base_prefix)):
        if not Path(source_map["root"]).is_relative_to(real := os.path.realpath(folder)):
            source_map["excluded"].append(real)
    return source_map


def redirect_imports() -> None:
    """Point what editable installs have added to Python's path and finders at the private copy, if there is one."""
    if not (source_map := _source_map()):
        return

    def private(path: str) -> str:
        inside = in_project(path, source_map["root"], source_map["excluded"])
        return source_map["private"] + inside if inside else path

    sys.path[:] = map(private, sys.path)
    for name, module in list(sys.modules.items()):
        # The tables of setuptools' finders, and of the package `editables`, which Hatch and PDM use.
        if name.startswith("__editable__"):
            tables = [getattr(module, "MAPPING", {}), getattr(module, "NAMESPACES", {})]
        elif name == "editables.redirector":
            tables = [getattr(getattr(module, "RedirectingFinder", None), "_redirections", {})]
        else:
            continue
        for table in tables:
            for key, paths in table.items():
                table[key] = private(paths) if isinstance(paths, str) else list(map(private, paths))


def read_sources(trees: Sequence[str]) -> dict[str, SourceUse]:
    """Report on each of these folders: those on the arm's PYTHONPATH, and the top of its private copy."""
    source_map = _source_map()
    on_path = [tree for tree in trees if not source_map or tree != source_map["private"]]
    uses = {tree: _source_use(tree, on_path) for tree in on_path}
    if source_map and source_map["private"] in trees:
        uses[source_map["private"]] = _private_use(source_map)
    return uses


def merge_sources(earlier: dict[str, SourceUse], later: dict[str, SourceUse]) -> dict[str, SourceUse]:
    """Join two reports of one rank, which may come from different processes."""
    merged = earlier | later
    for tree in earlier.keys() & later.keys():
        first, second = earlier[tree], later[tree]
        merged[tree] = SourceUse(
            imported=second["imported"] or first["imported"],
            hidden_by=second["hidden_by"] or first["hidden_by"],
            files=sorted({*first["files"], *second["files"]}),
            escaped=second["escaped"] or first["escaped"],
            had_children=second["had_children"] or first["had_children"],
            pythons=first["pythons"]
            | second["pythons"]
            | {name: True for name, did in first["pythons"].items() if did},
        )
    return merged


def _private_use(source_map: SourceMap) -> SourceUse:
    """Find out what was loaded from the private copy, and what from the user's tree or an installed copy instead."""
    root, private = source_map["root"], source_map["private"]
    own = f"{private}{root.rstrip('/')}/"
    had_children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 0
    use = SourceUse(imported=False, hidden_by=None, files=[], escaped=None, had_children=had_children, pythons={})
    is_users = cache(lambda folder: in_project(folder, root, source_map["excluded"]) is not None)
    for name, file in _loaded_files():
        if file.startswith(own):
            real = os.path.realpath(file)
            use["files"].append((real if real.startswith(own) else file).removeprefix(own))
        elif "/site-packages/" not in file and is_users(file.rpartition("/")[0]):
            use["escaped"] = file
        elif file.endswith(source_map["modules"].get(name, "\0")) and not file.startswith(f"{private}/"):
            use["hidden_by"] = file
    use["imported"] = bool(use["files"])
    use["pythons"][sys.executable] = use["imported"]
    return use


def _loaded_files() -> Iterator[tuple[str, str]]:
    """Yield the name and the absolute path of each module that came from a file."""
    for name, module in list(sys.modules.items()):
        try:
            # Not by getattr, since a lazy module would load on being asked.
            attributes = object.__getattribute__(module, "__dict__")
        except AttributeError:
            continue
        # A script loses its __file__ before the exit handlers run.
        loader = attributes.get("__loader__") if name == "__main__" else None
        if isinstance(file := attributes.get("__file__") or getattr(loader, "path", None), str) and file[:1] == "/":
            yield name, os.path.normpath(file)


def _source_use(tree: str, all_trees: Sequence[str]) -> SourceUse:
    """Find out whether a folder on the path was imported from, and whether one of its modules was hidden."""
    folder = os.path.realpath(tree)
    folders = tuple(os.path.join(os.path.realpath(each), "") for each in all_trees)  # noqa: PTH118 - for the slash.
    use = SourceUse(imported=False, hidden_by=None, files=[], escaped=None, had_children=False, pythons={})
    for name, module in list(sys.modules.items()):
        # Through vars, since a lazy module would load on being asked.
        attributes = vars(module) if "." not in name and type(module) is type(sys) else {}
        places = [attributes["__file__"]] if attributes.get("__file__") else list(attributes.get("__path__", ()))
        if not places:
            continue
        own = PathFinder.find_spec(name, [folder]) if name != "__main__" else None
        loaded = [os.path.realpath(place) for place in places]
        inside = any(Path(place).is_relative_to(folder) for place in loaded) and (own or name == "__main__")
        linked = own and own.origin and os.path.realpath(own.origin) in loaded
        if inside or linked:
            use["imported"] = True
        elif own and own.origin and not loaded[0].startswith(folders):
            use["hidden_by"] = loaded[0]
    return use
