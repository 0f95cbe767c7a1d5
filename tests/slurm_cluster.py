"""A real Slurm on this machine. The head and the nodes n1 to n4 each have a host name and a network of their own.

    from slurm_cluster import slurm, slurm_daemons  # noqa: F401

It needs root. By hand, `python tests/slurm_cluster.py COMMAND...` runs a command on the head of a new cluster.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import fake_gpus
import pytest
from networks import Network, eventually, run

NODES = ("n1", "n2", "n3", "n4")
# Where the nodes reach a server that was started on the head.
HEAD_ADDRESS = "10.77.0.254"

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


class Slurm(Network):
    def __init__(self, folder):
        super().__init__(folder, subnet="10.77.0", nodes=len(NODES), variables={"SLURM_CONF": folder / "slurm.conf"})
        self._daemons = {}

    def on(self, host, *argv):
        shared = str(self.folder / "hosts")
        return [f"{shared}-{host}" if word == shared else word for word in super().on(host, *argv)]

    def _hosts_file(self, own):
        """As on Debian and Ubuntu, a host knows its own name only as 127.0.1.1."""
        addresses = {"localhost": "127.0.0.1"} | self.addresses | {own: "127.0.1.1"}
        return "".join(f"{address} {host}\n" for host, address in addresses.items())

    def jobs(self):
        """The ids of those that wait for nodes or hold some."""
        return self.sh("squeue", "--noheader", "--format=%i").split()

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
        stopped = set(NODES) - self._daemons.keys()
        for node in stopped:
            self.kill_all(node)
            self._serve(node, "slurmd", "-D", "-c", "-N", node)
        eventually(self._all_idle)
        if stopped:
            # Slurm 22.05 may go on counting a node as busy that a job has lost, until it recounts.
            self.sh("scontrol", "reconfigure")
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

    def up(self):
        folder = self.folder
        files = {
            **{f"hosts-{host}": self._hosts_file(host) for host in self.addresses},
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
            run("mknod", folder / gpu, "c", 1, 3)
        self.connect()
        run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        paths = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._serve("head", "munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *paths, name="munge")
        eventually((folder / "munge.sock").exists)
        self._serve("head", "slurmctld", "-D", "-c")
        eventually(lambda: ":1AA1 " in self.sh("cat", "/proc/net/tcp"))  # It listens on 6817.
        self.reset()

    def down(self):
        self.disconnect()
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
