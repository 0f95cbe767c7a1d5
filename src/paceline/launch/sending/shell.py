"""The first node as one arm's processes will see it, for the preparing of its stack."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from paceline.agent.protocol import RunReply, RunRequest
from paceline.launch.nodes import Nodes
from paceline.launch.sending.sender import Sender

_RUN_SECONDS = 300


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
        self, argv: Sequence[str], *, env: Mapping[str, str | None] | None = None, seconds: float = _RUN_SECONDS
    ) -> subprocess.CompletedProcess[str]:
        return self._run([0], argv, env or {}, seconds)[0]

    def run_on_all(self, argv: Sequence[str]) -> dict[str, subprocess.CompletedProcess[str]]:
        hosts = [machine.host for machine in self._all_nodes.machines]
        return dict(zip(hosts, self._run(range(len(hosts)), argv, {}, _RUN_SECONDS), strict=True))

    def _run(
        self, nodes: Sequence[int], argv: Sequence[str], env: Mapping[str, str | None], seconds: float
    ) -> list[subprocess.CompletedProcess[str]]:
        request = RunRequest(
            kind="run", argv=list(argv), env=dict(env), cwd="/", seconds=seconds, secrets=[], whole=True
        )
        replies: dict[int, RunReply] = self._nodes.require(
            f"run {argv[0]}", dict.fromkeys(nodes, request), seconds=seconds + 3
        )
        ordered = (replies[node] for node in nodes)
        return [subprocess.CompletedProcess(argv, each["code"], each["output"], each["errors"]) for each in ordered]

    def fetch(self, paths: Sequence[str], into: Path) -> None:
        self._all_nodes.use_image(self._image)
        self._sender.fetch({0: paths}, into=into)

    def send(self, tree: Path) -> None:
        self._sender.send_tree(tree)
