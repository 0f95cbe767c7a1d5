"""Which build of each swapped library every process had mapped."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from paceline.records.base import ARMS, Arm
from paceline.records.evidence import Evidence
from paceline.records.launch import Launch
from paceline.records.stack import PreparedStack
from paceline.records.swap import Swap
from paceline.spec.model import Spec
from paceline.stacks.swap.names import family

_BANNER = re.compile(r"[NR]CCL version\s*:?\s*\S+")
_UNREADABLE = "unreadable"
_COLLECTIVES = ("librccl.", "libnccl.")


@dataclass(frozen=True)
class Proof:
    """What the launches show about the swapped libraries."""

    # Any of these makes the measurement invalid.
    problems: tuple[str, ...] = ()
    statements: tuple[str, ...] = ()


class _Rank(NamedTuple):
    host: str
    rank: int
    # The path of each build of one library that it had mapped, by the build's id.
    builds: dict[str, str]


@dataclass(frozen=True)
class _Library:
    soname: str
    swaps: dict[Arm, Swap]
    ranks: dict[Arm, list[_Rank]]

    def builds(self, arm: Arm) -> set[str]:
        return {build for rank in self.ranks.get(arm, ()) for build in rank.builds}

    @property
    def compared(self) -> bool:
        """Whether the spec asks for different builds, rather than for one swap that both arms share."""
        sources = {swap.origin.source for swap in self.swaps.values()}
        return len(self.ranks) == 2 and (len(self.swaps) == 1 or len(sources) == 2)

    @property
    def shared_builds(self) -> set[str]:
        return self.builds("baseline") & self.builds("candidate") if self.compared else set()

    def short(self, build: str) -> str:
        """As few digits as tell the builds apart."""
        builds = self.builds("baseline") | self.builds("candidate")
        size = next(size for size in range(4, 999, 4) if len({one[:size] for one in builds}) == len(builds))
        return build if build == _UNREADABLE else build[:size]


def watched_libraries(stacks: Mapping[Arm, PreparedStack]) -> tuple[str, ...]:
    """Regexes for the base names of the mapped files that `prove` needs to be told of."""
    return tuple(dict.fromkeys(_pattern(swap) for stack in stacks.values() for swap in stack.swaps))


def prove(stacks: Mapping[Arm, PreparedStack], launches: Sequence[Launch]) -> Proof:
    """Check that every rank loaded its arm's new builds, and that the arms' builds differ."""
    if launches and (unfinished := [arm for arm, stack in stacks.items() if stack.unfinished]):
        return Proof(
            (f"The {unfinished[0]}'s stack was never finished on the nodes, so it is not what the spec says.",)
        )
    sonames = dict.fromkeys(swap.soname for stack in stacks.values() for swap in stack.swaps)
    # A launch that died may not have come as far as loading anything.
    launches = [launch for launch in launches if not launch.failure or launch.failure.kind == "stopped"]
    if not sonames or not launches:
        return Proof()
    libraries = [_observe(soname, stacks, launches) for soname in sonames]
    problems = _unreadable_processes(launches) or [
        problem for library in libraries for arm in library.swaps for problem in _wrong_builds(library, arm)
    ]
    problems = problems or [problem for arm in stacks for problem in _no_effect(libraries, arm)]
    statements = [*map(_statement, libraries), *_banners(launches)]
    return Proof(tuple(dict.fromkeys(problems)), tuple(statements))


def foresee_same_builds(spec: Spec, stacks: Mapping[Arm, PreparedStack]) -> tuple[str, ...]:
    """Find, from the files alone, the artifacts that `prove` is sure to call compared with themselves."""
    # Any other key can change which copy an arm loads.
    baseline, candidate = (spec.stack(arm).model_dump(exclude={"libraries", "xla_flags"}) for arm in ARMS)
    problems = []
    for arm, other in (ARMS, ARMS[::-1]):
        for source in dict.fromkeys(swap.origin.source for swap in stacks[arm].swaps):
            members = [swap for swap in stacks[arm].swaps if swap.origin.source == source]
            members = [swap for swap in members if swap.soname.startswith(_COLLECTIVES)] or members
            if all(_other_arm_has(swap, stacks[other], same_stack=baseline == candidate) for swap in members):
                problems += [_same_build_problem(swap.soname, (swap.copies[0].new_id or "")[:4]) for swap in members]
    return tuple(dict.fromkeys(problems))


def _other_arm_has(swap: Swap, other: PreparedStack, *, same_stack: bool) -> bool:
    """Whether the other arm can only load this swap's build, though the spec does not share the swap with it."""
    build = swap.copies[0].new_id
    if theirs := next((each for each in other.swaps if each.soname == swap.soname), None):
        return theirs.origin.source != swap.origin.source and theirs.copies[0].new_id == build
    # ROCm's wheels keep a second build to link against, whose own libraries the loader cannot find.
    loadable = [copy for copy in swap.copies if not copy.already_missing] or swap.copies
    return same_stack and all(copy.old_id == copy.new_id for copy in loadable)


