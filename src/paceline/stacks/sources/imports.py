"""Which modules the arms' sources differ in, and whether an arm's environment has them from somewhere else."""

import json
import sys
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from paceline.agent.sources import in_project
from paceline.records.stack import PreparedStack, Source
from paceline.stacks.interpreters import run_python

# No environment installs a package from these.
_NOT_INSTALLED = {"test", "tests", "docs"}
_LOCATE = """
import importlib.metadata, importlib.util, json, sys
found, built = {}, []
for package in importlib.metadata.distributions():
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "dir_info" in origin and not origin["dir_info"].get("editable"):
        built.append([origin["url"], [str(file) for file in package.files or ()]])
for name in NAMES:
    try:
        spec = importlib.util.find_spec(name)
    except Exception:
        continue
    if spec:
        found[name] = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
print("\\n" + json.dumps([sys.path, found, built]))
"""


class InstalledModules(NamedTuple):
    """What an arm's Python finds of the project when it is started elsewhere and left to itself."""

    # For each top-level name, the user's own file or folder, or an installed copy's.
    modules: dict[str, str]
    # The folders of the project that it imports from.
    roots: list[str]
    # The files that were installed from the project as copies, by their paths in site-packages.
    copies: set[str]


def modules_of(paths: Iterable[str], files: Collection[str]) -> dict[str, str]:
    """Map the names under which these files may be imported to how such a module's path ends.

    A file in a package counts as the whole package. Any folders above it may be namespace packages.
    """
    modules = {}
    for path in map(PurePosixPath, paths):
        packages = [parent for parent in path.parents[:-1] if f"{parent}/__init__.py" in files]
        if packages:
            parts, ending = packages[-1].parts, "/__init__.py"
        elif path.suffix == ".py":
            parts, ending = path.with_suffix("").parts, ".py"
        else:
            continue
        for start in range(1 if _NOT_INSTALLED.intersection(parts[:-1]) else len(parts)):
            tail = parts[start:]
            if all(map(str.isidentifier, tail)) and tail[0] not in sys.stdlib_module_names:
                modules[".".join(tail)] = "/" + "/".join(tail) + ending
    return modules


def copied_modules(copies: Collection[str], changed: Iterable[str]) -> dict[str, str]:
    """Like `modules_of`, for installed copies of changed files. A build may rename folders, so these go by name."""
    names = {PurePosixPath(path).name for path in changed}
    return modules_of((path for path in copies if PurePosixPath(path).name in names), copies)


def find_installed(stack: PreparedStack, source: Source, modules: dict[str, str]) -> InstalledModules:
    """Ask an arm's Python where it has these modules from, without PYTHONPATH and without the hook."""
    # The shortest, as the code is one word of a command line.
    names = sorted({name.partition(".")[0] for name in modules}, key=len)[:4000]
    done = run_python(stack, _LOCATE.replace("NAMES", repr(names)), env={"PYTHONPATH": ""})
    if done.returncode:  # Its launches will say why.
        return InstalledModules({}, [], set())
    path, found, built = json.loads(done.stdout.splitlines()[-1])
    root, excluded = str(source.root), tuple(map(str, source.excluded))
    roots = [inside for entry in path if entry and (inside := in_project(entry, root, excluded))]
    copies = {file for url, files in built if in_project(unquote(urlparse(url).path), root, ()) for file in files}
    installed = InstalledModules({}, roots, copies)
    for name, places in found.items():
        for place in places:
            if inside := in_project(place, root, excluded):
                installed.modules[name] = inside
                installed.roots.append(str(PurePosixPath(inside.removesuffix("/__init__.py")).parent))
            elif name in modules and place.endswith(modules[name]):
                installed.modules[name] = place
    return installed._replace(roots=list(dict.fromkeys(installed.roots)))
