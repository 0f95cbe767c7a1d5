"""Steps 1 and 2 for a gate that was cut short or inconclusive: checks that it can go on, and prepares it again."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from paceline.clusters.base import NodeScheduler
from paceline.clusters.registry import scheduler_of
from paceline.experiments.follow import is_active
from paceline.experiments.prepare import Experiment, PreparedWorkload, freeze, keep_inventory, with_sources
from paceline.experiments.proofs import check_same_stacks
from paceline.experiments.publish import aborted_result, publish_workload
from paceline.experiments.validate import validate_leases, validate_spec
from paceline.records.base import Arm, Say
from paceline.records.errors import InputError, PacelineError
from paceline.records.result import GateResult, Result, RunResult, Verdict
from paceline.records.run import ARMS_OF, Job, RunKind
from paceline.spec.cluster import PLACEMENT_KEYS
from paceline.spec.load import LoadedSpec, load_resolved
from paceline.spec.model import Spec
from paceline.stacks.prepare import prepare_arms
from paceline.stacks.sources.freeze import FrozenSources
from paceline.stacks.sources.project import open_project
from paceline.store.folder import RunFolder, check_writable
from paceline.store.lock import lock_folder

# What says where and when it runs, but not what is measured.
_MAY_CHANGE = ("gate.budget", "gate.max_pairs", "notify", *(f"cluster.{key}" for key in PLACEMENT_KEYS))


@contextmanager
def reopen(
    folder: RunFolder, kind: RunKind, assignments: Sequence[str], *, say: Say, detach: bool
) -> Iterator[Experiment]:
    """Lock and reopen a run's folder, with its whole budget again. Nothing in it changes unless it can go on."""
    for assignment in assignments:
        if (key := assignment.partition("=")[0].strip()) not in _MAY_CHANGE:
            raise InputError(f"--set {key} would change what is measured. --resume takes: {', '.join(_MAY_CHANGE)}.")
    _unfinished(folder, kind)
    job = folder.job()
    if job and is_active(folder, job):
        raise InputError(f"Job {job.id} is still at work. Use `paceline attach {shlex.quote(str(folder.path))}`.")
    with lock_folder(folder):
        if folder.job() != job:
            raise InputError(f"{folder.path} has just been resumed by another command.")
        loaded = {member: load_resolved(member.manifest().spec, assignments) for member in _unfinished(folder, kind)}
        for each in loaded.values():
            validate_spec(each, kind)
        if job:
            _check_same_place(job, each.spec, assignments)
            # Its controller may have died and left it holding nodes. A cluster that is gone holds none.
            with suppress(PacelineError):
                scheduler_of(folder.spec()).cancel(job)
        validate_leases([each.spec for each in loaded.values()], detach=detach)
        check_writable(folder)
        try:
            workloads = list(_prepare_all(loaded, say))
            folder.reopen()
            for spec, stacks, member in workloads:
                member.reopen()
                member.clear_work()
                # What was measured stays for as long as the stack that is to be held against it is unfinished.
                known = member.manifest().stacks | {arm: each for arm, each in stacks.items() if not each.unfinished}
                changes = {"spec": spec.model_dump(mode="json"), "stacks": known}
                member.save_manifest(member.manifest().model_copy(update=changes))
            yield Experiment(kind, folder, workloads)
        finally:
            # A new job removes them itself.
            if folder.job() == job:
                folder.clear_frozen()


def _check_same_place(job: Job, spec: Spec, assignments: Sequence[str]) -> None:
    """Refuse to move a run to another cluster or namespace merely because the user's current one has changed."""
    if not job.place or any(each.partition("=")[0].strip() == "cluster.namespace" for each in assignments):
        return
    scheduler = scheduler_of(spec)
    if isinstance(scheduler, NodeScheduler) and (place := scheduler.place()) != job.place:
        was, now = (" and ".join(f"the {key} '{name}'" for key, name in each.items()) for each in (job.place, place))
        raise InputError(
            f"The run was in {was}, and would go on in {now}. Switch back or, to move it, --set cluster.namespace."
        )


def _unfinished(folder: RunFolder, kind: RunKind) -> list[RunFolder]:
    """List the folders of the workloads that can go on. Raises InputError if there is none."""
    members = folder.members() or (folder,)
    stored = members[0].manifest().kind
    if stored != "gate" and not folder.members():
        raise InputError(f"{folder.path} holds a single launch, which has no pairs to go on from. Run it again.")
    if stored != kind:
        raise InputError(f"{folder.path} was made by `paceline {stored}`. Use `paceline {stored} --resume`.")
    if unfinished := [each for each in members if _can_go_on(each.result())]:
        return unfinished
    shown = f"paceline report {shlex.quote(str(folder.path))}"
    raise InputError(f"{folder.path} has finished, and is never overwritten. `{shown}` shows its result.")


def _can_go_on(result: Result | None) -> bool:
    if isinstance(result, RunResult):
        return not result.ok
    return not isinstance(result, GateResult) or result.resumable or result.verdict == Verdict.INCONCLUSIVE


def _prepare_all(loaded: Mapping[RunFolder, LoadedSpec], say: Say) -> Iterator[PreparedWorkload]:
    """Prepare the workloads again. A point of a matrix for which that fails keeps its result, and the others go on."""
    failed: dict[RunFolder, str] = {}
    for member, each in loaded.items():
        try:
            yield _prepare(member, each, say)
        except PacelineError as error:
            failed[member] = str(error)
            if not each.spec.point or len(failed) == len(loaded):
                raise
    for member, why in failed.items():
        say(f"{member.path.name} cannot go on. {why}")
        if not member.has_result():
            publish_workload(member, aborted_result(member.manifest().kind, "it could not go on", [why]), notify=False)


def prepare_again(folder: RunFolder, say: Say) -> Experiment:
    """Prepare the workloads that have no result, for a client that did not submit the run. It has the lock."""
    members = [each for each in folder.members() or (folder,) if not each.has_result()]
    workloads = [_prepare(member, load_resolved(member.manifest().spec), say) for member in members]
    if not workloads:
        raise PacelineError("Every workload has its result.")
    return Experiment(members[0].manifest().kind, folder, workloads)


def _prepare(folder: RunFolder, loaded: LoadedSpec, say: Say) -> PreparedWorkload:
    """Prepare a workload's stacks, and refuse any that is not what its earlier launches ran on."""
    arms = ARMS_OF[folder.manifest().kind]
    frozen = _freeze_again(folder, loaded.spec, arms, say) if loaded.spec.private_folders else None
    stacks = prepare_arms(loaded.spec, arms, say)
    check_same_stacks(folder, stacks)
    return with_sources(loaded.spec, stacks, folder, frozen)


def _freeze_again(folder: RunFolder, spec: Spec, arms: Sequence[Arm], say: Say) -> FrozenSources:
    """Freeze the commits that the refs named at first, and refuse a working tree that has changed since."""
    before = {arm: stack.source for arm, stack in folder.manifest().stacks.items() if stack.source}
    commits = {arm: source.commit for arm, source in before.items() if source.commit}
    folder.clear_frozen()
    frozen = freeze(open_project(spec, arms, commits=commits), spec, arms, folder, say)
    for arm, source in before.items():
        if source.digest != frozen.sources[arm].digest:
            raise InputError(
                f"The {arm}'s source in {source.root} has changed since the run started, so its earlier pairs measured "
                "something else. Put it back as it was, or start a new run."
            )
    keep_inventory(frozen, spec, folder)
    return frozen
