"""How the preparing of a stack reaches the first node."""

import inspect
import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar, cast

from paceline.records.errors import PacelineError
from paceline.stacks.interpreters import failure_reason

Answer = TypeVar("Answer")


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

    def run_on_all(self, argv: Sequence[str]) -> dict[str, subprocess.CompletedProcess[str]]:
        """Like `run`, on every node. The results are by host, the first node's first."""

    def fetch(self, paths: Sequence[str], into: Path) -> None:
        """Copy the node's files, following links, so that its /a/b is a/b in `into`. Missing ones are left out."""

    def send(self, tree: Path) -> None:
        """Give every node a copy of this file or folder, at its path under $PACELINE_NODE_ROOT."""


class NodeCallError(PacelineError):
    """A node's Python gave no answer."""

    def __init__(self, host: str, reason: str) -> None:
        super().__init__(f"The stack's Python does not run on {host}: {reason}")
        self.host, self.reason = host, reason


def call_on_node(shell: NodeShell, python: str, function: Callable[..., Answer], *arguments: object) -> Answer:
    """Call a function there on JSON values. Its module is sent, and may import only the standard library."""
    done = shell.run([python, "-B", "-I", "-S", "-c", _call(function, arguments)])
    return cast(Answer, _answer("the first node", done))


def call_on_all(shell: NodeShell, python: str, function: Callable[[], Answer]) -> dict[str, Answer]:
    """Like `call_on_node`, on every host, and with the Python started as a workload's is."""
    results = shell.run_on_all([python, "-B", "-c", _call(function, ())])
    return {host: cast(Answer, _answer(host, done)) for host, done in results.items()}


def _call(function: Callable[..., object], arguments: Sequence[object]) -> str:
    # In hexadecimal, as the node's own paths must not be led into what was sent.
    given = f"json.loads(bytes.fromhex('{json.dumps(arguments).encode().hex()}'))"
    call = f"import json; print('\\n' + json.dumps({function.__name__}(*{given})))"
    return f"{inspect.getsource(sys.modules[function.__module__])}\n{call}"


def _answer(host: str, done: subprocess.CompletedProcess[str]) -> object:
    if done.returncode:
        raise NodeCallError(host, failure_reason(done))
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (ValueError, IndexError):
        raise NodeCallError(host, "it does not answer as Python does") from None
