"""Makes the arms' stacks ready on nodes that share no files."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from paceline.agent.sources import place_in
from paceline.launch.nodes import Nodes
from paceline.launch.plan import agent_image
from paceline.launch.sending.environments import EnvironmentSender, environment_of, environment_with, interpreter_of
from paceline.launch.sending.project import list_project
from paceline.launch.sending.shell import AgentShell
from paceline.records.base import ARMS, Arm, Say
from paceline.records.phrases import first_few
from paceline.records.stack import PreparedStack, Source
from paceline.spec.model import Spec
from paceline.stacks.errors import StackError, in_arm
from paceline.stacks.on_nodes.finish import finish_stacks
from paceline.stacks.sources.paths import SEARCH_PATHS


def deliver_stacks(nodes: Nodes, spec: Spec, stacks: Mapping[Arm, PreparedStack], say: Say) -> dict[Arm, PreparedStack]:
    """Send what the stacks need of this machine, and finish those that exist only on the nodes."""
    if not (sender := nodes.sender):
        return dict(stacks)
    for path in dict.fromkeys(path for stack in stacks.values() for path in stack.sent):
        sender.send_tree(path)
    source = stacks["baseline"].source
    environments = EnvironmentSender(
        nodes, sender, project=source.root if source else spec.folder, list_root=list_project
    )
    interpreters = {each: interpreter_of(each) for arm in stacks for each in _environments(spec, arm, stacks[arm])}
    builds = Counter(abi for abi, _ in set(interpreters.values()))
    for environment, (abi, _) in interpreters.items():
        # Arms that differ in their build of Python must not both get the node's.
        environments.send(environment, exact=builds[abi] > 1)
    shells = {arm: AgentShell(nodes, sender, agent_image(spec, stack)) for arm, stack in stacks.items()}
    for arm in stacks:
        if not stacks[arm].image:
            with in_arm(arm):
                _check_variables(spec, arm, shells[arm], stacks[arm].source)
    return finish_stacks(spec, stacks, shells, say)


def _check_variables(spec: Spec, arm: Arm, shell: AgentShell, source: Source | None) -> None:
    """Refuse a file or a search path's folder that only this arm names, and that only this machine has.

    The loader and most libraries go on without it, so the arms would run alike.
    """
    [other] = (spec.workload.env | spec.stack(each).env for each in ARMS if each != arm)
    for name, value in (spec.workload.env | spec.stack(arm).env).items():
        for entry in sorted({*(value or "").split(":")} - {"", *(other.get(name) or "").split(":")}):
            path = str(spec.folder / entry)
            is_here = os.path.exists(path) if name.endswith("PATH") else os.path.isfile(path)  # noqa: PTH110, PTH113
            if not is_here or (source and _leads_into_copy(source, name, entry)):
                continue
            found = shell.run_on_all(["sh", "-c", 'test -e "$0"', path])
            if lacking := [host for host, done in found.items() if done.returncode]:
                raise StackError(
                    f"{name} names {path}, which this machine has and {first_few(lacking)} does not. An absolute path "
                    "or link is the node's own. To have it sent, give its path from the spec's folder.",
                    key="env",
                )


def _leads_into_copy(source: Source, name: str, entry: str) -> bool:
    """Tell whether a path in a variable leads into an arm's private copy, which is sent only before a launch."""
    is_led = name in (*SEARCH_PATHS, *source.path_variables) and bool(place_in(entry, str(source.root)))
    return is_led or not entry.startswith("/")


def _environments(spec: Spec, arm: Arm, stack: PreparedStack) -> Iterator[Path]:
    """Yield the stack's environment, and the one that its command names a program of."""
    if environment := environment_of(stack):
        yield environment
    command = spec.workload_of(arm).command
    is_path = command and "/" in command[0] and not stack.image
    if is_path and (named := environment_with(Path(os.path.normpath(spec.folder / command[0])))):
        yield named
