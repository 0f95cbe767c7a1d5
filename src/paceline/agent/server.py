"""The agent: serves the controller on stdin and stdout, and the hooks on a private Unix socket."""

import errno
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from . import protocol, reaper
from .gpus.sampling import GpuSampler
from .node import describe_node, free_port
from .protocol import (
    CARRIED,
    CONTROLLER_SILENCE_SECONDS,
    HEARTBEAT_SECONDS,
    MAX_SOCKET_FOLDER,
    SOCKET_NAME,
    STOP_SECONDS,
    write_message,
)
from .rank import Rank
from .requests import RequestHandler
from .sent.files import NodeFiles
from .sent.returning import Follower

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_BATCH_SECONDS = 0.25


class Agent:
    """Carries out the controller's commands on one node, and passes on what its ranks report."""

    def __init__(self, node: int, host: str, folder: Path) -> None:
        self.node, self.folder = node, folder
        self.files = NodeFiles(node, folder)
        self.gpus = GpuSampler(folder)
        self.requests = RequestHandler(node, host, self.files, self.gpus, self.send)
        # By their markers.
        self.ranks: dict[str, Rank] = {}
        self._followers: dict[str, Follower] = {}
        self._heard = time.monotonic()
        self._lock = threading.Lock()
        self._pending: list[protocol.Event] = []

    def send(self, event: protocol.Event) -> None:
        """Send an event. Steps travel in batches: waking the controller for each would take time from the workload."""
        if event["event"] == "parked" or event["event"] == "still" or event["event"] == "exit":
            self.gpus.pause(event["launch"], event["rank"], for_good=event["event"] == "exit")
        with self._lock:
            self._pending.append(event)
        if event["event"] not in ("line", "tick", "lap", "survey", "usage"):
            self._flush()

    def send_batches(self) -> None:
        while True:
            time.sleep(_BATCH_SECONDS)
            for rank in list(self.ranks.values()):
                if rank.hook or rank.plan["watch"]:
                    rank.pass_on_ticks()
            for follower in list(self._followers.values()):
                follower.pass_on()
            self._flush()

    def send_heartbeats(self) -> None:
        """Send heartbeats, and end the agent once the run's end has removed its code.

        A node that the scheduler has given up never sees the end of its input.
        """
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self.send(protocol.Heartbeat(event="alive", node=self.node))
            try:
                Path(__file__).stat()
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    os.kill(os.getpid(), signal.SIGTERM)

    def end_when_abandoned(self) -> None:
        """End the agent if the controller falls silent. A connection that was cut never gives the end of input."""
        silence = 0
        while silence < CONTROLLER_SILENCE_SECONDS:
            heard = self._heard
            time.sleep(1)
            silence = silence + 1 if self._heard == heard else 0
        os.kill(os.getpid(), signal.SIGTERM)

    def _note_input(self) -> None:
        self._heard = time.monotonic()

    def _flush(self) -> None:
        with self._lock, suppress(BrokenPipeError):  # The end of input follows.
            events, self._pending = self._pending, []
            if events:
                mirror = self.files.mirror
                write_message(sys.stdout, *events, without=mirror.root if mirror else "")

    def handle(self, command: protocol.Command) -> None:
        self._note_input()
        if command["op"] == "store":
            assert self.files.mirror
            self.files.mirror.store.receive(command, sys.stdin.buffer, self._note_input)
        elif command["op"] == "port":
            self.send(protocol.FreePort(event="port", node=self.node, port=free_port()))
        elif command["op"] == "ask":
            self.requests.start(command)
        elif command["op"] == "start":
            self.ranks = {marker: rank for marker, rank in self.ranks.items() if rank.thread.is_alive()}
            self._followers = {marker: each for marker, each in self._followers.items() if marker in self.ranks}
            for plan in command["ranks"]:
                self._start(self.files.lead(plan))
        elif command["op"] == "stepping":
            for rank in self._ranks_of(command["launch"]):
                rank.inspect_once()
        elif command["op"] == "allow":
            self.gpus.resume(command["launch"])
            for rank in self._ranks_of(command["launch"]):
                rank.plan["steps"] = command["steps"]
                rank.activity.resume()
                if rank.hook:
                    with suppress(OSError, ValueError):  # It has exited.
                        write_message(rank.hook, protocol.Turn(steps=command["steps"]))
        elif command["op"] == "stop":
            for rank in self._ranks_of(command["launch"]):
                threading.Thread(target=rank.stop, args=(command["hang"],), daemon=True).start()

    def _start(self, plan: protocol.RankPlan) -> None:
        self._followers[plan["marker"]] = follower = Follower(plan, self.node, self.send)
        self.ranks[plan["marker"]] = rank = Rank(plan, self.node, self.send, follower.pass_on)
        rank.start()

    def _ranks_of(self, launch: str) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank.plan["launch"] == launch]

    def accept_hooks(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=self._serve_hook, args=(connection,), daemon=True).start()

    def _serve_hook(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError), connection, connection.makefile() as lines:
            hello: protocol.HookHello = json.loads(lines.readline())
            if not (rank := self.ranks.get(hello["marker"])):
                return
            rank.add_hook_evidence(hello["evidence"])
            with connection.makefile("w") as replies:
                # The first process to step is the one that trains. A later one is relaying its lines.
                timed = hello["stepping"] and rank.hook is None
                write_message(replies, protocol.HookSettings(timed=timed, steps=rank.plan["steps"]))
                if timed:
                    rank.attach(replies)
                for line in lines:
                    rank.activity.pause()
                    rank.pass_on_ticks()
                    event: protocol.Parked | protocol.Still = json.loads(line) | rank.sender
                    self.send(event)

    def end_all(self) -> None:
        self.requests.stop_commands()
        self.gpus.close()
        for rank in self.ranks.values():
            threading.Thread(target=rank.stop, daemon=True).start()
        deadline = time.monotonic() + STOP_SECONDS
        for rank in self.ranks.values():
            if rank.thread.is_alive():
                rank.thread.join(timeout=deadline - time.monotonic())


