"""Paceline: run one rank of some MPI programs, one after another: [MPIRUN [FLAG...]] --test=NAME COMMAND... ...

Every rank runs this. Rank 0 also runs the stack's mpirun, to which each rank is a host. In place of ssh, mpirun gets
a script that hands its daemon's command to that rank. The daemon starts only a placeholder, which passes MPI's
variables to this process. So the program is a child of its own rank, with that rank's environment, log and exit code.
"""

# It runs on whichever Python an image has.
from __future__ import annotations

import hmac
import json
import mmap
import os
import re
import resource
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from fcntl import ioctl
from pathlib import Path
from typing import IO, NoReturn

NEXT_TEST = "--test="
TOKEN = "PACELINE_MPI_TOKEN"
FAILED = "paceline: cannot run the test: "
MAPPED = " had mapped "

_HOST = "paceline-rank-"
_AGENT_NAME = "paceline-launch-agent"
_JOIN_SECONDS = 300
_HANDSHAKE_SECONDS = 30
# A rank that fails in another's wake waits so long, so that the other is reported first.
_BYSTANDER_SECONDS = 3
# Within so long of a test's first row, the agents have looked at every rank's libraries.
_INSPECTION_SECONDS = 1
_NONCE_BYTES = _PROOF_BYTES = 32
_GET_INTERFACE_ADDRESS = 0x8915
# With these, mpirun would start its daemons through the scheduler, or take itself for one of its tasks.
_SCHEDULER = re.compile(r"(SLURM|PBS|LSB|PMI)_|PMIX_(?!MCA_|INSTALL_)")
_OF_MPI = ("OMPI_", "OPAL_", "PMI", "PRTE_")
# Open MPI 5's `han` hangs where one machine has several daemons, and the other two would use the GPUs' network.
_PLAIN_TCP = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self", "OMPI_MCA_coll": "^han,hcoll,ucc"}
# mpirun's stand-in for ssh, which gets options, a host and a command. MPICH needs it to last until all have joined.
_LAUNCH_AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=${0%/*}/$1; shift
exec <"${0%/*}/joining"
printf %s "$*" >"$host.part" && mv "$host.part" "$host" || exit
read -r _ || true
"""
_PLACEHOLDER = 'cd "$PACELINE_MPI_FOLDER" && cat /proc/$$/environ >part && mv part environ && read -r _ <release'


def log(line: str) -> None:
    os.write(sys.stdout.fileno(), os.fsencode(f"{line}\n"))


def fail(message: str) -> NoReturn:
    log(FAILED + message)
    os._exit(1)


def fail_as_bystander(message: str) -> NoReturn:
    time.sleep(_BYSTANDER_SECONDS)
    fail(message)


def authenticate(connection: socket.socket, token: bytes, own: bytes, other: bytes) -> IO[bytes]:
    """Have both ends prove that they know the token, without sending it. `own` and `other` are their roles."""
    connection.settimeout(_HANDSHAKE_SECONDS)
    stream, challenge = connection.makefile("rb"), os.urandom(_NONCE_BYTES)
    connection.sendall(challenge)
    received = stream.read(_NONCE_BYTES)
    connection.sendall(hmac.digest(token, own + received + challenge, "sha256"))
    if not hmac.compare_digest(stream.read(_PROOF_BYTES), hmac.digest(token, other + challenge + received, "sha256")):
        raise PermissionError(f"the other end has another {TOKEN}")
    connection.settimeout(None)
    return stream


class MpiCoordinator:
    """Rank 0's part: runs mpirun once for each test, and passes its daemons' commands to the ranks."""

    def __init__(self, mpirun: list[str], env: dict[str, str], folder: Path, token: bytes) -> None:
        self._folder, self._token, self._size = folder, token, int(env["WORLD_SIZE"])
        self._ranks: dict[int, socket.socket] = {}
        # One entry each time that a rank has joined a test.
        self._joined: list[None] = []
        self._env = env | _use_folder(folder, env)
        (folder / "hosts").write_text("".join(f"{_HOST}{rank}\n" for rank in range(self._size)))
        os.mkfifo(folder / "joining")
        self._argv = [*mpirun, *self._flags(mpirun[0]), "-n", str(self._size), "/bin/sh", "-c", _PLACEHOLDER]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        if self._size > 256:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        threading.Thread(target=self._accept, args=(_listen(env),), daemon=True).start()

    def _flags(self, mpirun: str) -> list[str]:
        """Return the flags for this kind of MPI, and add its settings to mpirun's environment."""
        version = subprocess.run([mpirun, "--version"], env=self._env, capture_output=True, text=True)
        said, hosts = version.stdout + version.stderr, str(self._folder / "hosts")
        if "HYDRA" in said:
            launcher = ["-launcher", "rsh", "-launcher-exec", str(self._folder / _AGENT_NAME)]
            return [*launcher, "-localhost", self._env["MASTER_ADDR"], "-f", hosts, "-genvnone", "-pmi-port"]
        if not (release := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", said)):
            fail(f"{mpirun} is neither Open MPI's nor MPICH's. Its --version says: {' '.join(said.split())[:200]}")
        if int(release[1]) >= 5:
            prefix, shell = "PRTE_MCA_", "ssh"
            own = {"prte_do_not_resolve": "1", "prte_leave_session_attached": "1"}
        else:
            prefix, shell = "OMPI_MCA_", "rsh"
            own = {"if_base_do_not_resolve": "1", "orte_leave_session_attached": "1"}
        own |= {"plm": shell, f"plm_{shell}_agent": _AGENT_NAME, f"plm_{shell}_no_tree_spawn": "1"}
        own[f"plm_{shell}_num_concurrent"] = str(self._size + 1)
        self._env |= {prefix + name: value for name, value in own.items()}
        return ["--allow-run-as-root", "--hostfile", hosts, "--map-by", "ppr:1:node", "--bind-to", "none"]

    def _accept(self, server: socket.socket) -> None:
        while True:
            with suppress(OSError, RuntimeError):  # Out of files or threads, until a stranger's connections time out.
                threading.Thread(target=self._admit, args=(server.accept()[0],), daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        try:
            stream = authenticate(connection, self._token, b"coordinator", b"rank")
            self._ranks[int(stream.readline())] = connection
            for _ in stream:
                self._joined.append(None)
        except (OSError, ValueError):
            connection.close()

    def run(self, tests: int) -> None:
        if not wait_for(lambda: len(self._ranks) == self._size):
            missing = min(set(range(self._size)) - set(self._ranks))
            fail(f"rank {missing} did not join within {_JOIN_SECONDS} s. See its log.")
        log(f"paceline: each test is joined by {shlex.join(self._argv)}")
        # The address at which the other nodes reach this one, if there are any.
        address = min(map(_local_address, self._ranks.values()), key=_is_loopback)
        for number in range(1, tests + 1):
            joining = os.open(self._folder / "joining", os.O_RDWR)
            mpirun = subprocess.Popen(self._argv, env=self._env, stdin=subprocess.DEVNULL)
            waiting = set(self._ranks)
            while len(self._joined) < number * self._size and mpirun.poll() is None:
                waiting -= {rank for rank in waiting if self._pass_on(rank, address)}
                time.sleep(0.01)
            os.close(joining)
            if mpirun.wait() or waiting:
                fail_as_bystander(f"mpirun ended with code {mpirun.returncode}. Rank 0's log has its reason.")

    def _pass_on(self, rank: int, address: str) -> bool:
        """Send a rank its daemon's command, if mpirun has given it by now."""
        request = self._folder / f"{_HOST}{rank}"
        if not request.exists():
            return False
        command = request.read_text()
        request.unlink()
        with suppress(OSError):  # It has failed, and says so itself.
            self._ranks[rank].sendall(json.dumps([command, address]).encode() + b"\n")
        return True


def _use_folder(folder: Path, env: dict[str, str]) -> dict[str, str]:
    """Put the launch agent in a folder, as Open MPI's daemons want one too. Returns the variables that lead there."""
    (folder / _AGENT_NAME).write_text(_LAUNCH_AGENT)
    (folder / _AGENT_NAME).chmod(0o700)
    return {"PATH": f"{env.get('PATH', os.defpath)}:{folder}", "TMPDIR": str(folder)}


def _local_address(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _listen(env: dict[str, str]) -> socket.socket:
    host, port, backlog = env["MASTER_ADDR"], int(env["MASTER_PORT"]), int(env["WORLD_SIZE"]) + 128
    if host == "127.0.0.1":
        return socket.create_server((host, port), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), backlog=backlog, family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port), backlog=backlog)


class MpiRank:
    """Every rank's part: starts MPI's daemon for each test, and learns from it the variables that join the test."""

    def __init__(self, env: dict[str, str], folder: Path, token: bytes) -> None:
        self._env, self._folder = env, folder
        self._connection = _connect(env["MASTER_ADDR"], int(env["MASTER_PORT"]))
        self._commands = authenticate(self._connection, token, b"rank", b"coordinator")
        self._connection.sendall(f"{env['RANK']}\n".encode())
        os.mkfifo(folder / "release")

    def join(self, mpirun: str) -> dict[str, str]:
        """Wait for the next test, and return its environment."""
        if not (line := self._commands.readline()):
            fail_as_bystander("rank 0 has ended.")
        command, coordinator_address = json.loads(line)
        own = _use_folder(self._folder, self._env) | {"PACELINE_MPI_FOLDER": str(self._folder)}
        own["PATH"] = f"{Path(mpirun).parent}:{own['PATH']}"
        self._daemon = subprocess.Popen(["/bin/sh", "-c", command], env=self._env | own)
        environ = self._folder / "environ"
        wait_for(lambda: environ.exists() or bool(self._daemon.poll()))
        if not environ.exists():
            fail("MPI's daemon did not start. It needs the same MPI as rank 0, and must reach any TCP port there.")
        given = dict(entry.split("=", 1) for entry in os.fsdecode(environ.read_bytes()).split("\0") if "=" in entry)
        environ.unlink()
        self._connection.sendall(b"joined\n")
        # On rank 0's own node, its name may lead to the loopback.
        address = _local_address(self._connection)
        return self._test_environment(given, coordinator_address if _is_loopback(address) else address)

    def _test_environment(self, given: dict[str, str], address: str) -> dict[str, str]:
        env = given | self._env | {name: value for name, value in given.items() if name.startswith(_OF_MPI)}
        # mpirun may put its own libraries first, where they would hide the stack's.
        folders = [each for source in (self._env, given) for each in source.get("LD_LIBRARY_PATH", "").split(":")]
        if added := [each for each in folders if each not in env.get("LD_LIBRARY_PATH", "").split(":") and each]:
            env["LD_LIBRARY_PATH"] = ":".join([env["LD_LIBRARY_PATH"], *added])
        # MPI only sets the test up, so it takes the one network that is known to lead to rank 0.
        interface = _interface_with(address)
        if interface and "OMPI_MCA_btl_tcp_if_exclude" not in env:
            env.setdefault("OMPI_MCA_btl_tcp_if_include", interface)
        return _PLAIN_TCP | env

    def leave(self) -> None:
        """End the placeholder, and with it the daemon."""
        # Opened for reading too, so that it does not block if the placeholder is gone.
        release = os.open(self._folder / "release", os.O_RDWR)
        os.write(release, b"\n")
        self._daemon.wait()
        os.close(release)


def _connect(host: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _JOIN_SECONDS
    while True:
        try:
            return socket.create_connection((host, port), _HANDSHAKE_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                fail(f"rank 0 cannot be reached at {host}:{port} ({error}). The nodes must reach any TCP port there.")
            time.sleep(0.05)


def _interface_with(address: str) -> str | None:
    """Name the network interface that has this IPv4 address."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has none.
                answer = ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def wait_for(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _JOIN_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def run_test(command: list[str], env: dict[str, str], watched: list[str], kept: dict[str, mmap.mmap]) -> list[str]:
    """Run one test, and return the `watched` libraries that it mapped. If it fails, so does this process.

    They are also mapped here, in `kept`, so that the agent can still identify them once a short test has ended.
    """
    test = subprocess.Popen(command, env=env, start_new_session=True)
    mapped: dict[str, str] = {}
    pause = 0.005
    try:
        while test.poll() is None and not set(watched) <= set(mapped.values()):
            mapped |= _mapped_libraries(test.pid, watched)
            for path in mapped.keys() - kept.keys():
                with suppress(OSError, ValueError), Path(path).open("rb") as file:
                    kept[path] = mmap.mmap(file.fileno(), 1, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
            with suppress(subprocess.TimeoutExpired):
                test.wait(pause)
            pause = min(1.3 * pause, 1)
        code = test.wait()
    finally:
        test.kill()
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    if code:
        os._exit(code)
    return sorted(mapped)


def _mapped_libraries(session: int, watched: list[str]) -> dict[str, str]:
    """Find the files with these name patterns that a session's processes have mapped. Gives each path's pattern."""
    paths = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just exited.
            if os.getsid(int(process.name)) == session:
                rows = (line.split(maxsplit=5) for line in (process / "maps").read_text(errors="replace").splitlines())
                paths |= {row[5] for row in rows if len(row) == 6 and "x" in row[1]}
    return {path: pattern for path in paths for pattern in watched if re.match(pattern, Path(path).name)}


def split_arguments(words: list[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Return mpirun's command, and each test's name and command."""
    mpirun: list[str] = []
    tests: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith(NEXT_TEST):
            tests.append((word.removeprefix(NEXT_TEST), []))
        else:
            (tests[-1][1] if tests else mpirun).append(word)
    return mpirun, tests


def run_tests(mpirun: list[str], tests: list[tuple[str, list[str]]], folder: Path, watched: list[str]) -> None:
    token, env = os.environ.pop(TOKEN, "").encode(), dict(os.environ)
    rank = coordinating = None
    if mpirun:
        if not token:
            fail(f"export {TOKEN} as one random text on all ranks.")
        env = {name: value for name, value in env.items() if not _SCHEDULER.match(name)}
        if env["RANK"] == "0":
            coordinator = MpiCoordinator(mpirun, env, Path(tempfile.mkdtemp(dir=folder)), token)
            coordinating = threading.Thread(target=coordinator.run, args=(len(tests),), daemon=True)
            coordinating.start()
        rank = MpiRank(env, folder, token)
    kept: dict[str, mmap.mmap] = {}
    inspected = 0.0
    for number, (name, command) in enumerate(tests, 1):
        own = rank.join(shutil.which(mpirun[0]) or "") if rank else env
        log(f"paceline: test {number} of {len(tests)} is {name}: {shlex.join(command)}")
        mapped = run_test(command, own, watched, kept)
        inspected = inspected or time.monotonic() + _INSPECTION_SECONDS
        if watched:
            log(f"paceline: test {number} of {len(tests)}{MAPPED}{json.dumps(mapped)}")
        if rank:
            rank.leave()
    if coordinating:
        coordinating.join()
    if kept:
        time.sleep(max(0, inspected - time.monotonic()))


def main() -> None:
    mpirun, tests = split_arguments(sys.argv[1:])
    if mpirun and not shutil.which(mpirun[0]):
        fail(f"'{mpirun[0]}' was not found. Put the tests' MPI on PATH, or set the option 'mpirun'.")
    for _, (program, *_) in tests:
        if not shutil.which(program):
            fail(f"'{program}' was not found. Put the tests on PATH, or give one's path as workload.command.")
    threading.excepthook = lambda hooked: fail(repr(hooked.exc_value))
    # The agent removes the folder of this file, however the rank ends.
    settings = Path(os.environ["PACELINE_RANK"])
    watched = json.loads(settings.read_text())["libraries"] if settings.exists() else []
    try:
        with tempfile.TemporaryDirectory(dir=settings.parent, prefix="mpi-") as folder:
            run_tests(mpirun, tests, Path(folder), watched)
    except OSError as error:
        fail(f"{error}.")


if __name__ == "__main__":
    main()
