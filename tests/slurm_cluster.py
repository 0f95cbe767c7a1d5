"""A real Slurm on this machine. The head and the nodes n1 to n4 each have a host name and a network of their own.

    from slurm_cluster import slurm, slurm_daemons  # noqa: F401

It needs root. By hand, `python tests/slurm_cluster.py COMMAND...` runs a command on the head of a new cluster.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import fake_gpus
import pytest

NODES = ("n1", "n2", "n3", "n4")
# Where the nodes reach a server that was started on the head.
HEAD_ADDRESS = "10.77.0.254"
ADDRESSES = {"head": HEAD_ADDRESS} | {node: f"10.77.0.{node[1:]}" for node in NODES}

_CONFIG = """\
ClusterName=test
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/head.log
SlurmdLogFile={folder}/%n.log
TaskProlog={folder}/task-prolog
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=n[1-4] CPUs=8 RealMemory=4000 Gres=gpu:h100:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE
PartitionName=short Nodes=ALL MaxTime=10 MaxNodes=2
PartitionName=closed Nodes=ALL State=DOWN
"""
# `ip netns exec` would remount /sys and hide the cgroups.
_ENTER = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def _sh(*argv):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, f"{argv}: {done.stderr}"
    return done.stdout.strip()


def _hosts_file(own):
    """As on Debian and Ubuntu, a host knows its own name only as 127.0.1.1."""
    addresses = {"localhost": "127.0.0.1"} | ADDRESSES | {own: "127.0.1.1"}
    return "".join(f"{address} {host}\n" for host, address in addresses.items())


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self._daemons = {}

    def namespace(self, host):
        return f"{self.folder.name}-{host}"

    def on(self, host, *argv):
        """The command line that runs `argv` on a host."""
        enter = ["nsenter", f"--net=/run/netns/{self.namespace(host)}", "unshare", "--uts", "--mount"]
        enter += ["sh", "-c", _ENTER, host, self.folder / f"hosts-{host}", "env", "--default-signal=HUP"]
        enter.append(f"SLURM_CONF={self.folder}/slurm.conf")
        return list(map(str, [*enter, *argv]))

    def sh(self, *argv, host="head"):
        """Run a command that must succeed, and return its output."""
        return _sh(*self.on(host, *argv))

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

    def paceline_json(self, *args, **options):
        done = self.paceline(*args, "--json", **options)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def jobs(self):
        """The ids of those that wait for nodes or hold some."""
        return self.sh("squeue", "--noheader", "--format=%i").split()

    def processes(self, host):
        """Command lines by process id."""
        found = {}
        for pid in _sh("ip", "netns", "pids", self.namespace(host)).split():
            with suppress(OSError):
                found[int(pid)] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
        return found

    def set_env(self, node, **variables):
        """Give every task on a node these variables, such as a PATH or an image store of its own."""
        (self.folder / f"{node}.env").write_text("".join(f"export {key}={value}\n" for key, value in variables.items()))

    def show_gpus(self):
        """Give the nodes an nvidia-smi that shows a step the GPUs that Slurm gave it. JAX cannot use them."""
        fake_gpus.install(self.folder / "bin", [fake_gpus.H100] * 2)
        for node in NODES:
            self.set_env(node, PATH=f"{self.folder / 'bin'}:{os.environ['PATH']}")

    def throttle_command(self, node, rate="100mbit"):
        """The command line, good on any host, that slows a node's link or, given None, restores it."""
        change = ["replace", "dev", "eth0", "root", "tbf", "rate", rate, "burst", "32kb", "latency", "50ms"]
        tc = ["nsenter", f"--net=/run/netns/{self.namespace(node)}", shutil.which("tc"), "qdisc"]
        return [*tc, *(change if rate else ["del", "dev", "eth0", "root"])]

    def throttle(self, node, rate="100mbit"):
        subprocess.run(self.throttle_command(node, rate), check=bool(rate), capture_output=True)

    def set_link(self, node, state):
        """`state` is up or down."""
        _sh("ip", "-n", self.namespace("head"), "link", "set", node, state)

    def kill_slurmd(self, node, *, noticed=True):
        """Its tasks live on. Slurm notices after SlurmdTimeout, five minutes, and `noticed` skips that wait."""
        daemon = self._daemons.pop(node)
        daemon.kill()
        daemon.wait()
        if noticed:
            self.sh("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=Not responding")

    def reset(self):
        """Back to four idle, healthy nodes."""
        for node in NODES:
            (self.folder / f"{node}.env").unlink(missing_ok=True)
            self.set_link(node, "up")
            self.throttle(node, None)
        if jobs := self.jobs():
            self.sh("scancel", *jobs)
        for node in set(NODES) - self._daemons.keys():
            self._kill_all(node)
            self._serve(node, "slurmd", "-D", "-c", "-N", node)
        eventually(self._all_idle)

    def _all_idle(self):
        if unwell := self.sh("sinfo", "--noheader", "--states=down,drain", "--partition=main", "--format=%N"):
            subprocess.run(self.on("head", "scontrol", "update", f"NodeName={unwell}", "State=RESUME"), check=False)
        return self.sh("sinfo", "--noheader", "--partition=main", "--format=%D %t") == "4 idle"

    def _serve(self, host, *argv, name=None):
        quiet = subprocess.DEVNULL
        self._daemons[name or host] = subprocess.Popen(
            self.on(host, *argv), stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )

    def _kill_all(self, host):
        for pid in self.processes(host):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _connect(self):
        head = ("ip", "-n", self.namespace("head"))
        for host, address in ADDRESSES.items():
            own = ("ip", "-n", self.namespace(host))
            _sh("ip", "netns", "add", self.namespace(host))
            if host == "head":
                _sh(*head, "link", "add", "eth0", "type", "bridge")
            else:
                _sh(*head, "link", "add", host, "type", "veth", "peer", "name", "eth0", "netns", self.namespace(host))
                _sh(*head, "link", "set", host, "master", "eth0", "up")
            _sh(*own, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("eth0", "lo"):
                _sh(*own, "link", "set", link, "up")

    def up(self):
        folder = self.folder
        files = {
            **{f"hosts-{host}": _hosts_file(host) for host in ADDRESSES},
            "slurm.conf": _CONFIG.format(folder=folder, head=HEAD_ADDRESS),
            "gres.conf": f"Name=gpu Type=h100 File={folder}/gpu[0-1]\n",
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "task-prolog": f'#!/bin/sh\n/bin/cat "{folder}/$SLURMD_NODENAME.env" 2>/dev/null\nexit 0\n',
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        for path in (folder, folder / "task-prolog"):
            path.chmod(0o755)
        for gpu in ("gpu0", "gpu1"):
            _sh("mknod", folder / gpu, "c", 1, 3)
        self._connect()
        _sh("mungekey", "--create", f"--keyfile={folder}/munge.key")
        paths = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._serve("head", "munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *paths, name="munge")
        eventually((folder / "munge.sock").exists)
        self._serve("head", "slurmctld", "-D", "-c")
        eventually(lambda: ":1AA1 " in self.sh("cat", "/proc/net/tcp"))  # It listens on 6817.
        self.reset()

    def down(self):
        for host in ADDRESSES:
            if Path("/run/netns", self.namespace(host)).exists():
                self._kill_all(host)
                _sh("ip", "netns", "delete", self.namespace(host))
        for daemon in self._daemons.values():
            daemon.wait()


@contextmanager
def running_slurm():
    # In /tmp itself, because the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Slurm(Path(folder))
        try:
            cluster.up()
            yield cluster
        finally:
            cluster.down()


@pytest.fixture(scope="session")
def slurm_daemons():
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_daemons):
    yield slurm_daemons
    slurm_daemons.reset()


if __name__ == "__main__":
    with running_slurm() as started:
        sys.exit(subprocess.run(started.on("head", *sys.argv[1:])).returncode)
