"""Step 2: builds the stacks and claims the run folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from paceline import __version__
from paceline.records.base import Arm, Say
from paceline.records.run import ARMS_OF, Manifest, RunKind
from paceline.records.stack import PreparedStack
from paceline.spec.load import LoadedSpec
from paceline.spec.model import Spec
from paceline.stacks.prepare import prepare_arms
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
    stacks = [prepare_arms(spec, ARMS_OF[kind], say) for spec in specs]
    folder = create_run_folder(out, workload="suite" if loaded.suite else loaded.spec.workload.name)
    try:
        check_writable(folder)
        with lock_folder(folder):
            folders = add_members(folder, [spec.workload.name for spec in specs]) if loaded.suite else [folder]
            workloads = list(map(PreparedWorkload, specs, stacks, folders))
            for workload in workloads:
                workload.folder.save_manifest(_manifest(workload, kind))
            say(f"Run folder: {folder.path}")
            yield Experiment(kind, folder, workloads)
    finally:
        folder.discard_if_unused()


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
