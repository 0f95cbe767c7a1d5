"""Hosts that the user's own `ssh` reaches. They share no files with this machine, and need only Python."""

import ipaddress
import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from paceline.clusters.base import Allocation, Lease
from paceline.clusters.pipes import STARTING_AT_ONCE, piped_agents, receiving_arguments
from paceline.records.errors import InputError
from paceline.records.phrases import first_few
from paceline.records.progress import QUIET, Progress
from paceline.spec.cluster import SshSpec

# They follow the spec's options, and ssh takes the first value that it is given. In batch mode it asks nothing, so an
# unknown host key is an error.
_OPTIONS = (
    *("-T", "-oBatchMode=yes", "-oRemoteCommand=none"),
    *("-oConnectTimeout=15", "-oServerAliveInterval=10", "-oServerAliveCountMax=3"),
)
_ANSWER_SECONDS = 60
_SSH_FAILED, _NOT_FOUND = 255, 127
_MARK = "paceline:"
# Prints the Python's version, the address at which the host was reached, and then all of its addresses.
_PROBE = (
    'version=$("$0" -c "import sys; print(sys.version.split()[0])") || exit; set -- $SSH_CONNECTION; '
    f'echo {_MARK} "$version" "$3" $(hostname -I 2>/dev/null)'
)
# What ssh says, what that means, and what to do.
_REFUSALS = (
    (
        r"IDENTIFICATION HAS CHANGED|[Hh]ost key for .* has changed",
        "the host key is not the one in known_hosts",
        "Find out why it changed. If it was meant to, remove the old one with `ssh-keygen -R`, and run `{login}`.",
    ),
    (
        r"Host key verification failed",
        "the host key is unknown",
        "Paceline never accepts one for you: run `{login}` once, and check the fingerprint that it shows.",
    ),
    (
        r"Permission denied|Too many authentication failures",
        "the login was refused",
        "Paceline cannot type a password. Add your key with `ssh-add`, or keep a connection open with ControlMaster.",
    ),
    (
        r"(?i)unknown option|illegal option|usage: ssh|command-line|config file|configuration option",
        "ssh refuses its options",
        "Mend cluster.options.",
    ),
    (r"", "it is unreachable", "Check that `{login}` works, or take the host out of cluster.hosts."),
)


class _HostFailed(Exception):
    def __init__(self, cause: str, words: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause, self.words, self.remedy = cause, words, remedy


@dataclass(frozen=True)
class SshCluster:
    spec: SshSpec
    # Where relative paths start.
    folder: Path

    scheduler = None
    remote = True
    needs_job = False

    @property
    def _hosts(self) -> tuple[str, ...]:
        return self.spec.hosts[: self.spec.nodes]

    @property
    def _python(self) -> str:
        return self.spec.python or "python3"

    @property
    def _options(self) -> list[str]:
        """The spec's options, with the files after -F and -i found as the spec's other paths are."""
        return [
            str(self.folder / os.path.expanduser(word)) if flag in ("-F", "-i") and word != "none" else word  # noqa: PTH111
            for flag, word in pairwise(("", *self.spec.options))
        ]

    def check(self, *, detach: bool = False) -> None:
        if detach:
            raise InputError(
                "--detach leaves a job to run on Slurm or Kubernetes, and the cluster is ssh. Use nohup instead."
            )
        self._probe_all(self._hosts)

    @contextmanager
    def lease(self, progress: Progress = QUIET) -> Iterator[Lease]:
        if trusting := [host for host in self._hosts if self._accepts_any_key(host)]:
            progress.say(f"Your ssh settings accept unknown host keys without asking, for {first_few(trusting)}.")
        coordinator = _reachable(self._probe_all(self._hosts[:1])[0]) if len(self._hosts) > 1 else "127.0.0.1"
        yield Lease(self._hosts, coordinator, deadline=math.inf, scratch=self.spec.scratch)

    def agent_commands(self, lease: Lease, agent: Path) -> list[list[str]]:
        return [
            self._ssh(host, self._python, *receiving_arguments(node, host)) for node, host in enumerate(lease.hosts)
        ]

    def agents(self, lease: Lease, agent: Path, image: str | None) -> AbstractContextManager[Allocation]:
        return piped_agents(self.agent_commands(lease, agent), send=agent)

    def _ssh(self, host: str, *argv: str) -> list[str]:
        return ["ssh", *self._options, *_OPTIONS, "--", host, f"exec {shlex.join(argv)}"]

    def _accepts_any_key(self, host: str) -> bool:
        """Tell whether the user's configuration has turned off the check of a new host's key."""
        argv = ["ssh", "-G", *self._options, "--", host]
        settings = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        return bool(re.search(r"^stricthostkeychecking (false|no|off|accept-new)$", settings.stdout, re.M))

    def _probe_all(self, hosts: Sequence[str]) -> list[list[str]]:
        """Return each host's addresses. Raises InputError, with each cause once, unless all can run an agent."""
        if not shutil.which("ssh"):
            raise InputError("This needs OpenSSH's client, and ssh is not on PATH. Install it.")
        with ThreadPoolExecutor(STARTING_AT_ONCE) as pool:
            probes = {host: pool.submit(self._probe, host) for host in hosts}
        failures: dict[str, dict[str, _HostFailed]] = {}
        for host, probe in probes.items():
            if isinstance(failure := probe.exception(), _HostFailed):
                failures.setdefault(failure.cause, {})[host] = failure
        if failures:
            raise InputError("\n".join(self._describe(each) for each in failures.values()))
        return [probe.result() for probe in probes.values()]

    def _describe(self, failures: dict[str, _HostFailed]) -> str:
        host, first = next(iter(failures.items()))
        remedy = first.remedy.format(login=shlex.join(["ssh", *self._options, host]))
        return f"Cannot use {', '.join(failures)}: {first.cause} ({first.words}). {remedy}"

    def _probe(self, host: str) -> list[str]:
        # Files, not pipes: a connection that ControlPersist keeps open would hold a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                code = subprocess.run(
                    self._ssh(host, "sh", "-c", _PROBE, self._python),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=_ANSWER_SECONDS,
                    start_new_session=True,
                ).returncode
            except subprocess.TimeoutExpired:
                raise _HostFailed(_REFUSALS[-1][1], f"no answer in {_ANSWER_SECONDS} s", _REFUSALS[-1][2]) from None
            output.seek(0)
            said = output.read()
        words = "; ".join(line.strip().rstrip(".") for line in said.strip().splitlines()[-2:]) or f"exit code {code}"
        if code == _SSH_FAILED:
            cause, remedy = next((cause, remedy) for sign, cause, remedy in _REFUSALS if re.search(sign, said))
            raise _HostFailed(cause, words, remedy)
        remedy = "Install Python 3.10 or newer there, or give its path as cluster.python."
        if not (answer := re.search(rf"{_MARK} (\d+)\.(\d+)\S*(.*)", said)):
            raise _HostFailed(f"{self._python} {'is missing' if code == _NOT_FOUND else 'does not run'}", words, remedy)
        if (int(answer[1]), int(answer[2])) < (3, 10):
            raise _HostFailed(f"{self._python} is too old", f"it is Python {answer[1]}.{answer[2]}", remedy)
        return answer[3].split()


def _reachable(addresses: Sequence[str]) -> str:
    """Choose the address at which the other hosts call the first. Its name may be an alias that only ssh knows."""
    for text in addresses:
        with suppress(ValueError):
            if not ipaddress.IPv4Address(text).is_loopback:
                return text
    return "127.0.0.1"
