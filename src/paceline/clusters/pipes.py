"""Agents that each sit at the end of a pipe, with a command for each node."""

import hashlib
import io
import json
import os
import subprocess
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

from paceline.agent.protocol import (
    HEARTBEAT_SECONDS,
    MAX_SOCKET_FOLDER,
    STOP_SECONDS,
    AgentError,
    Alive,
    Command,
    Event,
    StoreFile,
)
from paceline.clusters.base import SentFile
from paceline.records.diagnosis import Diagnosis

# Reads the agent from its input, as a zip file after its length. It is one line, for any login shell, and it is valid
# in any Python, so that an old one can say what is wrong.
_RECEIVE_AGENT = (
    "import io, runpy, sys, tempfile, zipfile; "
    'sys.version_info >= (3, 10) or sys.exit("%s is Python %d.%d, and 3.10 or newer is needed" '
    "% ((sys.executable,) + tuple(sys.version_info[:2]))); "
    "code = sys.stdin.buffer.read(int(sys.stdin.buffer.readline())); "
    f'parent = tempfile.gettempdir() if len(tempfile.gettempdir().encode()) <= {MAX_SOCKET_FOLDER} else "/tmp"; '
    'folder = tempfile.mkdtemp(prefix="paceline-", dir=parent); '
    "zipfile.ZipFile(io.BytesIO(code)).extractall(folder); "
    'sys.argv.append("sent"); '
    'runpy.run_path(folder + "/paceline/agent/__main__.py", run_name="__main__")'
)
_BLOCK_BYTES = 1 << 18
_LONG_EVENTS, _LONG_EVENT_BYTES = 64, 1 << 14
# By default sshd, as on a jump host, drops callers once ten have not logged in yet.
STARTING_AT_ONCE = 8
# An agent that has sent nothing for so long will not hear that it is to end.
_UNREACHABLE_SECONDS = 4 * HEARTBEAT_SECONDS


def receiving_arguments(node: int, host: str) -> list[str]:
    """Return the arguments with which a node's Python runs an agent that is sent to it."""
    return ["-I", "-S", "-B", "-c", _RECEIVE_AGENT, str(node), host]


@contextmanager
def piped_agents(commands: Sequence[Sequence[str]], *, send: Path | None = None) -> Iterator["PipedAgents"]:
    """Start each node's agent with its command, and talk to it over that command's stdin and stdout.

    Commands that end in `receiving_arguments` need the agent to `send`.
    """
    pipes = PipedAgents(_packed(send) if send else b"")
    try:
        for argv in commands:
            pipes.start(argv)
        yield pipes
    finally:
        pipes.close()


def _packed(agent: Path) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in agent.parent.rglob("*"):
            archive.write(file, file.relative_to(agent.parent.parent))
    return b"%d\n%s" % (len(packed.getvalue()), packed.getvalue())


class PipedAgents:
    """A `FileAllocation` of one pipe for each node."""

    def __init__(self, agent: bytes) -> None:
        self._agent = agent
        self._pipes: list[_Pipe] = []
        self._inbox = _Inbox()

    def start(self, argv: Sequence[str]) -> None:
        if self._agent and len(self._pipes) >= STARTING_AT_ONCE:
            self._pipes[-STARTING_AT_ONCE].has_answered.wait(_UNREACHABLE_SECONDS)
        self._pipes.append(_Pipe(len(self._pipes), argv, self._agent, self._inbox))

    def send(self, node: int, command: Command) -> None:
        self._pipes[node].outbox.put(_line(command))

    def send_files(self, node: int, files: Iterable[SentFile]) -> None:
        self._pipes[node].outbox.put(files)

    def receive(self, timeout: float) -> Event | None:
        return self._inbox.get(timeout)

    def diagnose(self, node: int) -> Diagnosis | None:
        """A pipe's last words come with the loss of its node."""
        return None

    def image_id(self) -> str | None:
        return None

    def close(self) -> None:
        """End the agents by ending their input, and wait for those that can still be heard."""
        self._inbox.close()
        for pipe in self._pipes:
            pipe.end_input()
        deadline = time.monotonic() + 2 * STOP_SECONDS
        for pipe in self._pipes:
            pipe.wait(deadline)


