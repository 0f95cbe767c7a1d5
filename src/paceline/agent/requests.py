"""Answers what the controller asks of a node, besides running ranks."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from .container_host import describe_container_host
from .gpus.sampling import GpuSampler
from .masking import Masker
from .node import survey
from .protocol import Ask, ConnectReply, Event, ListenReply, Request, Response, RunReply, RunRequest
from .sent.files import NodeFiles

CONNECT_SECONDS = 5
_OUTPUT_BYTES, _WHOLE_OUTPUT_BYTES = 4000, 16 << 20


class _RequestFailed(Exception):
    """The message goes to the controller as the response's `failure`."""


class RequestHandler:
    """Answers each request once, from a thread of its own."""

    def __init__(self, node: int, host: str, files: NodeFiles, gpus: GpuSampler, send: Callable[[Event], None]) -> None:
        self._node, self._host, self._files, self._gpus, self._send = node, host, files, gpus, send
        self._running: set[int] = set()
        self._listener: socket.socket | None = None

    def start(self, ask: Ask) -> None:
        # It never waits, and must be done before the launch that follows it starts.
        if ask["request"]["kind"] == "telemetry":
            self._respond(ask)
        else:
            threading.Thread(target=self._respond, args=(ask,), daemon=True).start()

    def stop_commands(self) -> None:
        for group in list(self._running):
            with suppress(OSError):
                os.killpg(group, signal.SIGTERM)

    def _respond(self, ask: Ask) -> None:
        reply, failure = None, None
        try:
            reply = self._reply(ask["request"])
        except _RequestFailed as error:
            failure = str(error)
        except OSError as error:
            failure = error.strerror or str(error)
            if error.filename:
                failure += f": {error.filename}"
        except Exception as error:  # noqa: BLE001 - or the controller would wait for ever.
            failure = f"internal error: {error!r}"
        self._send(Response(event="response", node=self._node, id=ask["id"], reply=reply, failure=failure))

    def _reply(self, request: Request) -> object:
        if request["kind"] == "run":
            return self._run(self._files.lead(request))
        if request["kind"] == "survey":
            work, paths = self._files.lead(request["work"]), self._files.lead(request["paths"])
            return survey(self._host, work, paths, request["overridden"])
        if request["kind"] == "container_host":
            return describe_container_host()
        if request["kind"] == "listen":
            return self._listen(request["coordinator"])
        if request["kind"] == "connect":
            return _connect_to_all(request["peers"])
        if request["kind"] == "close":
            self._close_port()
            return None
        if request["kind"] == "telemetry":
            return self._gpus.reply(request)
        return self._files.reply(request)

    def _run(self, request: RunRequest) -> RunReply:
        argv, cwd, seconds = request["argv"], request["cwd"], request["seconds"]
        # Where launches work in private copies, the spec's folder itself is not sent.
        if self._files.mirror and not os.access(cwd, os.X_OK):
            cwd = "."
        env = {name: value for name, value in {**os.environ, **request["env"]}.items() if value is not None}
        # Files, not pipes: a daemon that the command starts would hold a pipe open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                process = subprocess.Popen(
                    argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
                )
            except OSError as error:
                if not request["whole"]:
                    raise
                return RunReply(code=127, output="", errors=f"{argv[0]}: {error.strerror}")
            self._running.add(process.pid)
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise _RequestFailed(f"no end after {seconds:.0f} s") from None
            finally:
                self._running.remove(process.pid)
            mask = Masker(request["secrets"])
            length = _WHOLE_OUTPUT_BYTES if request["whole"] else _OUTPUT_BYTES
            output, errors = (mask(_tail(file, 16 * length))[-length:] for file in (out, err))
        if code and not request["whole"]:
            raise _RequestFailed(" ".join((errors or output).splitlines()[-3:])[-400:] or f"exit code {code}")
        return RunReply(code=code, output=output, errors=errors)

    def _listen(self, coordinator: str) -> ListenReply:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            route.connect((coordinator, 9))  # Sends nothing: it only picks the address that faces the coordinator.
            address = route.getsockname()[0]
        # A host's own name may stand for a loopback address that the other nodes do not use for it.
        everywhere = self._node == 0 and coordinator != address
        self._listener = socket.create_server(("" if everywhere else address, 0), backlog=1024)
        threading.Thread(target=self._send_node_number, args=(self._listener,), daemon=True).start()
        return ListenReply(address=address if self._node else coordinator, port=self._listener.getsockname()[1])

    def _send_node_number(self, listener: socket.socket) -> None:
        with suppress(OSError):  # The port was closed.
            while True:
                caller, _ = listener.accept()
                with caller, suppress(OSError):
                    caller.sendall(str(self._node).encode())

    def _close_port(self) -> None:
        if listener := self._listener:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
            self._listener = None


def _tail(file: IO[bytes], length: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - length))
    return file.read().decode(errors="replace").strip()


def _connect_to_all(peers: list[tuple[int, ListenReply]]) -> ConnectReply:
    with ThreadPoolExecutor(len(peers)) as pool:
        errors = pool.map(lambda peer: _connection_error(*peer), peers)
    return ConnectReply(unreached=[(node, error) for (node, _), error in zip(peers, errors, strict=True) if error])


def _connection_error(node: int, listener: ListenReply) -> str | None:
    try:
        with socket.create_connection((listener["address"], listener["port"]), CONNECT_SECONDS) as peer:
            return None if peer.recv(16) == str(node).encode() else "another machine answered"
    except OSError as error:
        return error.strerror or str(error)
