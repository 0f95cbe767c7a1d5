"""A Slurm cluster: the allocation that this process is in, or else a new one."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from paceline.clusters.base import Allocation, Lease
from paceline.clusters.slurm.queue import lease_of, surrounding_job
from paceline.clusters.slurm.request import allocate
from paceline.clusters.slurm.scheduler import SlurmScheduler
from paceline.clusters.slurm.step import srun_command, start_agents
from paceline.clusters.tasks import this_task
from paceline.clusters.timetable import Timetable
from paceline.records.errors import InputError
from paceline.records.progress import QUIET, Progress
from paceline.spec.cluster import SlurmSpec


class SlurmCluster:
    remote = True

    def __init__(self, spec: SlurmSpec, timetable: Timetable) -> None:
        self._spec, self._timetable = spec, timetable
        self.scheduler = SlurmScheduler(spec, timetable)

    @property
    def needs_job(self) -> bool:
        return not surrounding_job()

    def check(self, *, detach: bool = False) -> None:
        if not (job := surrounding_job()):
            self.scheduler.check()
        elif detach:
            raise InputError(
                "--detach leaves a new Slurm job to run, and this is already inside an allocation. "
                "Leave it out, or use nohup."
            )
        elif this_task():
            raise InputError("Paceline starts its own srun. Run it once, from the job's script or shell, without srun.")
        else:
            lease_of(job, self._spec)

    @contextmanager
    def lease(self, progress: Progress = QUIET) -> Iterator[Lease]:
        if job := surrounding_job():
            yield lease_of(job, self._spec)
        else:
            with allocate(self._spec, self._timetable, name=f"paceline-{secrets.token_hex(4)}") as job:
                yield lease_of(job, self._spec)

    def agents(self, lease: Lease, agent: Path, image: str | None) -> AbstractContextManager[Allocation]:
        return start_agents(lease, agent, python=self._spec.python or sys.executable, gpus=self._spec.gpus)

    def agent_commands(self, lease: Lease, agent: Path) -> list[list[str]]:
        # Without a job there is only the spec to say which GPUs it would hold.
        gres = [f"--gres=gpu:{self._spec.gpus}"] if self._spec.gpus else []
        return [srun_command(lease, agent, python=self._spec.python or sys.executable, gres=gres)]
