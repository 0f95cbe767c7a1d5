"""How the preparing of a stack reaches the first node."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol


class NodeShell(Protocol):
    """The first node, as one arm's processes will see it. Its methods raise PacelineError if it is lost."""

    @property
    def env(self) -> Mapping[str, str]:
        """The variables that processes inherit there."""

    @property
    def image_id(self) -> str | None:
        """What the cluster says that all pods run, such as `NAME@sha256:HEX`. None outside a pod."""

    def run(
        self, argv: Sequence[str], *, env: Mapping[str, str | None] | None = None, seconds: float = 300
    ) -> subprocess.CompletedProcess[str]:
        """Run a command in `/`, and return its whole output. Paths in what was sent are led to its copy."""

    def fetch(self, paths: Sequence[str], into: Path) -> None:
        """Copy the node's files, following links, so that its /a/b is a/b in `into`. Missing ones are left out."""

    def send(self, tree: Path) -> None:
        """Give every node a copy of this file or folder, at its path under $PACELINE_NODE_ROOT."""
