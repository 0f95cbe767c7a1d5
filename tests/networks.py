"""A head and some nodes on this machine, each with a host name and a network of its own. It needs root."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

# `ip netns exec` would remount /sys and hide the cgroups.
_ENTER = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def run(*argv, stdin=""):
    """Run a command that must succeed, and return its output."""
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, input=stdin)
    assert done.returncode == 0, f"{argv}: {done.stderr}"
    return done.stdout.strip()


class Network:
    """What the test clusters share. `variables` are given to every command on their hosts."""

    def __init__(self, folder, *, subnet, nodes, variables=None):
        self.folder, self.subnet, self.variables = folder, subnet, variables or {}
        self.nodes = tuple(f"n{number}" for number in range(1, nodes + 1))
        self.addresses = {"head": f"{subnet}.254"} | {node: f"{subnet}.{node[1:]}" for node in self.nodes}

    def namespace(self, host):
        return f"{self.folder.name}-{host}"

    def on(self, host, *argv):
        """The command line that runs `argv` on a host."""
        enter = ["nsenter", f"--net=/run/netns/{self.namespace(host)}", "unshare", "--uts", "--mount"]
        enter += ["sh", "-c", _ENTER, host, self.folder / "hosts", "env", "--default-signal=HUP"]
        return list(map(str, [*enter, *(f"{name}={value}" for name, value in self.variables.items()), *argv]))

    def sh(self, *argv, host="head", stdin=""):
        return run(*self.on(host, *argv), stdin=stdin)

    def start(self, *args, cwd=None, env=None):
        """Start `paceline ARGS` on the head. The process is Paceline itself, so signals reach it."""
        argv = self.on("head", sys.executable, "-m", "paceline", *args)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, cwd=cwd, env=os.environ | (env or {}), text=True, **pipes)

    def paceline(self, *args, timeout=600, **options):
        process = self.start(*args, **options)
        stdout, stderr = process.communicate(timeout=timeout)
        assert "internal error" not in stderr, stderr
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def paceline_json(self, command, *args, **options):
        done = self.paceline(command, "--json", *args, **options)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def processes(self, host):
        """Command lines by process id."""
        found = {}
        for pid in run("ip", "netns", "pids", self.namespace(host)).split():
            with suppress(OSError):
                found[int(pid)] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
        return found

    def kill_all(self, host):
        for pid in self.processes(host):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def set_link(self, node, state):
        """`state` is up or down."""
        run("ip", "-n", self.namespace("head"), "link", "set", node, state)

    @contextmanager
    def throttled(self, node, rate, *, to=None):
        """Hold what a node sends to other nodes, or only `to` one, to a rate such as 100mbit."""
        tc = ("tc", "-n", self.namespace(node))
        run(*tc, "qdisc", "add", "dev", "eth0", "root", "handle", "1:", "htb")
        try:
            run(*tc, "class", "add", "dev", "eth0", "parent", "1:", "classid", "1:1", "htb", "rate", rate)
            for other in [to] if to else self.nodes:
                match = ("u32", "match", "ip", "dst", self.addresses[other], "flowid", "1:1")
                run(*tc, "filter", "add", "dev", "eth0", "parent", "1:", "protocol", "ip", *match)
            yield
        finally:
            run(*tc, "qdisc", "delete", "dev", "eth0", "root")

    def connect(self, *, names=True):
        """Join the hosts by a bridge. Without `names`, none of them can resolve another."""
        known = "".join(f"{address} {host}\n" for host, address in self.addresses.items())
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + (known if names else ""))
        head = ("ip", "-n", self.namespace("head"))
        for host, address in self.addresses.items():
            own = ("ip", "-n", self.namespace(host))
            run("ip", "netns", "add", self.namespace(host))
            if host == "head":
                run(*head, "link", "add", "eth0", "type", "bridge")
            else:
                run(*head, "link", "add", host, "type", "veth", "peer", "name", "eth0", "netns", self.namespace(host))
                run(*head, "link", "set", host, "master", "eth0", "up")
            run(*own, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("eth0", "lo"):
                run(*own, "link", "set", link, "up")

    def disconnect(self):
        for host in self.addresses:
            if Path("/run/netns", self.namespace(host)).exists():
                self.kill_all(host)
                run("ip", "netns", "delete", self.namespace(host))
