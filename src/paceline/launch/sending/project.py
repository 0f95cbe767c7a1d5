"""Decides which of the user's files the nodes need, and sends them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from paceline.containers.mounts import parse_mounts
from paceline.launch.nodes import Nodes
from paceline.launch.plan import ArmPlan
from paceline.launch.sending.environments import editable_search_path, environment_of
from paceline.launch.sending.listing import Listing, list_paths
from paceline.launch.sending.sender import Sender
from paceline.records.base import Arm
from paceline.records.errors import InputError
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.checkouts import checkouts_in
from paceline.stacks.sources.paths import SEARCH_PATHS, private_path, relative_paths, scripts_of, words_of
from paceline.stacks.sources.scan import Entries, Scanner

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
    # A folder above the spec's is everything, unless code is imported from it.
    named = {path for arm in stacks for path in _named_paths(spec, arm, stacks[arm])}
    named = {path for path in named if not spec.folder.is_relative_to(path)}
    if not spec.private_folders:
        named |= {path for arm in stacks for path in _source_folders(spec, arm, stacks[arm])}
        if _needs_folder(spec):
            _send_with_links(sender, spec.folder, covered)
        else:
            sender.place(list_paths(spec.folder, [str(spec.folder)]), "plain")
    for path in sorted(named):
        _send_with_links(sender, path, covered)
    # Those of a bisection are in its own folder, which no listing of the project has.
    for checkout in sorted({each for arm in stacks for text in _texts(spec, arm) for each in checkouts_in(text)}):
        if str(checkout) not in sender.placed:
            sender.place(list_project(checkout), "plain")


def _send_with_links(sender: Sender, top: Path, covered: list[Path]) -> None:
    """Send a file or folder that is not `covered` yet, after what its relative links lead to outside it."""
    if any(map(top.is_relative_to, covered)) or Path.home().is_relative_to(top) or not os.path.exists(top):  # noqa: PTH110 - a word may be too long for a name.
        return
    covered.append(top)
    entries = _scan(top)
    for path, entry in entries.items():
        if entry.kind == "link" and not entry.origin.startswith("/"):
            target = Path(os.path.normpath(Path(path).parent / entry.origin))
            if not top.is_relative_to(target):
                _send_with_links(sender, target, covered)
    sender.place(list_paths(top, entries), "plain")


def list_project(top: Path) -> Listing:
    """List a file or folder of the user's, without git's own files, bytecode, environments and runs."""
    return list_paths(top, _scan(top))


def _scan(top: Path) -> Entries:
    remedy = "Keep data outside it, on the nodes, and name that by its absolute path."
    return Scanner(limit=MAX_FILES, remedy=remedy, what="The nodes are sent").scan(top)


def _variables(spec: Spec, arm: Arm) -> dict[str, str]:
    return {name: value for name, value in (spec.workload.env | spec.stack(arm).env).items() if value}


def _texts(spec: Spec, arm: Arm) -> list[str]:
    return [*words_of(spec.workload_of(arm)), *_variables(spec, arm).values(), *spec.stack(arm).mounts]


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
    # With an image, an absolute path outside the project is the image's.
    named = [
        path for path in scripts_of(workload, spec.folder) if not (stack.image and str(path) in words_of(workload))
    ]
    named += _source_folders(spec, arm, stack)
    for name, value in _variables(spec, arm).items():
        # In a private copy, only the search paths are led out of it.
        if not source or name in SEARCH_PATHS:
            named += (_from_folder(spec, part) for part in value.split(":") if part.startswith("../"))
    if not source:
        named += relative_paths(workload, spec.folder)
    yield from (path for path in named if not (source and path.is_relative_to(source.root)))
    if stack.image:
        for text, root in ((text, source.root if source else spec.folder) for text in spec.stack(arm).mounts):
            [mount] = parse_mounts([text], spec.folder)
            if mount.source.is_relative_to(root) or text.startswith("."):
                yield mount.source


def _source_folders(spec: Spec, arm: Arm, stack: PreparedStack) -> list[Path]:
    """List the folders of an arm's PYTHONPATH, but for those that are its image's."""
    entries = filter(None, _variables(spec, arm).get("PYTHONPATH", "").split(":"))
    return [_from_folder(spec, entry) for entry in entries if not (stack.image and entry.startswith("/"))]


def _from_folder(spec: Spec, path: str) -> Path:
    return Path(os.path.normpath(spec.folder / path))


def with_import_roots(plans: Mapping[Arm, ArmPlan]) -> dict[Arm, ArmPlan]:
    """Put the copies of the project's folders that an editable install imports from on each arm's path."""
    return {arm: replace(plan, import_roots=tuple(_import_roots(plan))) for arm, plan in plans.items()}


def _import_roots(plan: ArmPlan) -> Iterator[str]:
    if plan.spec.cluster.shares_files:
        return
    if source := plan.stack.source:
        yield from (private_path(source, root) for root in source.import_roots)
    elif environment := environment_of(plan.stack):
        roots = (root for root in editable_search_path(environment) if not root.is_relative_to(environment))
        yield from (str(root) for root in roots if root.is_relative_to(plan.spec.folder))
