"""An experiment as a Slurm job: its submission, and the controller that runs inside it."""

import json
import os
import re
import secrets
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

from paceline.clusters.slurm.queue import cancel_jobs
from paceline.clusters.slurm.request import check_request, submit_job
from paceline.clusters.timetable import Timetable
from paceline.experiments.checks import timetable_of
from paceline.experiments.conduct import HandedOver, conduct, give_up
from paceline.experiments.experiment import Experiment, Part
from paceline.experiments.progress import Progress
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError
from paceline.records.result import Result
from paceline.records.run import Job
from paceline.records.stack import PreparedStack
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import load_resolved
from paceline.stacks.images.shipping import pull_command, save_archive
from paceline.stacks.images.tools import ENGINES
from paceline.store.folder import RunFolder
from paceline.store.lock import hold

# The stacks travel ready-made, so that no tag can move while the job waits and no node needs the network. They
# travel by environment, like the secrets, because an image's own variables are never stored.
_STACKS = "PACELINE_STACKS_{}"


def submit(experiment: Experiment, say: Say) -> Job:
    experiment = experiment._replace(parts=[_with_archives(part, experiment.folder, say) for part in experiment.parts])
    spec, folder = experiment.spec, experiment.folder
    subject = "suite" if folder.members() else re.sub(r"[^A-Za-z0-9.-]+", "-", spec.workload.name)[:40]
    ends = datetime.now(UTC) + timedelta(seconds=spec.gate.budget)
    job = Job(name=f"paceline-{subject}-{secrets.token_hex(4)}", user=os.getuid(), ends=ends)
    try:
        job = _submit(experiment, job, spec.cluster, timetable_of(spec))
    except InputError:
        raise
    except BaseException:  # Slurm may have the job, though we never heard.
        cancel_jobs(job.name, job.user)
        raise
    say(f"Submitted job {job.id}. It has {timetable_of(spec).describe()}.")
    return job


def control(folder: RunFolder, progress: Progress) -> Result:
    """What the job runs, on its first node."""
    with hold(folder, wait=True):
        if not (job := folder.job()):
            raise InputError(f"{folder.path} was not submitted as a job.")
        nodes = os.environ.get("SLURM_JOB_NODELIST")
        progress.say(f"Job {job.id} has started on {nodes}.")
        experiment = _unpack(folder)
        replace = partial(_replace, experiment, job)
        try:
            return conduct(experiment, progress, seconds=_seconds_left(job), replace=replace)
        except HandedOver:
            raise
        except (PacelineError, OSError) as error:
            return give_up(folder, "it could not run", [str(error)])
        except SystemExit:
            # Nobody may be watching, so the result and its notifications are made in Slurm's grace period.
            if not (folder.job() or job).cancelled:
                why = f"Slurm ended job {job.id} on {nodes}: it was preempted, cancelled or out of time."
                give_up(folder, "the job was ended", [why])
            raise


def _with_archives(part: Part, folder: RunFolder, say: Say) -> Part:
    """What no registry has must leave this machine's store now: the job runs elsewhere."""
    stacks = dict(part.stacks)
    for arm, stack in part.stacks.items():
        if (image := stack.image) and image.runtime in ENGINES and not pull_command(image, part.spec.cluster):
            say(f"Saving {image.name or image.reference} for the nodes.")
            folder.images.mkdir(exist_ok=True)
            image = image.model_copy(update={"archive": str(save_archive(image, folder.images))})
            stacks[arm] = stack.model_copy(update={"image": image})
    return part._replace(stacks=stacks)


def _submit(experiment: Experiment, job: Job, cluster: ClusterSpec, timetable: Timetable) -> Job:
    folder = experiment.folder
    members = folder.members() or (folder,)
    env = {_STACKS.format(members.index(part.folder)): _pack(part) for part in experiment.parts}
    argv = [sys.executable, "-P", "-m", "paceline", "control", str(folder.path)]
    job = job.model_copy(
        update={"id": submit_job(cluster, timetable, argv, name=job.name, log=folder.job_log, env=env)}
    )
    folder.save_job(job)
    return job


def _replace(experiment: Experiment, job: Job, hosts: Sequence[str]) -> list[str]:
    """Submit again without these nodes, in what is left of the budget, or say why not."""
    cluster = experiment.spec.cluster
    replaced = (*job.replaced, tuple(hosts))
    excluded = [*cluster.exclude, *(host for bad in replaced for host in bad)]
    if len(job.replaced) >= cluster.replace_bad_nodes:
        allowed = f"cluster.replace_bad_nodes ({cluster.replace_bad_nodes}) allows no new submission"
        return [f"{allowed}. To leave these nodes out, add --set 'cluster.exclude=[{', '.join(excluded)}]'."]
    left, planned = max(1, _seconds_left(job)), timetable_of(experiment.spec)
    timetable = Timetable(left, planned.set_aside and max(left - 60 * planned.minutes, 0))
    cluster = cluster.model_copy(update={"exclude": excluded})
    unfinished = [part for part in experiment.parts if not part.folder.has_result()]
    try:
        check_request(cluster, timetable)
        job = job.model_copy(update={"replaced": replaced})
        job = _submit(experiment._replace(parts=unfinished), job, cluster, timetable)
    except PacelineError as error:
        return [f"No other nodes can be had. {str(error).splitlines()[0]}"]
    raise HandedOver(f"Excluded {', '.join(hosts)} and submitted job {job.id} instead.")


def _seconds_left(job: Job) -> float:
    return (job.ends - datetime.now(UTC)).total_seconds()


def _pack(part: Part) -> str:
    return json.dumps(
        {
            arm: stack.model_dump(mode="json")
            | {"activation": stack.activation, "inherited": stack.inherited if stack.image else {}}
            for arm, stack in part.stacks.items()
        }
    )


def _unpack(folder: RunFolder) -> Experiment:
    members = folder.members() or (folder,)
    packed = {member: os.environ.pop(_STACKS.format(index), "") for index, member in enumerate(members)}
    parts = []
    for member in filter(packed.get, members):
        stacks = {
            arm: PreparedStack.model_validate(stack if stack["image"] else stack | {"inherited": dict(os.environ)})
            for arm, stack in json.loads(packed[member]).items()
        }
        parts.append(Part(load_resolved(member.manifest().spec).spec, stacks, member))
    if not parts:
        raise PacelineError("The job did not get its environment. Does this site's sbatch override --export=ALL?")
    return Experiment(members[0].manifest().kind, folder, parts)
