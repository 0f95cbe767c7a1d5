"""This machine as a cluster: each node is an agent of its own."""

import math
import os
import socket
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from paceline.clusters.base import Allocation, Lease
from paceline.clusters.pipes import piped_agents
from paceline.records.errors import InputError
from paceline.records.progress import QUIET, Progress


@dataclass(frozen=True)
class LocalCluster:
    nodes: int = 1

    scheduler = None
    remote = False
    needs_job = False

    def check(self, *, detach: bool = False) -> None:
        if detach:
            raise InputError(
                "--detach leaves a job to run on Slurm or Kubernetes, and the cluster is local. Use nohup instead."
            )

    def lease(self, progress: Progress = QUIET) -> AbstractContextManager[Lease]:
        # This machine may be a node of the user's own job, and then goes by Slurm's name for it.
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        return nullcontext(Lease(hosts=(host,) * self.nodes, coordinator_host="127.0.0.1", deadline=math.inf))

    def agent_commands(self, lease: Lease, agent: Path) -> list[list[str]]:
        python = (sys.executable, "-I", "-S", "-B")
        return [[*python, str(agent), str(node), host] for node, host in enumerate(lease.hosts)]

    def agents(self, lease: Lease, agent: Path, image: str | None) -> AbstractContextManager[Allocation]:
        return piped_agents(self.agent_commands(lease, agent))
