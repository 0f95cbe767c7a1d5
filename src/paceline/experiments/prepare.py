"""Step 2: builds the stacks, claims the run folder and freezes the arms' sources in it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

from paceline import __version__
from paceline.agent.masking import Masker
from paceline.experiments.publish import aborted_result, publish_workload
from paceline.experiments.validate import check_stacks
from paceline.records.base import Arm, Say
from paceline.records.errors import PacelineError
from paceline.records.phrases import axis_value
from paceline.records.run import ARMS_OF, Manifest, RunKind
from paceline.records.stack import PreparedStack
from paceline.spec.load import LoadedSpec
from paceline.spec.matrix import lease_groups, spec_to_lease
from paceline.spec.model import Spec
from paceline.stacks.prepare import prepare_arms
from paceline.stacks.sources.freeze import FrozenSources, attach_sources, freeze_sources
from paceline.stacks.sources.inventory import take_inventory
from paceline.stacks.sources.project import Project, open_project
from paceline.store.files import write_atomically
from paceline.store.folder import FORMAT, RunFolder, add_members, check_writable, create_run_folder
from paceline.store.lock import lock_folder

Made = TypeVar("Made")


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
        """A spec with the budget that all workloads share, and the cluster of the first lease that they need."""
        specs = [each.spec for each in self.workloads]
        return spec_to_lease([specs[index] for index in lease_groups(specs)[0]])

    @property
    def needs_one_lease(self) -> bool:
        return len(lease_groups([each.spec for each in self.workloads])) == 1


@contextmanager
def prepare(loaded: LoadedSpec, kind: RunKind, *, out: Path | None, say: Say) -> Iterator[Experiment]:
    """Prepare the stacks, and create and lock the run folder. The folder is removed again if nothing comes of it."""
    members, arms = loaded.suite or (loaded,), ARMS_OF[kind]
    specs = [each.spec for each in members]
    points = _Points(specs, say)
    if loaded.spec.point:
        points.each(lambda index: check_stacks(members[index], arms))
    projects = points.each(lambda index: open_project(specs[index], arms) if specs[index].private_folders else None)

    def build() -> dict[int, dict[Arm, PreparedStack]]:
        return points.each(lambda index: prepare_arms(specs[index], arms, say))

    # Sources are frozen first, so that the user can go on editing while stacks are built.
    built = None if any(projects.values()) else build()
    subject = "matrix" if loaded.spec.point else "suite" if loaded.suite else loaded.spec.workload.name
    folder = create_run_folder(out, workload=subject)
    try:
        check_writable(folder)
        with lock_folder(folder):
            folders = add_members(folder, [_folder_name(spec) for spec in specs]) if loaded.suite else [folder]
            frozen = points.each(lambda index: _freeze_new(projects[index], specs[index], arms, folders[index], say))
            workloads = [
                with_sources(specs[index], stacks, folders[index], frozen[index])
                for index, stacks in (built or build()).items()
            ]
            for workload in workloads:
                workload.folder.save_manifest(_manifest(workload, kind))
            for index, error in points.errors.items():
                folders[index].save_manifest(_manifest(PreparedWorkload(specs[index], {}, folders[index]), kind))
                result = aborted_result(kind, "its stacks could not be prepared", [str(error)])
                publish_workload(folders[index], result, notify=False)
            say(f"Run folder: {folder.path}")
            yield Experiment(kind, folder, workloads)
    finally:
        folder.discard_if_unused()
        # A job removes them itself.
        if not folder.job():
            folder.clear_frozen()


@dataclass
class _Points:
    """Takes the workloads through the steps of preparing. An error ends all, unless it is of one point of a matrix."""

    specs: Sequence[Spec]
    say: Say
    # By the points' numbers.
    errors: dict[int, PacelineError] = field(default_factory=dict)

    def each(self, step: Callable[[int], Made]) -> dict[int, Made]:
        """Do a step for the number of each workload that is still sound, and return what it made."""
        made, failed = {}, {}
        for index, spec in enumerate(self.specs):
            try:
                if index not in self.errors:
                    made[index] = step(index)
            except PacelineError as error:
                if not spec.point:
                    raise
                failed[index] = error
        if not made:
            raise next(iter(failed.values()))
        self.errors |= failed
        for index, why in failed.items():
            self.say(f"Point {index + 1} is left out. {why}")
        return made


def _folder_name(spec: Spec) -> str:
    if not spec.point:
        return spec.workload.name
    # The end of a path or of an image's name tells most.
    return "-".join(axis_value(value)[-40:] for value in spec.point.values.values())


def freeze(project: Project, spec: Spec, arms: Sequence[Arm], folder: RunFolder, say: Say) -> FrozenSources:
    """Freeze the arms' sources in a run folder, and say what they are and what is not isolated."""
    store, work = folder.frozen.resolve(), folder.work_folder.resolve()
    frozen = freeze_sources(project, spec, arms, store=store, work=work, say=say)
    for note in frozen.notes:
        say(note)
    return frozen


def _freeze_new(
    project: Project | None, spec: Spec, arms: Sequence[Arm], folder: RunFolder, say: Say
) -> FrozenSources | None:
    if not project:
        return None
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
