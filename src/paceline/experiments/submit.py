"""Between steps 2 and 3, for a run that must queue: submits it as a job, and is that job's controller."""

import json
import os
import re
import secrets
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from paceline.clusters.base import BatchScheduler, NodeScheduler, Scheduler
from paceline.clusters.registry import scheduler_of
from paceline.clusters.timetable import timetable_of
from paceline.experiments.execute import execute
from paceline.experiments.leased.replacing import Resubmitted, launches_cut_short, suspect_candidate
from paceline.experiments.local_controller import Cancelled, logged, start_detached, stopping_if_cancelled
from paceline.experiments.prepare import Experiment, PreparedWorkload
from paceline.experiments.publish import publish_aborted, publish_interrupted
from paceline.launch.commands import save_request
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError, describe_error
from paceline.records.progress import QUIET, Progress
from paceline.records.result import Result
from paceline.records.run import Job
from paceline.records.stack import PreparedStack
from paceline.spec.load import load_resolved
from paceline.spec.model import Spec
from paceline.stacks.images.shipping import pull_command, save_archive
from paceline.stacks.images.tools import ENGINES
from paceline.stacks.on_nodes.start import with_pod_images
from paceline.store.folder import RunFolder
from paceline.store.lock import lock_controller, lock_folder

# The stacks travel ready-made, so that no tag can move while the job waits and no node needs the network. They
# travel by environment, like the secrets, because an image's own variables are never stored.
_STACKS = "PACELINE_STACKS_{}"


def submit(experiment: Experiment, say: Say) -> Job:
    """Submit a job, and leave this experiment's folder to a process that runs `control`."""
    scheduler = scheduler_of(with_pod_images(experiment.spec))
    job = _new_job(experiment, scheduler)
    try:
        job = _submit_job(experiment, job, scheduler, say)
    except InputError:
        raise
    except BaseException:  # The scheduler may have the job, though we never heard.
        scheduler.cancel(job)
        raise
    say(f"Submitted job {job.id}. It has {timetable_of(experiment.spec).describe()}.")
    return job


def control(folder: RunFolder, progress: Progress) -> Result:
    """Execute a submitted experiment: on its job's first node, or in a process that was left on this machine."""
    with lock_folder(folder, wait=True):
        if not (job := folder.job()):
            raise InputError(f"{folder.path} was not submitted as a job.")
        experiment = _unpack_experiment(folder)
        scheduler = scheduler_of(with_pod_images(experiment.spec))
        ending = f"A signal ended the controller of job {job.id}, on {socket.gethostname()}."
        try:
            if isinstance(scheduler, NodeScheduler):
                return _lease_and_execute(experiment, job, scheduler, progress)
            assert isinstance(scheduler, BatchScheduler)
            nodes = scheduler.own_nodes()
            ending = f"{scheduler.name} ended job {job.id} on {nodes}: it was preempted, cancelled or out of time."
            progress.say(f"Job {job.id} has started on {nodes}.")
            replace = partial(_replace_own_nodes, experiment, job, scheduler, progress.say)
            return execute(experiment, progress, seconds=_seconds_left(job), replace_nodes=replace)
        except Resubmitted:
            raise
        except (PacelineError, OSError) as error:
            return publish_aborted(folder, "it could not run", [describe_error(error)])
        except SystemExit:
            # Nobody may be watching, so the result and its notifications are made in the scheduler's grace period.
            if not (folder.job() or job).cancelled:
                publish_aborted(folder, "the job was ended", [ending])
            raise


def control_here(experiment: Experiment, scheduler: NodeScheduler, progress: Progress) -> Result:
    """Execute an experiment in this process, on the nodes of a job that other commands can find and cancel."""
    folder, job = experiment.folder, _new_job(experiment, scheduler)
    with lock_controller(folder):
        try:
            folder.save_job(job)
            save_request(folder, scheduler.name, scheduler.request())
            return _lease_and_execute(experiment, job, scheduler, logged(folder, progress))
        except Cancelled:
            return publish_aborted(folder, "the job was cancelled", [f"Job {job.id} was ended by `paceline cancel`."])
        except InputError as error:
            logged(folder, QUIET).say(f"error: {error}")
            raise
        except (PacelineError, OSError) as error:
            return publish_aborted(folder, "it could not run", [describe_error(error)])
        finally:
            folder.clear_frozen()


def _lease_and_execute(experiment: Experiment, job: Job, scheduler: NodeScheduler, progress: Progress) -> Result:
    folder = experiment.folder
    progress.say(f"Job {job.id} waits for its nodes.")
    try:
        with stopping_if_cancelled(folder), scheduler.lease(job, progress) as lease:
            progress.say(f"Job {job.id} has started on {', '.join(lease.hosts)}.")
            return execute(experiment, progress, seconds=_seconds_left(job), lease=lease)
    except BaseException:
        if not folder.junit.exists():  # It never had its nodes.
            publish_interrupted(folder)
        raise


def _new_job(experiment: Experiment, scheduler: Scheduler) -> Job:
    """Describe a job, under a unique name that is also a DNS label with room to spare."""
    spec = experiment.spec
    subject = re.sub(r"[^a-z0-9]+", "-", spec.workload.name.lower())[:32]
    if experiment.folder.members():
        subject = "matrix" if spec.point else "suite"
    name, ends = f"paceline-{subject}-{secrets.token_hex(4)}", datetime.now(UTC) + timedelta(seconds=spec.gate.budget)
    if isinstance(scheduler, NodeScheduler):
        return Job(name=name, user=os.getuid(), ends=ends, id=name, place=scheduler.place())
    return Job(name=name, user=os.getuid(), ends=ends)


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


