"""Carrying out a plan with no container: in a clone of the environment, and in mirrors of other folders."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from paceline.records.base import Say
from paceline.records.stack import PreparedStack
from paceline.records.swap import Copy
from paceline.stacks.cache import cache_folder, key_of, make_once
from paceline.stacks.swap.clone import clone, fingerprint, link_or_copy, relocation
from paceline.stacks.swap.elf import read_elf
from paceline.stacks.swap.names import family
from paceline.stacks.swap.plan import Plan
from paceline.stacks.swap.redirect import build_auditor
from paceline.stacks.swap.sites import HostSite
from paceline.stacks.swap.trees import FileTree


@dataclass
class HostSwap:
    """One arm's swap without a layer. An arm that swaps nothing has an empty plan, and is treated like the other."""

    site: HostSite
    plan: Plan
    # The spec's own variables, which nothing may override.
    settings: Mapping[str, str | None]

    @cached_property
    def copies(self) -> list[tuple[str, Copy]]:
        return [(swap.soname, copy) for swap in self.plan.swaps for copy in swap.copies]

    @property
    def environment(self) -> Path | None:
        """The Python environment to clone, if a copy lies in it."""
        inside = any(self.site.can_add_links(copy.path) for _, copy in self.copies)
        return self.site.python.environment if inside else None

    @property
    def external_copies(self) -> list[str]:
        return [copy.path for _, copy in self.copies if not self.site.can_add_links(copy.path)]

    @property
    def may_miss_clone(self) -> bool:
        """Whether the workload might reach the user's environment by a path of its own."""
        if not self.environment:
            return False
        relocate = relocation(self._prefixes, Path("/clone"))
        program = self.site.command[0] if self.site.command else None
        on_path = not program or ("/" not in program and (self.environment / "bin" / program).exists())
        words = [*self.site.command, *":".join(filter(None, self.settings.values())).split(":")]
        paths = [os.path.normpath(Path(self.site.loader.working_folder, word)) for word in words if "/" in word]
        named = any(relocate(text) != text for text in (*words, *paths))
        return not on_path or "PATH" in self.settings or named

    def apply(self, stack: PreparedStack, plain: Path | None, *, redirected: bool) -> PreparedStack:
        """Make the swapped files and point the stack at them. `plain` is its environment's unchanged clone, if any."""
        files = self.plan.files()
        roots = sorted({_mirror_root(copy) for _, copy in self.copies if copy.path in self.external_copies})
        tree = self.site.loader.tree
        listings = [tree.names(str(folder)) for folder in self._mirrored_folders(roots)]
        folder = cache_folder("swap/stacks") / key_of(plain, files, self.plan.links, listings)
        sent = [folder] if roots else []

        def moved(path: str, folder: Path = folder) -> Path:
            if plain and (environment := self.site.python.environment) and self.site.can_add_links(path):
                return folder / "env" / Path(path).relative_to(environment)
            return folder / "root" / path[1:]

        def make(new: Path) -> None:
            if plain:
                clone(plain / "env", new / "env", relocation([str(plain / "env")], folder / "env"))
            for root in roots:
                if not any(Path(other) in Path(root).parents for other in roots):
                    mirror = new / "root" / root[1:]
                    mirror.parent.mkdir(parents=True, exist_ok=True)
                    mirror.symlink_to(root)
            for path, file in files.items():
                link_or_copy(file, _make_room(moved(path, new), new, tree))
            for path, name in (self.plan.links | dict(self._aliases())).items():
                _make_room(moved(path, new), new, tree).symlink_to(name)

        if files:
            make_once(folder, make)
        elif plain:
            folder = plain
        if plain:
            stack = self._in_clone(stack, folder / "env")
        if redirected:
            routes = {asked: str(moved(path)) for asked, path in self._routes()}
            earlier = (stack.inherited | stack.activation).get("LD_AUDIT")
            auditor = build_auditor(routes)
            audit = {"LD_AUDIT": ":".join(filter(None, [str(auditor), earlier]))}
            stack = stack.model_copy(update={"activation": stack.activation | audit})
            sent.append(auditor)
        if stack.remote:
            # The nodes get each arm's own copy of the project, and the mirrors link to the user's.
            linked = self._linked_to(roots, within=stack.source.root) if stack.source else []
            stack = stack.model_copy(update={"sent": (*stack.sent, *linked, *sent)})
        return stack

    def _linked_to(self, roots: list[str], *, within: Path) -> list[Path]:
        """List what the mirrors link to `within` a folder, as far as a new library finds others through it."""
        mirrored, loader, linked = self._mirrored_folders(roots), self.site.loader, set()
        for path, patch in self.plan.libraries.items():
            for found in loader.load(path, read_elf(patch.file())).paths.values():
                for place in map(Path, (os.path.normpath(found), loader.real(found))):
                    linked |= {each for each in (place, *place.parents) if each.parent in mirrored}
        return sorted(path for path in linked.difference(mirrored) if within in path.parents and path.exists())

    def plain_clone(self, environment: Path, *, say: Say) -> Path:
        """Clone an environment unchanged. Swaps link to this, so one on another file system is copied only once."""
        folder = cache_folder("swap/stacks") / key_of(fingerprint(environment), self._prefixes)

        def make(new: Path) -> None:
            say(f"Cloning {environment}")
            clone(environment, new / "env", relocation(self._prefixes, folder / "env"))

        return make_once(folder, make)

    @property
    def _prefixes(self) -> list[str]:
        return sorted({self.site.python.prefix, str(self.site.python.environment)})

    def _in_clone(self, stack: PreparedStack, environment: Path) -> PreparedStack:
        relocate = relocation(self._prefixes, environment)
        variables = stack.inherited | stack.activation
        moved = {name: relocate(value) for name, value in variables.items() if _holds_paths(name)}
        moved["PATH"] = os.pathsep.join(dict.fromkeys([str(environment / "bin"), *os.get_exec_path(moved)]))
        changed = {name: value for name, value in moved.items() if value != variables.get(name)}
        python = stack.python
        if python == self.site.interpreter:
            python = str(environment / "bin" / self.site.python.executable.name)
        return stack.model_copy(update={"python": python, "activation": stack.activation | changed})

    def _mirrored_folders(self, roots: list[str]) -> list[Path]:
        parents = {folder for path in self.external_copies for folder in Path(path).parents}
        return sorted(folder for folder in parents if any(map(folder.is_relative_to, roots)))

    def _aliases(self) -> Iterator[tuple[str, str]]:
        """Yield each link to a copy, with the copy's name. In a mirror it would still lead to the user's file."""
        loader = self.site.loader
        for path in self.external_copies:
            folder, file = posixpath.split(path)
            for other in (posixpath.join(folder, name) for name in loader.tree.names(folder) if name != file):
                if loader.real(other) == path:
                    yield other, file

    def _routes(self) -> Iterator[tuple[str, str]]:
        """Yield each name or path to redirect, with its copy. The first copy comes last, to win the bare names."""
        for soname, copy in reversed(self.copies):
            folder, file = posixpath.split(copy.path)
            names = {file, soname, family(soname)}
            names |= {Path(other).name for other, name in self._aliases() if name == file}
            for name in sorted(names):
                yield name, copy.path
                yield f"{folder}/{name}", copy.path


