"""Between steps 2 and 3, for a run that must queue: submits it as a job, and is the controller inside that job."""

import json
import os
import re
import secrets
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

from paceline.clusters.base import Scheduler
from paceline.clusters.registry import scheduler_of
from paceline.clusters.timetable import timetable_of
from paceline.experiments.execute import Resubmitted, execute
from paceline.experiments.prepare import Experiment, PreparedWorkload
from paceline.experiments.publish import publish_aborted
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError, describe_error
from paceline.records.progress import Progress
from paceline.records.result import Result
from paceline.records.run import Job
from paceline.records.stack import PreparedStack
from paceline.spec.load import load_resolved
from paceline.stacks.images.shipping import pull_command, save_archive
from paceline.stacks.images.tools import ENGINES
from paceline.store.folder import RunFolder
from paceline.store.lock import lock_folder

# The stacks travel ready-made, so that no tag can move while the job waits and no node needs the network. They
# travel by environment, like the secrets, because an image's own variables are never stored.
_STACKS = "PACELINE_STACKS_{}"


def submit(experiment: Experiment, say: Say) -> Job:
    """Submit a job that runs `control` on this experiment's folder."""
    spec, folder = experiment.spec, experiment.folder
    experiment = experiment._replace(workloads=[_with_archives(each, folder, say) for each in experiment.workloads])
    subject = "suite" if folder.members() else re.sub(r"[^A-Za-z0-9.-]+", "-", spec.workload.name)[:40]
    ends = datetime.now(UTC) + timedelta(seconds=spec.gate.budget)
    job = Job(name=f"paceline-{subject}-{secrets.token_hex(4)}", user=os.getuid(), ends=ends)
    scheduler = scheduler_of(spec)
    try:
        job = _submit_job(experiment, job, scheduler)
    except InputError:
        raise
    except BaseException:  # The scheduler may have the job, though we never heard.
        scheduler.cancel(job)
        raise
    say(f"Submitted job {job.id}. It has {timetable_of(spec).describe()}.")
    return job


def control(folder: RunFolder, progress: Progress) -> Result:
    """Execute a submitted experiment. This is what its job runs, on its first node."""
    with lock_folder(folder, wait=True):
        if not (job := folder.job()):
            raise InputError(f"{folder.path} was not submitted as a job.")
        scheduler = scheduler_of(folder.spec())
        nodes = scheduler.own_nodes()
        progress.say(f"Job {job.id} has started on {nodes}.")
        experiment = _unpack_experiment(folder)
        resubmit = partial(_resubmit_without, experiment, job)
        try:
            return execute(experiment, progress, seconds=_seconds_left(job), replace_nodes=resubmit)
        except Resubmitted:
            raise
        except (PacelineError, OSError) as error:
            return publish_aborted(folder, "it could not run", [describe_error(error)])
        except SystemExit:
            # Nobody may be watching, so the result and its notifications are made in the scheduler's grace period.
            if not (folder.job() or job).cancelled:
                why = f"{scheduler.name} ended job {job.id} on {nodes}: it was preempted, cancelled or out of time."
                publish_aborted(folder, "the job was ended", [why])
            raise


def _with_archives(workload: PreparedWorkload, folder: RunFolder, say: Say) -> PreparedWorkload:
    """Save the images that no registry has into the run folder: the job runs where this machine's store is not."""
    stacks = dict(workload.stacks)
    for arm, stack in workload.stacks.items():
        if (image := stack.image) and image.runtime in ENGINES and not pull_command(image, workload.spec.cluster):
            say(f"Saving {image.name or image.reference} for the nodes.")
            folder.images.mkdir(exist_ok=True)
            image = image.model_copy(update={"archive": str(save_archive(image, folder.images))})
            stacks[arm] = stack.model_copy(update={"image": image})
    return workload._replace(stacks=stacks)


def _submit_job(experiment: Experiment, job: Job, scheduler: Scheduler) -> Job:
    folder = experiment.folder
    members = folder.members() or (folder,)
    env = {_STACKS.format(members.index(each.folder)): _pack_stacks(each) for each in experiment.workloads}
    argv = [sys.executable, "-P", "-m", "paceline", "control", str(folder.path)]
    job = job.model_copy(update={"id": scheduler.submit(argv, name=job.name, log=folder.job_log, env=env)})
    folder.save_job(job)
    return job


def _resubmit_without(experiment: Experiment, job: Job, hosts: Sequence[str]) -> list[str]:
    """Submit again without these nodes, in what is left of the budget, and raise Resubmitted. Or else say why not."""
    replaced = (*job.replaced, tuple(hosts))
    timetable = timetable_of(experiment.spec).cut_to(max(1, _seconds_left(job)))
    scheduler = scheduler_of(experiment.spec).excluding([host for bad in replaced for host in bad], timetable)
    if len(job.replaced) >= scheduler.max_replacements:
        allowed = f"cluster.replace_bad_nodes ({scheduler.max_replacements}) allows no new submission"
        return [f"{allowed}. To leave these nodes out, add --set 'cluster.exclude=[{', '.join(scheduler.excluded)}]'."]
    unfinished = experiment._replace(workloads=[each for each in experiment.workloads if not each.folder.has_result()])
    try:
        scheduler.check()
        job = _submit_job(unfinished, job.model_copy(update={"replaced": replaced}), scheduler)
    except PacelineError as error:
        return [f"No other nodes can be had. {str(error).splitlines()[0]}"]
    raise Resubmitted(f"Excluded {', '.join(hosts)} and submitted job {job.id} instead.")


def _seconds_left(job: Job) -> float:
    return (job.ends - datetime.now(UTC)).total_seconds()


def _pack_stacks(workload: PreparedWorkload) -> str:
    return json.dumps(
        {
            arm: stack.model_dump(mode="json")
            | {"activation": stack.activation, "inherited": stack.inherited if stack.image else {}}
            for arm, stack in workload.stacks.items()
        }
    )


def _unpack_experiment(folder: RunFolder) -> Experiment:
    """Rebuild the experiment from its folder and from the stacks in the job's environment."""
    members = folder.members() or (folder,)
    packed = {member: os.environ.pop(_STACKS.format(index), "") for index, member in enumerate(members)}
    workloads = []
    for member in filter(packed.get, members):
        stacks = {
            arm: PreparedStack.model_validate(stack if stack["image"] else stack | {"inherited": dict(os.environ)})
            for arm, stack in json.loads(packed[member]).items()
        }
        workloads.append(PreparedWorkload(load_resolved(member.manifest().spec).spec, stacks, member))
    if not workloads:
        raise PacelineError("The job did not get its environment. Does this site's sbatch override --export=ALL?")
    return Experiment(members[0].manifest().kind, folder, workloads)
