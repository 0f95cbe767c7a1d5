"""Hosts with a real sshd on this machine. Each has a network, a home, /tmp and /var/tmp of its own.

    from ssh_hosts import ssh, ssh_daemons  # noqa: F401

They see neither the project nor the tests' Python, and the head knows them as n1, n2... only through `ssh.options`.
It needs root. By hand, `python tests/ssh_hosts.py COMMAND...` runs a command on the head of two new hosts, with
ssh's configuration file in $SSH_CONFIG.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from networks import Network, eventually, run
from support import ROOT

_SSHD = """\
HostKey /root/host_key
AuthorizedKeysFile /root/user_key.pub
PidFile none
UsePAM no
StrictModes no
Subsystem sftp internal-sftp
SetEnv JAX_DISABLE_MOST_OPTIMIZATIONS=1 {variables}
"""
# What is hidden stays in /run/machine, for `share`.
_BOOT = """
set -e
mount -t tmpfs tmpfs /run
mkdir /run/sshd /run/machine
mount --rbind / /run/machine
for hidden; do mount -t tmpfs tmpfs "$hidden" 2>/dev/null || true; done
for own in /root /var/tmp /tmp; do mount --bind "/run/machine$0$own" "$own"; done
cd /
exec /usr/sbin/sshd -D -f /root/sshd_config
"""


class SshHosts(Network):
    def __init__(self, folder, count, env):
        super().__init__(folder, subnet="10.76.0", nodes=count)
        self.options = ["-F", str(folder / "ssh_config")]
        self._env, self._daemons, self._shared = env, {}, []

    def section(self, **keys):
        """A spec's `cluster`."""
        return {"kind": "ssh", "hosts": list(self.nodes), "options": self.options} | keys

    def path(self, host, path):
        """Where a host's file in /root, /tmp or /var/tmp is on this machine."""
        return Path(f"{self.folder / host}{path}")

    def inside(self, host, *argv):
        return run("nsenter", f"--target={self._daemons[host].pid}", "--mount", "--net", "--uts", *argv)

    def share(self, *paths):
        """Let the hosts see these folders of this machine, as a shared file system would."""
        for path in paths:
            self._shared.append(path)
            for host in self.nodes:
                self.inside(host, "mount", "--mkdir", "--bind", "-o", "ro", f"/run/machine{path}", path)

    def share_python(self):
        self.share(*{sys.prefix, sys.base_prefix, ROOT / "src"} - {"/usr", "/usr/local"})

    def jobs(self):
        return []

    def reset(self):
        for host in self.nodes:
            self.set_link(host, "up")
            for path in self._shared:
                self.inside(host, "umount", "--lazy", path)
        self._shared = []

    def up(self):
        folder = self.folder
        self.connect(names=False)
        for key in ("host_key", "user_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text(f"{self.subnet}.* {(folder / 'host_key.pub').read_text()}")
        (folder / "ssh_config").write_text(
            "".join(f"Host {host}\n  HostName {self.addresses[host]}\n" for host in self.nodes)
            + f"Host *\n  IdentityFile {folder}/user_key\n  IdentityAgent none\n"
            + f"  UserKnownHostsFile {folder}/known_hosts\n  GlobalKnownHostsFile /dev/null\n"
            # The default takes a tenth of a second of a core for each connection.
            + "  KexAlgorithms curve25519-sha256\n"
        )
        for host in self.nodes:
            for own in ("/root", "/tmp", "/var/tmp"):
                self.path(host, own).mkdir(parents=True)
            for key in ("host_key", "user_key.pub"):
                shutil.copy(folder / key, self.path(host, "/root"))
            variables = " ".join(f"{name}={value}" for name, value in self._env.items())
            self.path(host, "/root/sshd_config").write_text(_SSHD.format(variables=variables))
            argv = self.on(host, "sh", "-c", _BOOT, folder / host, ROOT, sys.prefix)
            self._daemons[host] = subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True)
        for host, daemon in self._daemons.items():
            table = Path(f"/proc/{daemon.pid}/net/tcp")
            eventually(lambda: "sshd" in self.processes(host).get(daemon.pid, "")[:5] and ":0016 " in table.read_text())  # noqa: B023

    def down(self):
        self.disconnect()
        for daemon in self._daemons.values():
            daemon.wait()


@contextmanager
def running_hosts(count=2, *, env=None):
    with tempfile.TemporaryDirectory(prefix="ssh-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        hosts = SshHosts(Path(folder), count, env or {})
        try:
            hosts.up()
            yield hosts
        finally:
            hosts.down()


@pytest.fixture(scope="session")
def ssh_daemons():
    with running_hosts() as hosts:
        yield hosts


@pytest.fixture
def ssh(ssh_daemons):
    yield ssh_daemons
    ssh_daemons.reset()


if __name__ == "__main__":
    with running_hosts() as started:
        env = os.environ | {"SSH_CONFIG": started.options[1]}
        sys.exit(subprocess.run(started.on("head", *sys.argv[1:]), env=env).returncode)
