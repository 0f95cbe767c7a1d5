"""Agents that each sit at the end of a pipe, with a command for each node."""

import json
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from paceline.agent.protocol import AgentError, Command, Event, write_message
from paceline.clusters.base import Allocation


@contextmanager
def piped_agents(commands: Sequence[Sequence[str]]) -> Iterator[Allocation]:
    """Start each node's agent with its command, and talk to it over that command's stdin and stdout."""
    pipes = _Pipes()
    try:
        for node, argv in enumerate(commands):
            pipes.start(node, argv)
        yield pipes
    finally:
        pipes.close()


class _Pipes:
    def __init__(self) -> None:
        self._agents: list[subprocess.Popen[str]] = []
        self._events: SimpleQueue[Event] = SimpleQueue()

    def start(self, node: int, argv: Sequence[str]) -> None:
        # In a session of its own, so that Ctrl-C reaches only the controller, which then ends things in order.
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self._agents.append(process)
        threading.Thread(target=self._listen, args=(node, process), daemon=True).start()

    def _listen(self, node: int, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        with process.stdout, suppress(json.JSONDecodeError):  # cut off as it died
            for line in process.stdout:
                self._events.put(json.loads(line))
        self._events.put(AgentError(event="error", node=node, message=f"its agent ended with {process.wait()}"))

    def send(self, node: int, command: Command) -> None:
        stdin = self._agents[node].stdin
        assert stdin
        with suppress(BrokenPipeError):  # `receive` reports the loss.
            write_message(stdin, command)

    def receive(self, timeout: float) -> Event | None:
        try:
            return self._events.get(timeout=timeout)
        except Empty:
            return None

    def close(self) -> None:
        for process in self._agents:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.close()
        for process in self._agents:
            process.wait()
