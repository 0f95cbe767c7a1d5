"""Checks that each arm ran its own source, and says what shows it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from paceline.agent.sources import SourceMap, SourceUse, in_project
from paceline.launch.live import LiveLaunch, RankState
from paceline.launch.plan import ArmPlan, source_trees
from paceline.launch.sources.layout import source_map_file
from paceline.records.base import Arm
from paceline.records.counts import count
from paceline.records.evidence import Evidence
from paceline.records.launch import Launch
from paceline.records.phrases import first_few
from paceline.records.stack import PreparedStack, Source
from paceline.stacks.sources.paths import private_path, quoted_paths, scripts_of, text_of

_SAME = "so both arms may have run the same source"


def wrong_source(live: LiveLaunch) -> Iterator[str]:
    """Yield a problem if the arm's code did not come from its own ref, or from its own folders on PYTHONPATH."""
    if source := live.plan.stack.source:
        source_map = _source_map(source)
        for rank in live.ranks:
            if problem := _not_from_own_copy(live.plan, rank, source_map) or _on_another_python(live.plan, rank):
                yield problem
                return
    yield from _not_from_own_path(live)


def evidence_with_sources(live: LiveLaunch) -> tuple[Evidence, ...]:
    """Return each rank's evidence, with what it loaded from its arm's private copy."""
    source, evidence = live.plan.stack.source, []
    changed = set(_source_map(source)["changed"]) if source else set()
    for rank in live.ranks:
        if rank.evidence and source and (use := _private_use(rank, source)):
            loaded = {"source_files": len(use["files"]), "changed_sources": tuple(sorted(changed & {*use["files"]}))}
            evidence.append(rank.evidence.model_copy(update=loaded))
        elif rank.evidence:
            evidence.append(rank.evidence)
    return tuple(evidence)


def source_statements(stacks: Mapping[Arm, PreparedStack], launches: Sequence[Launch]) -> Iterator[str]:
    """Say what each arm's processes imported, if the arms' sources differ."""
    if len({stack.source.digest for stack in stacks.values() if stack.source}) < 2:
        return
    for arm in stacks:
        evidence = [each for launch in launches if launch.arm == arm for each in launch.evidence]
        if counts := [each.source_files for each in evidence if each.source_files is not None]:
            changed = sorted({path for each in evidence for path in each.changed_sources})
            which = f"Of those that differ, it loaded {first_few(changed, 6)}." if changed else "None of them differs."
            yield f"The {arm} loaded {count(max(counts), 'Python file')} of its own source. {which}"
        elif evidence:
            yield f"The {arm} started in its own source, and no Python process reported what it imported."


def built_files(plan: ArmPlan) -> list[str]:
    """List the files of an arm's copy whose dates show whether a launch built them for itself."""
    if not (source := plan.stack.source):
        return []
    return [private_path(source, source.root / path) for path in _source_map(source)["stale_builds"]]


def _source_map(source: Source) -> SourceMap:
    source_map: SourceMap = json.loads(source_map_file(source).read_text())
    return source_map


def _private_use(rank: RankState, source: Source) -> SourceUse | None:
    return rank.usage["sources"].get(str(source.private)) if rank.usage else None


def _not_from_own_copy(plan: ArmPlan, rank: RankState, source_map: SourceMap) -> str | None:
    """Describe how a rank ran, or may have run, other code than its arm's where the arms' sources differ."""
    source, never = plan.stack.source, f"The {plan.arm}'s source never arrived"
    assert source
    if not source_map["changed"] and source.ref is None:
        return None
    use = _private_use(rank, source)
    if use and use["escaped"]:
        return (
            f"{never}: {rank.name} loaded {use['escaped']} from your own tree, and not from its copy, {_SAME}. Look "
            "for an absolute path in a script, as in sys.path, and make it relative. If the project's editable install "
            "has an import hook of its own, put the project's folder on PYTHONPATH instead."
        )
    if use and use["hidden_by"]:
        return (
            f"{never}: {rank.name} loaded {use['hidden_by']}, another copy of code in which the arms differ, {_SAME}. "
            "Install the project from this folder with `pip install -e .`, or put the folder with its packages on "
            "PYTHONPATH, as in: -- PYTHONPATH=src python train.py"
        )
    if use and (library := _stale_build(use, source, source_map)):
        return (
            f"{never}: both arms load {library} as you last built it, and they differ in code that it may be built "
            "from. Build it in the command, as in: -- sh -c 'make -B && python train.py'"
        )
    if file := _read_from_own_tree(plan, use, source_map):
        return (
            f"{never}: the arms differ in {file}, and a script names that by its absolute path in your own tree, "
            f"{_SAME}. Make the path relative, or give it on the command line."
        )
    if place := _own_tree_on_path(rank, source_map) or _unseen_import(plan, use, source_map):
        return (
            f"The {plan.arm}'s source is not proven: its environment leads to {place}, and {rank.name} was not seen "
            f"to import its own copy instead, {_SAME}. Paceline cannot redirect a Python that is started with -I, -E "
            "or -S, or without its PYTHONPATH. Leave those out, and in a script write PYTHONPATH=$PYTHONPATH:MORE."
        )
    return None


