"""The way from a workload's process to its agent: a file for what it reports, and a socket to wait on."""

import atexit
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from . import in_process, protocol
from .protocol import SOCKET_NAME, TICKS_SUFFIX, write_message
from .usage import Meter

if TYPE_CHECKING:
    from .profiling.keeper import ProgramKeeper
    from .profiling.profiler import Profiler


def exit_on_sigterm() -> None:
    """Let this process unwind when it is told to end, so that it removes its temporary files and locks."""
    pid = os.getpid()

    def unwind(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:  # A fork ends as it would have.
            signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + number)

    with suppress(ValueError):  # This is not the main thread.
        signal.signal(signal.SIGTERM, unwind)


class Channel:
    """One process's connection. `config` is the part of its rank's plan that the agent wrote to the marker."""

    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self.config = json.loads(marker.read_text())
        self.meter = Meter()
        # The process that connected. A fork of it must stay silent.
        self.pid: int | None = None
        # Whether it is the one of its rank that takes turns, and how many steps or laps are left of this turn.
        self.timed = False
        self._remaining: int | None = None
        self._ticks: int | None = None
        # Few launches have these, and the others do not even import them.
        self.keeper: ProgramKeeper | None = None
        self.profiler: Profiler | None = None

    def connect(self, *, stepping: bool = True) -> None:
        """Hand the evidence to the agent, and learn whether this process is to take turns."""
        self.pid = os.getpid()
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # whatever default the workload has set
        try:
            connection.connect(str(self._marker.with_name(SOCKET_NAME)))
        except OSError:  # The agent then relies on what it sees from outside.
            return
        self._to_agent, self._from_agent = connection.makefile("w"), connection.makefile()
        evidence = in_process.describe_process(self.config["env_names"], self.config["libraries"])
        self._send(protocol.HookHello(marker=str(self._marker), evidence=evidence, stepping=stepping))
        settings: protocol.HookSettings = json.loads(self._read_line())
        self.timed = settings["timed"]
        if self.timed:
            self._remaining = settings["steps"]
            # Handlers run in reverse order, so JAX still has its devices then.
            atexit.register(self.report_usage)

    def append(self, message: bytes) -> None:
        # With a full disk, the controller will find steps without a time.
        with suppress(OSError):
            if self._ticks is None:
                self._ticks = os.open(self._marker.with_suffix(TICKS_SUFFIX), os.O_WRONLY | os.O_APPEND)
            os.write(self._ticks, message)

    def report(self, message: Mapping[str, object]) -> None:
        self.append(json.dumps(message).encode() + b"\n")

    def report_usage(self) -> None:
        if self.pid in (None, os.getpid()):
            self.report(self.meter.read(self.config["source_trees"]))

    def keep_programs(self) -> None:
        """Write out the compiled programs, if this launch is to. It must be at a time that is not scored."""
        if self.keeper and self.pid in (None, os.getpid()):
            self.keeper.keep()

    def turn_is_over(self, steps: int = 1) -> bool:
        """Count one step, or one lap of so many, and say whether the process must now park."""
        if self.profiler:
            self.profiler.count_steps(steps)
        if self._remaining is None:
            return False
        self._remaining -= 1
        return self._remaining <= 0

    def park(self, lap: int = 1) -> None:
        """Wait for the next turn, whose laps have so many steps. The devices must be idle."""
        if self.profiler:
            self.profiler.end_turn()
        host_bytes, device_share = in_process.peak_host_bytes(), in_process.peak_device_share()
        self._send(protocol.HookParked(event="parked", host_bytes=host_bytes, device_share=device_share))
        turn: protocol.Turn = json.loads(self._read_line())
        self._remaining = turn["steps"]
        if self.profiler and self._remaining:
            self.profiler.begin_turn(self._remaining * lap)

    def stand_still(self) -> NoReturn:
        """Wait to be ended, as there are enough steps."""
        if self.profiler:
            self.profiler.finish()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        # The program's own handler would wait for the end of a step that never comes.
        exit_on_sigterm()
        if self.timed:
            self._send(protocol.HookStill(event="still"))
        while self._marker.exists():
            time.sleep(1)
        os._exit(1)

    def _send(self, message: protocol.HookHello | protocol.HookParked | protocol.HookStill) -> None:
        try:
            write_message(self._to_agent, message)
        except OSError:
            os._exit(1)  # The agent is gone, and nobody else would end this process.

    def _read_line(self) -> str:
        if not (line := self._from_agent.readline()):
            os._exit(1)
        return line
