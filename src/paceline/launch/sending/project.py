"""Decides which of the user's files the nodes need, and sends them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from paceline.containers.mounts import parse_mounts
from paceline.launch.nodes import Nodes
from paceline.launch.plan import ArmPlan, source_trees
from paceline.launch.sending.environments import editable_roots, environment_of
from paceline.launch.sending.listing import Listing, list_paths
from paceline.records.base import Arm
from paceline.records.errors import InputError
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.sources.paths import private_path, relative_paths, scripts_of, words_of
from paceline.stacks.sources.scan import Scanner

MAX_FILES = 200_000


def check_project(spec: Spec) -> None:
    """Refuse to send a folder that is plainly no project, such as a home folder with its keys."""
    if not spec.cluster.shares_files and _needs_folder(spec) and Path.home().is_relative_to(spec.folder.resolve()):
        raise InputError(
            f"The nodes are sent the whole of {spec.folder}, which holds your home folder. "
            "Put the spec and what it runs in a folder of their own."
        )


def send_project(nodes: Nodes, spec: Spec, stacks: Mapping[Arm, PreparedStack]) -> None:
    """Send the spec's folder, unless launches work in private copies of it, and what the arms name outside it."""
    if not (sender := nodes.sender):
        return
    covered: list[Path] = []
    if not spec.private_folders:
        sender.place(list_project(spec.folder) if _needs_folder(spec) else _only(spec.folder), "plain")
        covered.append(spec.folder)
    for path in sorted({path for arm, stack in stacks.items() for path in _named_paths(spec, arm, stack)}):
        # A folder above the spec's is everything.
        is_new = not spec.folder.is_relative_to(path) and not any(map(path.is_relative_to, covered))
        if is_new and os.path.exists(path):  # noqa: PTH110 - a word may be too long for a name.
            sender.place(list_project(path), "plain")
            covered.append(path)


def list_project(top: Path) -> Listing:
    """List a file or folder of the user's, without git's own files, bytecode, environments and runs."""
    remedy = "Keep data outside it, on the nodes, and name that by its absolute path."
    return list_paths(top, Scanner(limit=MAX_FILES, remedy=remedy, what="The nodes are sent").scan(top))


def _only(folder: Path) -> Listing:
    return list_paths(folder, [str(folder)])


def _needs_folder(spec: Spec) -> bool:
    """Tell whether anything that runs may read the spec's folder. A framework with only options does not."""
    for arm in ("baseline", "candidate"):
        workload, stack = spec.workload_of(arm), spec.stack(arm)
        if workload.command or workload.function or stack.mounts or spec.cluster.setup or spec.private_folders:
            return True
        values = (*words_of(workload), *workload.env.values(), *stack.env.values())
        places = (spec.folder / part for value in values if value for part in value.split(":") if part)
        if any(place.is_relative_to(spec.folder) and os.path.exists(place) for place in places):  # noqa: PTH110
            return True
    return False


def _named_paths(spec: Spec, arm: Arm, stack: PreparedStack) -> Iterator[Path]:
    """Yield the paths that an arm names as this machine's. Any other absolute path is the nodes' own."""
    workload, source = spec.workload_of(arm), stack.source
    named = [Path(os.path.normpath(tree)) for tree in source_trees(spec, arm)]
    named += scripts_of(workload, spec.folder)
    if stack.image:
        # What is not in the project is in the image.
        named = [path for path in named if str(path) not in (*words_of(workload), *_search_path(spec, arm))]
    if not source:
        named += relative_paths(workload, spec.folder)
    yield from (path for path in named if not (source and path.is_relative_to(source.root)))
    if stack.image:
        for text, root in ((text, source.root if source else spec.folder) for text in spec.stack(arm).mounts):
            [mount] = parse_mounts([text], spec.folder)
            if mount.source.is_relative_to(root) or text.startswith("."):
                yield mount.source


def _search_path(spec: Spec, arm: Arm) -> list[str]:
    return (spec.stack(arm).env.get("PYTHONPATH") or "").split(":")


def with_import_roots(plans: Mapping[Arm, ArmPlan]) -> dict[Arm, ArmPlan]:
    """Put the copies of the project's folders that an editable install imports from on each arm's path."""
    return {arm: replace(plan, import_roots=tuple(_import_roots(plan))) for arm, plan in plans.items()}


def _import_roots(plan: ArmPlan) -> Iterator[str]:
    if plan.spec.cluster.shares_files:
        return
    if source := plan.stack.source:
        yield from (private_path(source, root) for root in source.import_roots)
    elif environment := environment_of(plan.stack):
        yield from (str(root) for root in editable_roots(environment) if root.is_relative_to(plan.spec.folder))
