"""Steps 1 and 2 for a gate that was cut short or inconclusive: checks that it can go on, and prepares it again."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from paceline.experiments.follow import is_active
from paceline.experiments.prepare import Experiment, PreparedWorkload, freeze, keep_inventory, with_sources
from paceline.experiments.validate import validate_cluster, validate_spec
from paceline.records.base import ARMS, Say
from paceline.records.errors import InputError
from paceline.records.result import GateResult, Result, Verdict
from paceline.records.stack import PreparedStack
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
def reopen(folder: RunFolder, assignments: Sequence[str], *, say: Say, detach: bool) -> Iterator[Experiment]:
    """Lock and reopen a gate's folder, with its whole budget again. Nothing in it changes unless it can go on."""
    for assignment in assignments:
        if (key := assignment.partition("=")[0].strip()) not in _MAY_CHANGE:
            raise InputError(f"--set {key} would change what is measured. --resume takes: {', '.join(_MAY_CHANGE)}.")
    _unfinished(folder)
    job = folder.job()
    if job and is_active(folder, job):
        raise InputError(f"Job {job.id} is still at work. Use `paceline attach {shlex.quote(str(folder.path))}`.")
    with lock_folder(folder):
        if folder.job() != job:
            raise InputError(f"{folder.path} has just been resumed by another command.")
        loaded = {member: load_resolved(member.manifest().spec, assignments) for member in _unfinished(folder)}
        for each in loaded.values():
            validate_spec(each, "gate")
        validate_cluster(each.spec, detach=detach)
        check_writable(folder)
        try:
            workloads = [_prepare(member, each, say) for member, each in loaded.items()]
            folder.reopen()
            for spec, stacks, member in workloads:
                member.reopen()
                changes = {"spec": spec.model_dump(mode="json"), "stacks": dict(stacks)}
                member.save_manifest(member.manifest().model_copy(update=changes))
            yield Experiment("gate", folder, workloads)
        finally:
            # A new job removes them itself.
            if folder.job() == job:
                folder.clear_frozen()


def _unfinished(folder: RunFolder) -> list[RunFolder]:
    """List the folders of the workloads that can go on. Raises InputError if there is none."""
    members = folder.members() or (folder,)
    if members[0].manifest().kind != "gate":
        raise InputError(f"{folder.path} holds a single launch, which has no pairs to go on from. Run it again.")
    if unfinished := [each for each in members if _can_go_on(each.result())]:
        return unfinished
    shown = f"paceline report {shlex.quote(str(folder.path))}"
    raise InputError(f"{folder.path} has finished, and is never overwritten. `{shown}` shows its result.")


def _can_go_on(result: Result | None) -> bool:
    return not isinstance(result, GateResult) or result.resumable or result.verdict == Verdict.INCONCLUSIVE


def _prepare(folder: RunFolder, loaded: LoadedSpec, say: Say) -> PreparedWorkload:
    """Prepare a workload's stacks, and refuse any that is not what its earlier launches ran on."""
    frozen = _freeze_again(folder, loaded.spec, say) if loaded.spec.private_folders else None
    stacks = prepare_arms(loaded.spec, ARMS, say)
    measured = folder.manifest().stacks if folder.launch_count() else {}
    for arm, before in measured.items():
        if (old := _identity(before)) != (new := _identity(stacks[arm])):
            raise InputError(
                f"The {arm} was {old}, and now is {new}. Its earlier pairs measured something else: start a new run."
            )
    return with_sources(loaded.spec, stacks, folder, frozen)


def _freeze_again(folder: RunFolder, spec: Spec, say: Say) -> FrozenSources:
    """Freeze the commits that the refs named at first, and refuse a working tree that has changed since."""
    before = {arm: stack.source for arm, stack in folder.manifest().stacks.items() if stack.source}
    commits = {arm: source.commit for arm, source in before.items() if source.commit}
    folder.clear_frozen()
    frozen = freeze(open_project(spec, ARMS, commits=commits), spec, ARMS, folder, say)
    for arm, source in before.items():
        if source.digest != frozen.sources[arm].digest:
            raise InputError(
                f"The {arm}'s source in {source.root} has changed since the run started, so its earlier pairs measured "
                "something else. Put it back as it was, or start a new run."
            )
    keep_inventory(frozen, spec, folder)
    return frozen


def _identity(stack: PreparedStack) -> str:
    swaps = (f"{swap.soname} {swap.origin.sha256}" for swap in stack.swaps)
    return " with ".join([stack.image.id if stack.image else stack.python, *swaps])
