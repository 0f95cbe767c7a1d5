"""Slurm as a scheduler: sbatch, squeue and scancel behind the `Scheduler` interface."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from paceline.clusters.base import JobState
from paceline.clusters.slurm.queue import QueuedJob, await_end, cancel_jobs, list_jobs
from paceline.clusters.slurm.request import check_request, request_options, submit_job
from paceline.clusters.timetable import Timetable
from paceline.records.run import Job
from paceline.spec.cluster import SlurmSpec

_EXPLANATIONS = {
    "DEADLINE": "It was still queued when the budget's share for the queue ran out. "
    "Set cluster.queue_wait, and raise gate.budget by as much.",
    "PREEMPTED": "It was preempted.",
    "TIMEOUT": "It reached its time limit.",
}


class SlurmScheduler:
    name = "Slurm"

    def __init__(self, spec: SlurmSpec, timetable: Timetable) -> None:
        self._spec, self._timetable = spec, timetable
        self.excluded: Sequence[str] = spec.exclude
        self.max_replacements = spec.replace_bad_nodes

    def request(self) -> list[str]:
        return request_options(self._spec, self._timetable)

    def check(self) -> None:
        check_request(self._spec, self._timetable)

    def submit(self, argv: Sequence[str], *, name: str, log: Path, env: Mapping[str, str]) -> str:
        return submit_job(self._spec, self._timetable, argv, name=name, log=log, env=env)

    def state(self, job: Job) -> JobState | None:
        return _state_of_latest(list_jobs(job.name, job.user))

    def await_end(self, job: Job) -> JobState | None:
        return _state_of_latest(await_end(job.name, job.user))

    def cancel(self, job: Job) -> None:
        cancel_jobs(job.name, job.user)

    def excluding(self, hosts: Sequence[str], timetable: Timetable) -> "SlurmScheduler":
        return SlurmScheduler(self._spec.model_copy(update={"exclude": (*self.excluded, *hosts)}), timetable)

    def own_nodes(self) -> str:
        return os.environ.get("SLURM_JOB_NODELIST", "unknown nodes")


def _state_of_latest(jobs: Sequence[QueuedJob]) -> JobState | None:
    if not jobs:
        return None
    job = max(jobs, key=lambda each: (each.active, int(each.id)))
    if job.lost_its_controller:
        why = f"Node {job.batch_host}, which ran its controller, failed."
        return JobState(job.id, "ended" if job.ended else "ending", "NODE_FAIL", why, lost_host=job.batch_host)
    if job.state == "PENDING":
        return JobState(job.id, "queued", "waiting for Slurm" if job.reason == "None" else f"waiting ({job.reason})")
    if job.active:
        return JobState(job.id, "running", f"on {job.nodes}")
    if not job.ended:
        return JobState(job.id, "ending", job.state)
    if job.state == "FAILED":
        return JobState(job.id, "ended", job.state, f"Slurm's reason is {job.reason}.", failed=True)
    return JobState(job.id, "ended", job.state, _EXPLANATIONS.get(job.state, ""))
