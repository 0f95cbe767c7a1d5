"""Meeting what a new library needs in the place of an old copy, and refusing what would newly break."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from paceline.records.errors import InputError
from paceline.records.swap import SearchPath
from paceline.stacks.swap.artifacts import Build
from paceline.stacks.swap.elf import Elf, symbols
from paceline.stacks.swap.loader import ORIGIN, Dependencies
from paceline.stacks.swap.names import family
from paceline.stacks.swap.sites import Site


@dataclass
class Replacement:
    """What a build needs in order to load in the place of one copy."""

    search_path: SearchPath | None
    already_missing: set[str]
    carried: dict[str, Elf] = field(default_factory=dict)
    # The version that stands in for each needed library that the stack lacks.
    bridged: dict[str, str] = field(default_factory=dict)
    # The file that each bridging link leads to, by the link's path.
    links: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)


def plan_replacement(
    site: Site, path: str, old: Elf, build: Build, *, extra: Mapping[str, Elf], swapped: Mapping[str, Elf]
) -> Replacement:
    """Work out how a build can replace the copy at `path`, and refuse if it would not load there.

    `extra` are the artifacts' libraries that the stack lacks; `swapped` are all new ones, by their paths.
    """
    before = site.loader.load(path, old, inherited=site.inherited)
    replacement = Replacement(old.search_path, before.missing)
    folder = posixpath.dirname(path)

    def load() -> Dependencies:
        search_path, carried = replacement.search_path, replacement.carried
        needed = tuple(replacement.bridged.get(name, name) for name in build.elf.needed)
        new = replace(build.elf, search_path=search_path, needed=needed)
        beside = {f"{folder}/{name}": replace(elf, search_path=search_path) for name, elf in carried.items()}
        return site.loader.load(path, new, inherited=site.inherited, changes={**swapped, **beside})

    after = load()
    while wanted := sorted((after.missing & extra.keys()) - replacement.carried.keys()):
        replacement.carried |= {name: extra[name] for name in wanted}
        replacement.search_path = _with_origin(old.search_path)
        after = load()
    for name in build.elf.needed:
        if name in after.missing and name not in old.needed:
            _bridge(site, path, old, name, before, replacement)
    if problem := _load_problem(site, old, build.elf, before, load(), replacement):
        raise InputError(f"{build.name} would not load in the place of {path}: {problem}")
    return replacement


def _with_origin(path: SearchPath | None) -> SearchPath:
    """Add $ORIGIN, so that a library put beside the copy is found. A search path is changed in no other way."""
    entries = path.text.split(":") if path and path.text else []
    if path and any(ORIGIN.fullmatch(entry.rstrip("/.")) and ".." not in entry for entry in entries):
        return path
    return SearchPath(tag=path.tag if path else "RUNPATH", text=":".join([*entries, "$ORIGIN"]))


def _versions_by_folder(site: Site, name: str, machine: str, also: Iterable[str] = ()) -> dict[str, dict[str, str]]:
    """For each folder that holds some version of a library, the file of each soname."""
    folders: dict[str, dict[str, str]] = {}
    for path in (*also, *site.files):
        folder, file = posixpath.split(path)
        if family(file) == family(name) and (elf := site.loader.elf(path)) and elf.machine == machine:
            files = folders.setdefault(site.loader.real(folder), {})
            if elf.soname not in files or file == elf.soname:
                files[elf.soname] = file
    return folders


def _bridge(site: Site, path: str, old: Elf, name: str, before: Dependencies, replacement: Replacement) -> None:
    """Let another version that the stack has stand in for the missing library `name`."""
    by_folder = _versions_by_folder(site, name, old.machine, before.paths.values())
    versions = {soname for files in by_folder.values() for soname in files}
    if not versions or name in versions:
        return

    def preferred(sonames: Iterable[str]) -> str:
        return max(sonames, key=lambda one: (one in old.needed, [int(n) for n in re.findall(r"\d+", one)]))

    replacement.bridged[name] = provided = preferred(versions)
    linked = {folder: files for folder, files in by_folder.items() if site.can_add_links(folder)}
    replacement.links |= {f"{folder}/{name}": files[preferred(files)] for folder, files in linked.items()}
    # Python may load the stack's version by its path, and ld.so.cache knows no new link.
    # Asking for the name that exists works there too.
    first = next((folder for folder in site.link_folders(path, old) if folder in by_folder), None)
    if first not in linked or provided not in linked[first]:
        replacement.renamed[name] = provided


def _load_problem(
    site: Site, old: Elf, new: Elf, before: Dependencies, after: Dependencies, replacement: Replacement
) -> str | None:
    """Say why the new library would not load where the old one did, if so."""
    # Another version of a library that was missing before is no news.
    missing_before = set(map(family, before.missing))
    if missing := sorted(name for name in after.missing if family(name) not in missing_before):
        by_folder = _versions_by_folder(site, missing[0], new.machine)
        remedy = "Build against this stack, or give a folder or tarball that holds that too."
        if folder := next((folder for folder, files in by_folder.items() if missing[0] in files), None):
            remedy = f"{missing[0]} is in {folder}: add that to LD_LIBRARY_PATH in the baseline's env."
        return f"it needs {', '.join(missing)}, which the loader would not find from there. {remedy}"
    versions = _missing_versions([new, *replacement.carried.values()], after, replacement.bridged)
    if unmet := sorted(versions - _missing_versions([old], before, {})):
        return f"it needs {', '.join(unmet)}, which the stack's build lacks. Build against this stack."
    # A copy that was incomplete before relies on what the process has loaded, which cannot be known here.
    if not after.missing and (undefined := _undefined_symbols(new, after)) and not _undefined_symbols(old, before):
        names = ", ".join(sorted(undefined)[:5])
        return f"it uses {names}, which no library that it loads there defines. Build against this stack."
    return None


def _missing_versions(elves: Iterable[Elf], loaded: Dependencies, bridged: Mapping[str, str]) -> set[str]:
    return {
        f"{version} of {name}"
        for elf in elves
        for name, versions in elf.versions_needed.items()
        if (library := loaded.libraries.get(bridged.get(name, name))) and library.versions
        for version in versions - library.versions
    }


def _undefined_symbols(elf: Elf, loaded: Dependencies) -> set[str]:
    undefined = symbols(elf.file, defined=False)
    for library in loaded.libraries.values():
        if undefined:
            undefined -= symbols(library.file, defined=True)
    return undefined
