"""Sends requests to all nodes at once, and keeps what is wrong with each."""

from collections.abc import Mapping, Sequence
from typing import Any

from paceline.agent.protocol import Request, RunReply, RunRequest
from paceline.launch.nodes import Nodes
from paceline.launch.preflight.problems import NodeProblem
from paceline.spec.model import Spec


class NodeChecker:
    """Asks the nodes in rounds. One with a fatal problem is left out of the next, and so costs no second wait."""

    def __init__(self, nodes: Nodes, spec: Spec) -> None:
        self.nodes = nodes
        self.problems: list[list[NodeProblem]] = [[] for _ in nodes.machines]
        self._cwd, self._secrets = str(spec.folder), [*spec.baseline.secrets, *spec.candidate.secrets]

    @property
    def healthy(self) -> list[int]:
        return [node for node, problems in enumerate(self.problems) if not any(each.fatal for each in problems)]

    @property
    def any_failed(self) -> bool:
        return len(self.healthy) < len(self.problems)

    def add(self, node: int, *problems: NodeProblem) -> None:
        self.problems[node] += problems

    def ask_all(self, failure: str | None, request: Request, *, seconds: float) -> dict[int, Any]:
        """Send the same request to all healthy nodes."""
        return self.ask(failure, dict.fromkeys(self.healthy, request), seconds=seconds)

    def ask(self, failure: str | None, requests: Mapping[int, Request], *, seconds: float) -> dict[int, Any]:
        """Return the replies of the nodes that succeeded. `failure` is held against the others, unless it is None."""
        responses = self.nodes.ask(requests, seconds=seconds)
        for node, response in responses.items():
            if node in self.nodes.lost:
                self.add(node, NodeProblem(self.nodes.lost[node]))
            elif response["failure"] is not None and failure:
                self.add(node, NodeProblem(f"{failure}: {response['failure']}"))
        return {node: response["reply"] for node, response in responses.items() if response["failure"] is None}

    def run_request(
        self, argv: Sequence[str], *, seconds: float, env: Mapping[str, str | None] | None = None
    ) -> RunRequest:
        return RunRequest(
            kind="run",
            argv=list(argv),
            env=dict(env or {}),
            cwd=self._cwd,
            seconds=seconds,
            secrets=self._secrets,
            whole=False,
        )

    def run(
        self, failure: str | None, argv: Sequence[str], *, seconds: float, on: Sequence[int] | None = None
    ) -> dict[int, RunReply]:
        """Run a command on these nodes, or on all that are healthy."""
        requests = dict.fromkeys(self.healthy if on is None else on, self.run_request(argv, seconds=seconds))
        return self.ask(failure, requests, seconds=seconds + 3)
