"""What the commands that launch a spec share: its dry run, its progress, its result and the exit code."""

from collections.abc import Sequence
from pathlib import Path

from paceline.cli.dry_run import show_plan
from paceline.cli.output import finish, show_progress
from paceline.experiments.api import as_launched, resume_run, run_spec
from paceline.records.errors import InputError
from paceline.records.run import RunKind
from paceline.spec.load import LoadedSpec
from paceline.spec.one_line import OneLine
from paceline.store.folder import RunFolder


def launch_spec(
    loaded: LoadedSpec,
    kind: RunKind,
    *,
    out: Path | None,
    dry_run: bool,
    gpu: str | None = None,
    detach: bool,
    json: bool,
) -> None:
    if dry_run:
        show_plan(as_launched(loaded, kind), kind, gpu=gpu, out=out, json=json)
        return
    with show_progress() as progress:
        outcome = run_spec(loaded, kind, out=out, progress=progress, detach=detach)
    finish(outcome, json=json)


def resume_folder(
    run: Path,
    kind: RunKind,
    assignments: Sequence[str],
    program: OneLine,
    *,
    names_spec: bool,
    detach: bool,
    json: bool,
) -> None:
    """Go on with a run. `names_spec` says whether SPEC, --out or --dry-run was given too."""
    if program.is_given or program.against is not None:
        raise InputError("--resume goes on with the run's own program. Leave out the command and --against.")
    if names_spec:
        raise InputError("--resume goes on in the run's folder, with its spec. Leave out SPEC, --out and --dry-run.")
    with show_progress() as progress:
        outcome = resume_run(RunFolder(run.absolute()), kind, assignments, progress=progress, detach=detach)
    finish(outcome, json=json)