def _unpack(folder: Path) -> None:
    """Lay out the two folders that join a workload's path, where containers can mount them."""
    agent = Path(__file__).resolve().parent
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(agent, folder / "hook" / "_paceline_agent", ignore=caches)
    shutil.copy(agent / "sitecustomize.py", folder / "hook")
    for name in CARRIED:
        shutil.copytree(agent.parent / name, folder / "lib" / "paceline" / name, ignore=caches)
    (folder / "lib" / "paceline" / "__init__.py").touch()


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def serve(node: int, host: str, *, sent_to: Path | None = None) -> None:
    """Run the agent until its input ends. `host` is the cluster's name for this node.

    An agent that came over its own input was `sent_to` a new folder, which becomes its own.
    """
    for number in _ENDING_SIGNALS:
        signal.signal(number, _exit_on_signal)
    parent = tempfile.gettempdir() if len(tempfile.gettempdir().encode()) <= MAX_SOCKET_FOLDER else "/tmp"
    agent = Agent(node, host, sent_to or Path(tempfile.mkdtemp(prefix="paceline-", dir=parent)))
    try:
        reaper.start(agent.folder)
        threading.Thread(target=agent.send_heartbeats, daemon=True).start()
        if sent_to:
            threading.Thread(target=agent.end_when_abandoned, daemon=True).start()
        _unpack(agent.folder)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(agent.folder / SOCKET_NAME))
        listener.listen(256)
        threading.Thread(target=agent.accept_hooks, args=(listener,), daemon=True).start()
        threading.Thread(target=agent.send_batches, daemon=True).start()
        agent.send(protocol.Hello(event="hello", node=node, machine=describe_node(host), folder=str(agent.folder)))
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):  # The last is cut short if the controller was killed.
                agent.handle(json.loads(line))
    except OSError as error:
        agent.send(protocol.AgentError(event="error", node=node, message=str(error)))
    finally:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        agent.end_all()
        agent.files.close()
        shutil.rmtree(agent.folder, ignore_errors=True)
        # Python would complain that what is left cannot be flushed to a controller that was killed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
