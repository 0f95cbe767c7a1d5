"""Step 2: builds the stacks, claims the run folder and freezes the arms' sources in it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from paceline import __version__
from paceline.agent.masking import Masker
from paceline.records.base import Arm, Say
from paceline.records.run import ARMS_OF, Manifest, RunKind
from paceline.records.stack import PreparedStack
from paceline.spec.load import LoadedSpec
from paceline.spec.model import Spec
from paceline.stacks.prepare import prepare_arms
from paceline.stacks.sources.freeze import FrozenSources, attach_sources, freeze_sources
from paceline.stacks.sources.inventory import take_inventory
from paceline.stacks.sources.project import Project, open_project
from paceline.store.files import write_atomically
from paceline.store.folder import FORMAT, RunFolder, add_members, check_writable, create_run_folder
from paceline.store.lock import lock_folder


class PreparedWorkload(NamedTuple):
    spec: Spec
    stacks: Mapping[Arm, PreparedStack]
    folder: RunFolder


class Experiment(NamedTuple):
    """A run that is ready for its nodes."""

    kind: RunKind
    folder: RunFolder
    # Those that are still to run. Unless it is a suite, the one workload's folder is the experiment's.
    workloads: Sequence[PreparedWorkload]

    @property
    def spec(self) -> Spec:
        """The first workload's spec, for the cluster and the budget, which all of them share."""
        return self.workloads[0].spec


@contextmanager
def prepare(loaded: LoadedSpec, kind: RunKind, *, out: Path | None, say: Say) -> Iterator[Experiment]:
    """Prepare the stacks, and create and lock the run folder. The folder is removed again if nothing comes of it."""
    specs = [each.spec for each in loaded.suite or (loaded,)]
    arms = ARMS_OF[kind]
    projects = [open_project(spec, arms) if spec.private_folders else None for spec in specs]
    # Sources are frozen first, so that the user can go on editing while stacks are built.
    built = None if any(projects) else [prepare_arms(spec, arms, say) for spec in specs]
    folder = create_run_folder(out, workload="suite" if loaded.suite else loaded.spec.workload.name)
    try:
        check_writable(folder)
        with lock_folder(folder):
            folders = add_members(folder, [spec.workload.name for spec in specs]) if loaded.suite else [folder]
            frozen = [
                _freeze_new(project, spec, arms, member, say) if project else None
                for project, spec, member in zip(projects, specs, folders, strict=True)
            ]
            stacks = built or [prepare_arms(spec, arms, say) for spec in specs]
            workloads = list(map(with_sources, specs, stacks, folders, frozen))
            for workload in workloads:
                workload.folder.save_manifest(_manifest(workload, kind))
            say(f"Run folder: {folder.path}")
            yield Experiment(kind, folder, workloads)
    finally:
        folder.discard_if_unused()
        # A job removes them itself.
        if not folder.job():
            folder.clear_frozen()


def freeze(project: Project, spec: Spec, arms: Sequence[Arm], folder: RunFolder, say: Say) -> FrozenSources:
    """Freeze the arms' sources in a run folder, and say what they are and what is not isolated."""
    store, work = folder.frozen.resolve(), folder.work_folder.resolve()
    frozen = freeze_sources(project, spec, arms, store=store, work=work, say=say)
    for note in frozen.notes:
        say(note)
    return frozen


def _freeze_new(project: Project, spec: Spec, arms: Sequence[Arm], folder: RunFolder, say: Say) -> FrozenSources:
    folder.check_free_for_sources()
    frozen = freeze(project, spec, arms, folder, say)
    keep_inventory(frozen, spec, folder)
    return frozen


def keep_inventory(frozen: FrozenSources, spec: Spec, folder: RunFolder) -> None:
    mask = Masker([*spec.baseline.secrets, *spec.candidate.secrets])
    write_atomically(folder.inventory, take_inventory(frozen, folder.uncommitted, mask).model_dump_json())


def with_sources(
    spec: Spec, stacks: Mapping[Arm, PreparedStack], folder: RunFolder, frozen: FrozenSources | None
) -> PreparedWorkload:
    return PreparedWorkload(spec, attach_sources(frozen, spec, stacks, folder.frozen) if frozen else stacks, folder)


def _manifest(workload: PreparedWorkload, kind: RunKind) -> Manifest:
    return Manifest(
        format=FORMAT,
        kind=kind,
        paceline=__version__,
        started=datetime.now(UTC),
        workload=workload.spec.workload.name,
        spec=workload.spec.model_dump(mode="json"),
        stacks=dict(workload.stacks),
    )
