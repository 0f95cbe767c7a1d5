"""Starts one rank and adopts its orphans, so that all it starts can be found, even after `setsid env -i`.

Its stdin is a socket, on which it reads the command, the environment and the folder. It answers with a line once the
rank has started, which is empty unless it could not, and with another at its end. It stays while it has a child.
"""

# This runs before every launch, and json, pathlib and subprocess are slow to import.

import marshal
import os
import signal
import time

_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    try:
        import ctypes
    except ImportError:  # A Python built without it. Sessions and the marker variable still find most processes.
        return
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _start(argv: list[str], env: dict[str, str], cwd: str) -> tuple[int, bytes]:
    """Return the rank's process ID, and why it could not start."""
    # A successful exec closes this pipe.
    errors, report = os.pipe()
    if pid := os.fork():
        os.close(report)
        return pid, os.read(errors, 4096)
    culprit = cwd
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        # Python ignores these, which the rank would inherit.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(cwd)
        culprit = argv[0]
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(report, os.fsencode(f"{culprit}: {getattr(error, 'strerror', error)}".replace("\n", " ")))
    finally:
        os._exit(127)


def _tell(line: bytes) -> None:
    try:  # noqa: SIM105
        os.write(0, line + b"\n")
    except OSError:  # The agent was killed, and its reaper needs this process all the more.
        pass


def _keep() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    _adopt_orphans()
    with open(0, "rb", closefd=False) as request:
        command = marshal.loads(request.read())
    began = time.monotonic()
    rank, error = _start(*command)
    _tell(error)
    while True:
        pid, status, usage = os.wait4(-1, 0)
        if pid == rank:
            _tell(b"%d %d %f" % (os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024, time.monotonic() - began))


if __name__ == "__main__":
    try:
        _keep()
    except (ChildProcessError, EOFError):  # No child is left, or the agent died before it gave the command.
        os._exit(0)