def _holds_paths(name: str) -> bool:
    return bool(re.search(r"(PATH|HOME|ROOT|DIR|PREFIX|PRELOAD|PLUGIN|VIRTUAL_ENV)$", name)) and name != "HOME"


def _mirror_root(copy: Copy) -> str:
    """The highest folder that a copy reaches from its own: by its search path, or for ../.kpack."""
    entries = copy.search_path.text.split(":") if copy.search_path else []
    parents = Path(copy.path).parents
    return str(parents[min(max([1, *(entry.count("..") for entry in entries)]), len(parents) - 1)])


def _make_room(path: Path, top: Path, tree: FileTree) -> Path:
    """Make room for a file. A link on the way may lead to the user's files: it becomes a folder of links."""
    for folder in reversed([folder for folder in path.parents if folder.is_relative_to(top)]):
        if folder.is_symlink():
            # The folder is yet to be moved to its place, so a link that stays inside must stay relative.
            target = folder.readlink() if folder.readlink().is_absolute() else folder.resolve()
            inside = target.is_relative_to(top.resolve())
            start = Path(os.path.relpath(target, folder.parent.resolve() / folder.name)) if inside else target
            folder.unlink()
            folder.mkdir()
            for name in tree.names(str(target)):
                (folder / name).symlink_to(start / name)
        folder.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    return path
