"""What the commands that launch a spec share: its dry run, its progress, its result and the exit code."""

from pathlib import Path

from paceline.cli.dry_run import show_plan
from paceline.cli.output import finish, show_progress
from paceline.experiments.api import run_spec, without_unused_image
from paceline.records.run import RunKind
from paceline.spec.load import LoadedSpec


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
        show_plan(without_unused_image(loaded, kind), kind, gpu=gpu, out=out, json=json)
        return
    with show_progress() as progress:
        outcome = run_spec(loaded, kind, out=out, progress=progress, detach=detach)
    finish(outcome, json=json)