def _pattern(swap: Swap) -> str:
    """A regex for the copies' names and the usual ones: librccl.so, librccl.so.1 and librccl.so.1.0."""
    usual = rf"{re.escape(family(swap.soname))}|{re.escape(swap.soname)}(?:\.\d.*)?"
    names = sorted({re.escape(PurePosixPath(copy.path).name) for copy in swap.copies})
    return f"^(?:{'|'.join([usual, *names])})$"


def _observe(soname: str, stacks: Mapping[Arm, PreparedStack], launches: Sequence[Launch]) -> _Library:
    swaps = {arm: swap for arm, stack in stacks.items() for swap in stack.swaps if swap.soname == soname}
    pattern = re.compile("|".join(map(_pattern, swaps.values())))
    # Without a build-id, one build has a hash for each search path that it was given.
    unpatched = {
        copy.new_id: swap.copies[0].new_id or "" for swap in swaps.values() for copy in swap.copies if copy.new_id
    }

    def rank(evidence: Evidence) -> _Rank:
        files = [file for file in evidence.libraries if pattern.match(PurePosixPath(file.path).name)]
        builds = {file.build_id or file.sha256 or _UNREADABLE: file.path for file in files}
        return _Rank(evidence.host, evidence.rank, {unpatched.get(id, id): at for id, at in builds.items()})

    ranks: dict[Arm, list[_Rank]] = {}
    for launch in launches:
        ranks.setdefault(launch.arm, []).extend(map(rank, launch.evidence))
    return _Library(soname, swaps, ranks)


def _unreadable_processes(launches: Sequence[Launch]) -> list[str]:
    return [
        f"The libraries of the {launch.arm}'s processes could not be read, so the swap is unproven."
        for launch in launches
        if not launch.evidence or any(evidence.witness == "start" for evidence in launch.evidence)
    ]


def _wrong_builds(library: _Library, arm: Arm) -> Iterable[str]:
    if not library.builds(arm):
        return
    new = library.swaps[arm].copies[0].new_id
    problems: dict[str, list[_Rank]] = {}
    for rank in library.ranks[arm]:
        old = ", ".join(f"{at} ({library.short(id)})" for id, at in rank.builds.items() if id != new)
        if new not in rank.builds:
            instead = f", but {old} was" if old else ""
            problems.setdefault(f"was not loaded on {{}}{instead}", []).append(rank)
        elif old:
            problems.setdefault(f"was loaded on {{}} beside the old copy, {old}", []).append(rank)
    for problem, ranks in problems.items():
        yield f"The {arm}'s new {library.soname} {problem.replace('{}', _rank_list(ranks), 1)}."


def _no_effect(libraries: Sequence[_Library], arm: Arm) -> Iterable[str]:
    """Report each artifact whose libraries were all unused or unchanged. If it holds RCCL or NCCL, only that counts."""
    artifacts: dict[str, list[_Library]] = {}
    for library in libraries:
        if arm in library.swaps and arm in library.ranks:
            artifacts.setdefault(library.swaps[arm].origin.source, []).append(library)
    for members in artifacts.values():
        members = [library for library in members if library.soname.startswith(_COLLECTIVES)] or members
        loaded = [library for library in members if library.builds(arm)]
        if not loaded:
            names = " or ".join(library.soname for library in members)
            yield f"The {arm} never loaded {names}, so the swap was not tested. Use a workload that calls it."
        elif all(library.shared_builds for library in loaded):
            for library in loaded:
                yield _same_build_problem(library.soname, library.short(min(library.shared_builds)))


def _same_build_problem(soname: str, build: str) -> str:
    remedy = "Check which build each arm is given."
    return f"Both arms loaded the same {soname} ({build}), so it was compared with itself. {remedy}"


def _rank_list(ranks: Sequence[_Rank]) -> str:
    places = [f"{host} (rank {rank})" for rank, host in sorted({(rank.rank, rank.host) for rank in ranks})]
    return ", ".join(places[:4]) + (f" and {len(places) - 4} more" if len(places) > 4 else "")


def _statement(library: _Library) -> str:
    parts = []
    for arm in reversed(ARMS):
        if not (ranks := library.ranks.get(arm)):
            continue
        hosts = {rank.host for rank in ranks}
        builds = []
        for build in sorted(library.builds(arm)):
            count = len(hosts - {rank.host for rank in ranks if build not in rank.builds})
            counted = arm in library.swaps or count < len(hosts)
            builds.append(library.short(build) + (f" on {count}/{len(hosts)} nodes" if counted else ""))
        parts.append(f"{arm} {' and '.join(builds) or 'did not load it'}")
    return f"{library.soname}: {'; '.join(parts)}"


def _banners(launches: Sequence[Launch]) -> list[str]:
    """Report the version banners. They decide nothing: often rank 0 alone prints one, and two builds can share it."""
    parts = []
    for arm in reversed(ARMS):
        ranks = [evidence for launch in launches if launch.arm == arm for evidence in launch.evidence]
        if found := {banner for rank in ranks for line in rank.banners for banner in _BANNER.findall(line)}:
            parts.append(f"{arm} {' and '.join(sorted(found))}")
    return [f"Version banners: {'; '.join(parts)}"] if parts else []
