"""Runs inside the workload: sees its step lines, times them, and parks it between turns.

It stays silent until its process logs a step, so launchers and data loaders never reach the agent.
"""

import atexit
import faulthandler
import json
import logging
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from . import in_process, protocol
from .protocol import SOCKET_NAME, STACK_SIGNAL, TICKS_SUFFIX, write_message
from .tree import MARKER
from .usage import Meter

_MAX_LINE = 4096
# A HookTick. Right after a step the processor's caches are cold, and `json` would take several times as long.
_TICK = b'{"event":"tick","step":%d,"seconds":%.7f,"drained":%b,"compiles":%d}\n'


class Hook:
    """Times one process's steps by its step lines, and reports them to the agent."""

    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self._config = json.loads(marker.read_text())
        self._patterns = [re.compile(pattern) for pattern in self._config["patterns"]]
        self._pid: int | None = None
        self._active = True
        self._last_step = -1
        self._last_time: float = self._config["started"]
        self._drained: float | None = None
        self.meter = Meter()
        self._compiles = self._steps = 0
        self._remaining: int | None = None
        self._tracer = in_process.tracer(*self._config["trace"]) if self._config["trace"] else iter(())

    def listening(self) -> bool:
        # Parking any other thread would leave the training loop running.
        return self._active and threading.current_thread() is threading.main_thread()

    def see(self, line: str) -> None:
        """Check one line of output for a new step."""
        now = time.monotonic()
        for pattern in self._patterns:
            match = pattern.search(line, 0, _MAX_LINE)
            step = match.groupdict().get("step") if match else None
            # A logged line may come by twice: as a record, and on its way to stdout.
            if step and int(step) > self._last_step:
                self._active = False  # JAX itself may log while the hook uses it.
                self._active = self._on_step(int(step), now)
                return

    def _on_step(self, step: int, now: float) -> bool:
        """Report a step, and park if the turn is over. Returns whether to go on listening."""
        first = self._pid is None
        if first and not self._connect():
            return False
        if self._pid != os.getpid():  # a fork of the process that trains
            return False
        compiles = self.meter.compiles - self._compiles
        drained = b"null" if self._drained is None else b"%.7f" % self._drained
        self._append(_TICK % (step, now - self._last_time, drained, compiles))
        self._last_step, self._last_time, self._drained, self._compiles = step, now, None, self.meter.compiles
        self._steps += 1
        # Ever less often, for a process that ends without running its exit handlers.
        if first or (compiles and self._steps.bit_count() == 1):
            self._report_usage()
        if first:
            self._last_time = time.monotonic()
        next(self._tracer, None)
        if self._remaining is not None:
            self._remaining -= 1
            if self._remaining <= 0:
                self._park()
        return True

    def _park(self) -> None:
        """Wait for the next turn."""
        # Steps already dispatched must not run into the other arm's turn.
        in_process.drain()
        self._drained = time.monotonic() - self._last_time
        host_bytes, device_share = in_process.peak_host_bytes(), in_process.peak_device_share()
        self._send(protocol.HookParked(event="parked", host_bytes=host_bytes, device_share=device_share))
        turn: protocol.Turn = json.loads(self._read_line())
        self._remaining, self._last_time = turn["steps"], time.monotonic()

    def _report_usage(self) -> None:
        if self._pid == os.getpid():
            self._append(json.dumps(self.meter.read(self._config["source_trees"])).encode() + b"\n")

    def _append(self, message: bytes) -> None:
        try:
            os.write(self._ticks, message)
        except OSError:  # A full disk: the controller will find steps without a time.
            return

    def _connect(self) -> bool:
        """Connect to the agent and hand over the evidence. Returns whether the agent wants this process timed."""
        self._pid = os.getpid()
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # whatever default the workload has set
        try:
            self._ticks = os.open(self._marker.with_suffix(TICKS_SUFFIX), os.O_WRONLY | os.O_APPEND)
            connection.connect(str(self._marker.with_name(SOCKET_NAME)))
        except OSError:  # The agent then relies on what it sees from outside.
            return False
        self._to_agent, self._from_agent = connection.makefile("w"), connection.makefile()
        evidence = in_process.describe_process(self._config["env_names"], self._config["libraries"])
        self._send(protocol.HookHello(marker=str(self._marker), evidence=evidence))
        settings: protocol.HookSettings = json.loads(self._read_line())
        self._remaining = settings["steps"]
        if settings["timed"]:
            # Handlers run in reverse order, so JAX still has its devices then.
            atexit.register(self._report_usage)
        return settings["timed"]

    def _send(self, message: protocol.HookHello | protocol.HookParked) -> None:
        try:
            write_message(self._to_agent, message)
        except OSError:
            os._exit(1)  # The agent is gone, and nobody else would end this process.

    def _read_line(self) -> str:
        if not (line := self._from_agent.readline()):
            os._exit(1)
        return line


def install() -> None:
    """Watch this process's logging and printing, if it belongs to a rank."""
    marker = Path(os.environ.get(MARKER, ""))
    if not marker.is_file():
        return
    hook = Hook(marker)
    sys.meta_path.insert(0, hook.meter)
    _watch_logging(hook)
    for stream in (sys.stdout, sys.stderr):
        if stream:
            _watch_stream(hook, stream)
    faulthandler.register(STACK_SIGNAL, file=2, all_threads=True)


def _watch_logging(hook: Hook) -> None:
    make_record = logging.getLogRecordFactory()

    def make_and_see(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if hook.listening():
            try:
                message = record.getMessage()
            except (TypeError, ValueError, KeyError):  # Logging reports a bad format itself, and goes on.
                return record
            hook.see(message)
        return record

    logging.setLogRecordFactory(make_and_see)


def _watch_stream(hook: Hook, stream: IO[str]) -> None:
    write = stream.write
    pending = ""

    def see_and_write(text: str) -> int:
        nonlocal pending
        if isinstance(text, str) and hook.listening():
            *lines, pending = (pending + text).split("\n")
            pending = pending[-_MAX_LINE:]
            for line in lines:
                hook.see(line)
        return write(text)

    stream.write = see_and_write  # type: ignore[method-assign]