def _submit_job(experiment: Experiment, job: Job, scheduler: Scheduler, say: Say) -> Job:
    folder = experiment.folder
    argv = [sys.executable, "-P", "-m", "paceline", "control", str(folder.path)]
    save_request(folder, scheduler.name, scheduler.request())
    if not isinstance(scheduler, BatchScheduler):
        start_detached(folder, job, argv, _pack_stacks(folder, experiment.workloads))
        return job
    env = _pack_stacks(folder, [_with_archives(each, folder, say) for each in experiment.workloads])
    job = job.model_copy(update={"id": scheduler.submit(argv, name=job.name, log=folder.job_log, env=env)})
    folder.save_job(job)
    return job


def _replace_own_nodes(
    experiment: Experiment, job: Job, scheduler: BatchScheduler, say: Say, hosts: Sequence[str]
) -> list[str]:
    """Resubmit from inside the job, unless the job itself is being ended, which also looks like the loss of a node."""
    with suppress(PacelineError):  # Submitting will say so, if the scheduler cannot be reached.
        state = scheduler.state(job)
        if (experiment.folder.job() or job).cancelled or (state and not state.active and not state.lost_host):
            return []
    return resubmit_without(experiment.folder, job, hosts, lambda: experiment, say)


def resubmit_without(
    folder: RunFolder, job: Job, hosts: Sequence[str], prepared: Callable[[], Experiment], say: Say
) -> list[str]:
    """Submit again without these nodes, in what is left of the budget, and raise Resubmitted. Or else say why not."""
    spec, replaced = folder.spec(), (*job.replaced, tuple(hosts))
    bad, timetable = [host for each in replaced for host in each], timetable_of(spec)
    left = timetable.cut_to(max(1, _seconds_left(job)))
    scheduler = _batch_scheduler(spec).excluding(bad, left)
    by_hand = f"To leave these nodes out, add --set 'cluster.exclude=[{', '.join(scheduler.excluded)}]'."
    cut_short = launches_cut_short(folder, job.cut_short)
    if len(job.replaced) >= scheduler.max_replacements:
        return [f"cluster.replace_bad_nodes ({scheduler.max_replacements}) allows no new submission. {by_hand}"]
    if suspicion := suspect_candidate(job.cut_short, cut_short):
        return [f"{suspicion} {by_hand}"]
    if left.budget <= timetable.reporting:
        return [f"The budget has no time left for other nodes. {by_hand}"]
    try:
        experiment = prepared()
        experiment = experiment._replace(
            workloads=[each for each in experiment.workloads if not each.folder.has_result()]
        )
        # The points of a matrix that are left may need more nodes than its first did.
        scheduler = _batch_scheduler(experiment.spec).excluding(bad, left)
        scheduler.check()
        job = job.model_copy(update={"replaced": replaced, "cut_short": cut_short})
        job = _submit_job(experiment, job, scheduler, say)
    except PacelineError as error:
        return [f"No other nodes can be had. {str(error).splitlines()[0]}"]
    raise Resubmitted(f"Excluded {', '.join(hosts)} and submitted job {job.id} instead.")


def _batch_scheduler(spec: Spec) -> BatchScheduler:
    scheduler = scheduler_of(spec)
    assert isinstance(scheduler, BatchScheduler)
    return scheduler


def _seconds_left(job: Job) -> float:
    return (job.ends - datetime.now(UTC)).total_seconds()


def _pack_stacks(folder: RunFolder, workloads: Sequence[PreparedWorkload]) -> dict[str, str]:
    """Put each workload's stacks in a variable, with the fields that are never stored, or name one that has them."""

    def whole(stack: PreparedStack) -> dict[str, object]:
        unstored = {name: getattr(stack, name) for name, field in PreparedStack.model_fields.items() if field.exclude}
        return stack.model_dump(mode="json") | unstored | ({"inherited": {}} if _inherits_from_job(stack) else {})

    numbers = {member: number for number, member in enumerate(folder.members() or (folder,))}
    variables: dict[str, str] = {}
    holders: dict[str, str] = {}
    for each in workloads:
        name = _STACKS.format(numbers[each.folder])
        text = json.dumps({arm: whole(stack) for arm, stack in each.stacks.items()})
        # A thousand points mostly have the same stacks, and an environment's size is limited.
        variables[name] = holders.get(text, text)
        holders.setdefault(text, name)
    return variables


def _inherits_from_job(stack: PreparedStack) -> bool:
    """Tell whether a stack's processes get the controller's own environment, to which the scheduler adds."""
    return not (stack.image or stack.on_nodes)


def _unpack_experiment(folder: RunFolder) -> Experiment:
    """Rebuild the experiment from its folder and from the stacks in the job's environment."""
    members = folder.members() or (folder,)
    texts = {name: os.environ.pop(name, "") for name in map(_STACKS.format, range(len(members)))}
    packed = {member: texts.get(text, text) for member, text in zip(members, texts.values(), strict=True)}
    workloads = []
    for member in filter(packed.get, members):
        stacks = {arm: PreparedStack.model_validate(stack) for arm, stack in json.loads(packed[member]).items()}
        for arm, stack in stacks.items():
            if _inherits_from_job(stack):
                stacks[arm] = stack.model_copy(update={"inherited": dict(os.environ)})
        workloads.append(PreparedWorkload(load_resolved(member.manifest().spec).spec, stacks, member))
    if not workloads:
        raise PacelineError("The job did not get its environment. Does this site's sbatch override --export=ALL?")
    return Experiment(members[0].manifest().kind, folder, workloads)
