"""Makes the arms' stacks ready on nodes that share no files."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from paceline.launch.nodes import Nodes
from paceline.launch.plan import agent_image
from paceline.launch.sending.environments import EnvironmentSender, environment_of, environment_with, interpreter_of
from paceline.launch.sending.project import list_project
from paceline.launch.sending.shell import AgentShell
from paceline.records.base import Arm, Say
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.on_nodes.finish import finish_stacks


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
    return finish_stacks(spec, stacks, shells, say)


def _environments(spec: Spec, arm: Arm, stack: PreparedStack) -> Iterator[Path]:
    """Yield the stack's environment, and the one that its command names a program of."""
    if environment := environment_of(stack):
        yield environment
    command = spec.workload_of(arm).command
    is_path = command and "/" in command[0] and not stack.image
    if is_path and (named := environment_with(Path(os.path.normpath(spec.folder / command[0])))):
        yield named