class _Inbox:
    """The events of all agents. Only a few long ones are held, so that many talkative nodes cannot fill the memory."""

    def __init__(self) -> None:
        self._events: SimpleQueue[tuple[Event, bool]] = SimpleQueue()
        self._room = threading.Semaphore(_LONG_EVENTS)
        self._closed = False

    def put(self, event: Event, *, is_long: bool = False) -> None:
        while is_long and not self._closed and not self._room.acquire(timeout=0.5):
            pass
        if not self._closed:
            self._events.put((event, is_long))

    def get(self, timeout: float) -> Event | None:
        try:
            event, is_long = self._events.get(timeout=timeout)
        except Empty:
            return None
        if is_long:
            self._room.release()
        return event

    def close(self) -> None:
        self._closed = True


class _Pipe:
    """One node's command. Writing has a thread of its own, because a node that is lost stops reading."""

    def __init__(self, node: int, argv: Sequence[str], agent: bytes, inbox: _Inbox) -> None:
        self._node, self._inbox, self._is_far = node, inbox, bool(agent)
        self.has_answered = threading.Event()
        self.outbox: SimpleQueue[bytes | Iterable[SentFile] | None] = SimpleQueue()
        self.outbox.put(agent)
        self._ending = False
        self._heard = time.monotonic()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `_listen` closes it.
        # In a session of its own, so that Ctrl-C reaches only the controller, which then ends things in order.
        self._process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, start_new_session=True
        )
        for task in (self._write, self._listen):
            threading.Thread(target=task, daemon=True).start()

    def end_input(self) -> None:
        self._ending, self._heard = True, time.monotonic()
        self.outbox.put(None)

    def wait(self, deadline: float) -> None:
        while True:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
                return
            now = time.monotonic()
            if now > deadline or (self._is_far and now > self._heard + _UNREACHABLE_SECONDS):
                self._process.kill()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as stream:  # `_listen` reports the loss.
            while (item := self._next_item()) is not None:
                if isinstance(item, bytes):
                    stream.write(item)
                else:
                    self._write_files(item, stream)
                stream.flush()

    def _next_item(self) -> bytes | Iterable[SentFile] | None:
        try:
            return self.outbox.get(timeout=HEARTBEAT_SECONDS if self._is_far else None)
        except Empty:
            return _line(Alive(op="alive"))

    def _write_files(self, files: Iterable[SentFile], stream: IO[bytes]) -> None:
        for file in files:
            header = StoreFile(op="store", name=file.name, size=file.size, modified_ns=file.modified_ns, mode=file.mode)
            stream.write(_line(header))
            for block in _blocks(file):
                if self._ending:
                    raise BrokenPipeError
                stream.write(block)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._heard = time.monotonic()
                self.has_answered.set()
                # A login script may print too, and a line is cut short when the agent dies.
                if (start := line.find(b'{"')) >= 0:
                    with suppress(ValueError):
                        if {"event", "node"} <= (event := json.loads(line[start:])).keys():
                            self._inbox.put(event, is_long=len(line) > _LONG_EVENT_BYTES)
        self.has_answered.set()
        code = self._process.wait()
        with self._errors:
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 2000))
            last_words = [line.strip() for line in self._errors.read().decode(errors="replace").splitlines()]
        said = f" ({'; '.join(filter(None, last_words[-3:]))})" if last_words else ""
        self._inbox.put(AgentError(event="error", node=self._node, message=f"its agent ended with {code}{said}"))


def _line(command: Command) -> bytes:
    return json.dumps(command).encode() + b"\n"


def _blocks(file: SentFile) -> Iterator[bytes]:
    """Yield exactly as many bytes as were announced, and then one that says whether they are the listed file's."""
    left, is_whole = file.size, False
    with suppress(OSError), Path(file.path).open("rb", buffering=0) as source:
        while left and (block := source.read(min(left, _BLOCK_BYTES))):
            left -= len(block)
            yield block
        status = os.fstat(source.fileno())
        is_unchanged = (status.st_size, status.st_mtime_ns) == (file.size, file.modified_ns)
        is_whole = not left and (is_unchanged or _still_begins_alike(file, source))
    for start in range(0, left, _BLOCK_BYTES):
        yield bytes(min(left - start, _BLOCK_BYTES))
    yield b"1" if is_whole else b"0"


def _still_begins_alike(file: SentFile, source: IO[bytes]) -> bool:
    """Tell whether a file has only grown, as does one that this run's own output goes to."""
    digest = hashlib.sha256()
    source.seek(0)
    for start in range(0, file.size, _BLOCK_BYTES):
        digest.update(source.read(min(file.size - start, _BLOCK_BYTES)))
    return digest.hexdigest().startswith(file.name)