def _on_another_python(plan: ArmPlan, rank: RankState) -> str | None:
    """Describe how any process of a rank ran the project without the packages that went over the environment's copy."""
    stack, source = plan.spec.stack(plan.arm), plan.stack.source
    assert source
    if stack.image or not (stack.keep_packages and stack.packages) or not (use := _private_use(rank, source)):
        return None
    scripts = Path(plan.stack.python).parent.resolve()
    others = [python for python in use["pythons"] if Path(python).parent.resolve() != scripts]
    # One that loaded nothing of the project may be a tool that the program calls.
    if len(others) < len(use["pythons"]):
        others = [python for python in others if use["pythons"][python]]
    # The check of the rank's evidence names that one.
    if not others or (rank.evidence and rank.evidence.witness == "hook" and rank.evidence.executable in others):
        return None
    return other_python_problem(plan, others[0])


def other_python_problem(plan: ArmPlan, python: str) -> str:
    scripts = Path(plan.stack.python).parent
    return (
        f"The {plan.arm}'s packages never arrived: it ran on {python}, and they are in {scripts}. "
        "Let the command find `python` and its scripts on PATH, without a folder, `activate` or `uv run`."
    )


def _stale_build(use: SourceUse, source: Source, source_map: SourceMap) -> str | None:
    """Name a build product that was loaded, and that the launch did not build for itself."""
    for library in source_map["stale_builds"].keys() & use["files"]:
        with suppress(OSError):
            if (
                Path(private_path(source, source.root / library)).stat().st_mtime_ns
                == source_map["stale_builds"][library]
            ):
                return library
    return None


def _read_from_own_tree(plan: ArmPlan, use: SourceUse | None, source_map: SourceMap) -> str | None:
    """Name a file in which the arms differ, and to which the code that ran spells out the way in the user's tree."""
    root = Path(source_map["root"])
    loaded = [Path(f"{source_map['private']}{root / file}") for file in (use["files"] if use else ())]
    assert plan.stack.source
    scripts = [Path(private_path(plan.stack.source, each)) for each in scripts_of(plan.workload, plan.spec.folder)]
    for script in {*loaded, *scripts}:
        if str(root) not in (text := text_of([script])):
            continue
        places = [Path(path) for path in quoted_paths(text) if Path(path).is_relative_to(root)]
        for file in (root / each for each in source_map["changed"]):
            # The path may be joined from a folder and a name.
            is_named = any(f"{file.name}{quote}" in text for quote in "'\"")
            if is_named and any(map(file.is_relative_to, places)):
                return str(file.relative_to(root))
    return None


def _own_tree_on_path(rank: RankState, source_map: SourceMap) -> str | None:
    """Name a folder of the user's tree that a script has put on PYTHONPATH in place of the hook's."""
    entries = rank.evidence.env.get("PYTHONPATH", "").split(":") if rank.evidence else []
    if any(Path(entry).is_relative_to(rank.slot.agent_folder) for entry in entries):
        return None
    return next((entry for entry in entries if in_project(entry, source_map["root"], source_map["excluded"])), None)


def _unseen_import(plan: ArmPlan, use: SourceUse | None, source_map: SourceMap) -> str | None:
    """Say where a process without the hook would have found code that differs, unless there was no such process."""
    installed = source_map["installed"]
    at_risk = installed.keys() & {name.partition(".")[0] for name in source_map["modules"]}
    if not at_risk:
        return None
    if use:
        files = [PurePosixPath(file) for file in use["files"]]
        loaded_package = any(installed.keys() & file.parts[:-1] for file in files)
        command = plan.workload.command
        is_python = not command or PurePosixPath(command[0]).name.startswith(("python", "pytest"))
        if loaded_package or at_risk & {file.stem for file in files} or (is_python and not use["had_children"]):
            return None
    return installed[min(at_risk)]


def _not_from_own_path(live: LiveLaunch) -> Iterator[str]:
    """Yield a problem if a folder that only this arm has on its PYTHONPATH is not where its code came from."""
    spec, arm, source = live.plan.spec, live.plan.arm, live.plan.stack.source
    others = source_trees(spec, "candidate" if arm == "baseline" else "baseline")
    own = {
        tree: private_path(source, tree) if source else tree for tree in source_trees(spec, arm) if tree not in others
    }
    for rank in live.ranks:
        uses = {tree: rank.usage["sources"][place] for tree, place in own.items() if rank.usage}
        for tree, use in uses.items():
            if use["hidden_by"]:
                yield (
                    f"The {arm}'s source tree {tree} never arrived: Python found {use['hidden_by']} first, {_SAME}. "
                    "A script's own folder comes before PYTHONPATH."
                )
                return
        if arm == "candidate" and uses and not any(use["imported"] for use in uses.values()):
            yield (
                f"The candidate's source tree {next(iter(own))} never arrived: {rank.name} imported nothing from it, "
                f"{_SAME}. Check the path, and that the command does not name another copy."
            )
            return
