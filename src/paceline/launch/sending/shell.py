"""The first node as one arm's processes will see it, for the preparing of its stack."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from paceline.agent.protocol import RunReply, RunRequest
from paceline.launch.nodes import Nodes
from paceline.launch.sending.sender import Sender
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec


def agent_image(spec: Spec, stack: PreparedStack) -> str | None:
    """Return the image that the agents must be in to launch this stack, if the cluster starts images itself."""
    return stack.image.reference if stack.image and spec.cluster.starts_images else None


class AgentShell:
    """A `NodeShell` through the first node's agent."""

    def __init__(self, nodes: Nodes, sender: Sender, image: str | None) -> None:
        self._all_nodes, self._sender, self._image = nodes, sender, image

    @property
    def _nodes(self) -> Nodes:
        self._all_nodes.use_image(self._image)
        return self._all_nodes

    @property
    def env(self) -> Mapping[str, str]:
        return self._nodes.env

    @property
    def image_id(self) -> str | None:
        return self._nodes.image_id()

    def run(
        self, argv: Sequence[str], *, env: Mapping[str, str | None] | None = None, seconds: float = 300
    ) -> subprocess.CompletedProcess[str]:
        request = RunRequest(
            kind="run", argv=list(argv), env=dict(env or {}), cwd="/", seconds=seconds, secrets=[], whole=True
        )
        reply: RunReply = self._nodes.require(f"run {argv[0]}", {0: request}, seconds=seconds + 3)[0]
        return subprocess.CompletedProcess(argv, reply["code"], reply["output"], reply["errors"])

    def fetch(self, paths: Sequence[str], into: Path) -> None:
        self._all_nodes.use_image(self._image)
        self._sender.fetch({0: paths}, into=into)

    def send(self, tree: Path) -> None:
        self._sender.send_tree(tree)
