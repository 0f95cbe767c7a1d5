"""Deciding what goes where. Nothing is changed yet."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from paceline.records.errors import InputError
from paceline.records.swap import Bridge, Copy, Swap
from paceline.stacks.cache import sha256_of
from paceline.stacks.swap.artifacts import Build
from paceline.stacks.swap.elf import Elf, ElfError, read_elf
from paceline.stacks.swap.names import family
from paceline.stacks.swap.needs import Replacement, plan_replacement
from paceline.stacks.swap.patch import Patch, snapshot
from paceline.stacks.swap.sites import Site


@dataclass
class Plan:
    """All that one arm's swaps will put in its stack."""

    swaps: list[Swap] = field(default_factory=list)
    # By the path that each will have. A link's value is the name of a file beside it.
    libraries: dict[str, Patch] = field(default_factory=dict)
    kernels: dict[str, Path] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def files(self) -> dict[str, Path]:
        """Make each file in the cache, if it is not there yet."""
        libraries = {path: patch.file() for path, patch in self.libraries.items()}
        return libraries | {path: snapshot(file) for path, file in self.kernels.items()}

    def made_swaps(self) -> tuple[Swap, ...]:
        """The swaps with every `new_id` filled in. Without a build-id that is the hash, which patching changes."""

        def known(copy: Copy) -> Copy:
            return copy.model_copy(update={"new_id": copy.new_id or sha256_of(self.libraries[copy.path].file())})

        return tuple(swap.model_copy(update={"copies": tuple(map(known, swap.copies))}) for swap in self.swaps)


def plan_swap(site: Site, builds: Sequence[Build]) -> Plan:
    """Match the builds with the stack's copies, and plan the replacement of each."""
    matches = _match(site, builds)
    matched = {build.elf.soname for build, _ in matches}
    machine = matches[0][0].elf.machine if matches else None
    extra = {
        build.elf.soname: build.elf
        for build in builds
        if build.elf.soname not in matched and build.elf.machine == machine
    }
    swapped = {
        path: replace(build.elf, search_path=old.search_path)
        for build, copies in matches
        for path, old in copies.items()
    }
    plan = Plan()
    for build, copies in matches:
        replacements = {
            path: plan_replacement(site, path, old, build, extra=extra, swapped=swapped) for path, old in copies.items()
        }
        _add_swap(plan, build, copies, replacements)
    used = matched | {name for swap in plan.swaps for copy in swap.copies for name in copy.carried}
    for source in dict.fromkeys(build.artifact.source for build in builds):
        members = [build for build in builds if build.artifact.source == source]
        if not any(build.elf.soname in used for build in members):
            raise InputError(_no_copy_message(site, members))
        if unused := sorted({build.elf.soname for build in members} - used):
            plan.notes.append(f"Left out of {source}, as the stack has no copy: {_abbreviated(unused)}.")
    return plan


def _match(site: Site, builds: Sequence[Build]) -> list[tuple[Build, dict[str, Elf]]]:
    """Each library that the stack has copies of, with those copies."""
    matches = []
    for soname in dict.fromkeys(build.elf.soname for build in builds):
        if not (copies := {path: _read_copy(site, path) for path in site.copies(soname)}):
            continue
        machines = sorted({old.machine for old in copies.values()})
        offered = [build for build in builds if build.elf.soname == soname]
        if not (fitting := [build for build in offered if build.elf.machine in machines]):
            raise InputError(
                f"{offered[0].name} is built for another architecture: {offered[0].elf.machine}, where the "
                f"stack's {soname} is {machines[0]}. Use a build for {machines[0]}."
            )
        # A zip file holds a library once for each of its links.
        build, *others = fitting
        if other := next((other for other in others if _identity(other.elf) != _identity(build.elf)), None):
            raise InputError(f"{build.name} and {other.name} are different builds of {soname}. Name only one.")
        matches.append((build, {at: old for at, old in copies.items() if old.machine == build.elf.machine}))
    return matches


def _read_copy(site: Site, path: str) -> Elf:
    try:
        return read_elf(site.loader.file(path))
    except ElfError as error:
        raise InputError(
            f"The stack's {path} {error}, so it is not known what it needs. Repair the stack, or remove that copy."
        ) from None


def _add_swap(plan: Plan, build: Build, copies: Mapping[str, Elf], replacements: Mapping[str, Replacement]) -> None:
    kernels = build.kernels()
    if build.elf.uses_kpack and not kernels:
        raise InputError(
            f"{build.name} keeps its GPU kernels in ../.kpack, but no such folder came with it, so it would "
            "run the old kernels or none. Give the whole artifact; uploads often drop hidden folders."
        )
    records = []
    for path, replacement in replacements.items():
        folder = posixpath.dirname(path)
        plan.libraries[path] = Patch(build.elf, replacement.search_path, replacement.renamed)
        for name, elf in replacement.carried.items():
            plan.libraries[f"{folder}/{name}"] = Patch(elf, replacement.search_path, {})
        plan.kernels |= {f"{posixpath.dirname(folder)}/.kpack/{name}": file for name, file in kernels.items()}
        plan.links |= replacement.links
        copy = Copy(
            path=path,
            old_id=_identity(copies[path]),
            new_id=build.elf.build_id,
            search_path=replacement.search_path,
            renamed=replacement.renamed,
            carried=tuple(replacement.carried),
            already_missing=tuple(sorted(replacement.already_missing)),
        )
        records.append(copy)
    swap = Swap(
        soname=build.elf.soname,
        origin=build.origin(),
        build_id=build.elf.build_id,
        copies=tuple(records),
        bridges=_bridges(list(replacements.values())),
        kpack=tuple(kernels),
    )
    plan.swaps.append(swap)


def _bridges(replacements: Sequence[Replacement]) -> tuple[Bridge, ...]:
    links = sorted({Path(link) for replacement in replacements for link in replacement.links})
    return tuple(
        Bridge(needed=name, provided=other, folders=tuple(str(at.parent) for at in links if at.name == name))
        for name, other in sorted({bridge for replacement in replacements for bridge in replacement.bridged.items()})
    )


def _identity(elf: Elf) -> str:
    return elf.build_id or sha256_of(elf.file)


def _no_copy_message(site: Site, builds: Sequence[Build]) -> str:
    for build in builds:
        soname = build.elf.soname
        same_family = [path for path in site.files if family(posixpath.basename(path)) == family(soname)]
        if others := sorted({site.loader.soname(path) or soname for path in same_family} - {soname}):
            return (
                f"{build.name} provides {soname}, but this stack loads {others[-1]}. "
                f"Use a build of {others[-1]}, or choose a stack that loads {soname}."
            )
    names = _abbreviated(sorted({build.elf.soname for build in builds}))
    return (
        f"{builds[0].artifact.source} provides {names}, but there is no copy to replace in {site.searched}. "
        "Choose a stack that has one, or add its folder to LD_LIBRARY_PATH in the baseline's env."
    )


def _abbreviated(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
