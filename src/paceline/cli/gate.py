"""`paceline gate`"""

from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Detach, DryRun, Json, Out, Set, SpecPath
from paceline.records.errors import InputError

Resume = Annotated[
    Path | None, typer.Option("--resume", metavar="RUN", help="Go on from an interrupted run's finished pairs.")
]


def gate(
    spec: SpecPath = None,
    out: Out = None,
    set: Set = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    resume: Resume = None,
    json: Json = False,
) -> None:
    """Train a baseline and a candidate on the same nodes, and judge."""
    import paceline
    from paceline.cli.launching import launch_spec
    from paceline.cli.output import finish, show_progress
    from paceline.experiments.api import resume_gate
    from paceline.spec.load import load_spec
    from paceline.store.folder import RunFolder

    if resume and (spec or out or dry_run):
        raise InputError("--resume goes on in the run's folder, with its spec. Leave out SPEC, --out and --dry-run.")
    if resume:
        with show_progress() as progress:
            outcome = resume_gate(RunFolder(resume.absolute()), set or (), progress=progress, detach=detach)
        finish(outcome, json=json)
    elif dry_run or detach:
        launch_spec(load_spec(spec, set or ()), "gate", out=out, dry_run=dry_run, detach=detach, json=json)
    else:
        with show_progress() as progress:
            result = paceline.gate(spec, out=out, set=set or (), _progress=progress)
        finish(result, json=json)
