"""Joins one node's agent to the streams that srun shares among all nodes: `python3 relay.py AGENT HOSTS`.

srun gives every task all of its input, and cuts and interleaves output lines of more than 1,024 bytes. So an input
line is `NODE COMMAND`, compressed since every node must receive it, and an output line is `@NODE KIND TEXT`.
This file runs on the nodes, with the standard library alone.
"""

import base64
import os
import resource
import signal
import subprocess
import sys
import threading
import zlib
from contextlib import suppress
from typing import IO

# Part of an event, its last part, and the agent's exit code.
PART, LAST, EXIT = b"+", b".", b"!"
_PART_BYTES = 1000


def pack(node: int, command: bytes) -> bytes:
    return b"%d %s\n" % (node, base64.b64encode(zlib.compress(command, 1)))


def _forward(node: int, agent_input: IO[bytes]) -> None:
    address = b"%d " % node
    with suppress(BrokenPipeError, ValueError, zlib.error), agent_input, open(0, "rb") as lines:
        for line in lines:
            if line.startswith(address):
                agent_input.write(zlib.decompress(base64.b64decode(line[len(address) :])) + b"\n")
                agent_input.flush()


def _write(node: int, kind: bytes, text: bytes) -> None:
    with suppress(OSError):  # srun is gone, and the end of input follows.
        os.write(1, b"@%d %s %s\n" % (node, kind, text))


def main(agent: str, hosts: str) -> None:
    # Slurm's name for a node is the one that excludes it.
    host = os.environ["SLURMD_NODENAME"]
    node = hosts.split(",").index(host)
    # Slurm hands down the login node's soft limit, which is seldom enough for RDMA.
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-B", agent, str(node), host], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert process.stdin
    assert process.stdout
    # Once this process ends Slurm kills the rest, so it waits for the agent to remove its containers.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: process.terminate())
    threading.Thread(target=_forward, args=(node, process.stdin), daemon=True).start()
    for line in process.stdout:
        if line.endswith(b"\n"):
            for start in range(0, len(line), _PART_BYTES):
                part = line[start : start + _PART_BYTES]
                _write(node, LAST if part.endswith(b"\n") else PART, part.rstrip(b"\n"))
    _write(node, EXIT, b"%d" % process.wait())


if __name__ == "__main__":
    main(*sys.argv[1:])
