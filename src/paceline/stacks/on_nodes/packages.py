"""Packages for a Python that only the nodes have: resolved here over what it has installed, and sent as a tree."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from paceline.records.base import Say
from paceline.stacks.cache import cache_folder, key_of, make_once
from paceline.stacks.environments import Environment
from paceline.stacks.installation import Installation, move_script, remove_placeholders
from paceline.stacks.interpreters import Interpreter, installed_pythons, this_python
from paceline.stacks.on_nodes.probe import NodePython
from paceline.stacks.on_nodes.shell import NodeShell
from paceline.stacks.packages import Package
from paceline.stacks.swap.clone import link_or_copy

# The minor versions of glibc 2 that uv has a platform for.
_MANYLINUX = (17, 28, *range(31, 41))


def node_installation(python: NodePython, shell: NodeShell) -> Installation:
    """Fetch what describes the packages of a node's Python, and nothing else of them."""

    def fetch(new: Path) -> None:
        new.mkdir()
        shell.fetch(python["metadata"], new)

    folder = make_once(cache_folder("environments") / f"node-{key_of(python['fingerprint'], shell.image_id)}", fetch)
    sites = (folder / site.lstrip("/") for site in python["sites"])
    return Installation(Interpreter(python["executable"], tuple(python["version"])), tuple(filter(Path.is_dir, sites)))


def build_for_node(packages: Sequence[Package], python: NodePython, original: Installation, say: Say) -> Environment:
    """Install what a node lacks of these packages. A Python of the node's version, if any, builds and compiles them."""
    version = original.python.version
    base = next((each for each in installed_pythons() if each.version[:2] == version[:2]), this_python())
    target = f"--python-version={'.'.join(map(str, version))}", f"--python-platform={_platform(python)}"
    environment = Environment(base, tuple(packages), original, target)
    environment.build(say)
    return environment


def _platform(python: NodePython) -> str:
    if not python["glibc"]:
        return f"{python['machine']}-unknown-linux-musl"
    minor = max((each for each in _MANYLINUX if each <= python["glibc"][1]), default=_MANYLINUX[0])
    return f"{python['machine']}-manylinux_2_{minor}"


def packages_tree(environment: Environment, python: str) -> Path:
    """Make a folder for PYTHONPATH of the packages that were installed. Its `bin` has their scripts, for `python`."""

    left_out = ["_virtualenv.*"]
    if environment.original and environment.original.python.version[:2] != environment.base.version[:2]:
        left_out.append("__pycache__")

    def make(new: Path) -> None:
        shutil.copytree(environment.site, new, ignore=shutil.ignore_patterns(*left_out), copy_function=link_or_copy)
        remove_placeholders(new)
        (new / "bin").mkdir(exist_ok=True)
        for program in environment.added_programs():
            if not move_script(program, new / "bin" / program.name, old=environment.python, python=Path(python)):
                link_or_copy(program, new / "bin" / program.name)

    return make_once(cache_folder("packages") / environment.folder.name, make)
