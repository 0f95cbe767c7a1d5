"""`paceline gate`"""

from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Against, Detach, DryRun, Function, GpuName, Json, Out, Set, SpecPath
from paceline.cli.program import one_line
from paceline.records.errors import InputError

Resume = Annotated[
    Path | None, typer.Option("--resume", metavar="RUN", help="Go on from an interrupted run's finished pairs.")
]


def gate(
    context: typer.Context,
    spec: SpecPath = None,
    against: Against = None,
    function: Function = None,
    out: Out = None,
    set: Set = None,
    dry_run: DryRun = False,
    gpu: GpuName = None,
    detach: Detach = False,
    resume: Resume = None,
    json: Json = False,
) -> None:
    """Train a baseline and a candidate on the same nodes, and judge.

    To gate your own program against a git ref: paceline gate --against main -- python train.py
    """
    import paceline
    from paceline.cli.launching import launch_spec
    from paceline.cli.output import finish, show_progress
    from paceline.experiments.api import resume_gate
    from paceline.spec.load import load_spec
    from paceline.store.folder import RunFolder

    program = one_line(context, function=function, against=against)
    names_source = program.is_given or against is not None
    if resume and names_source:
        raise InputError("--resume goes on with the run's own program. Leave out the command and --against.")
    if resume and (spec or out or dry_run):
        raise InputError("--resume goes on in the run's folder, with its spec. Leave out SPEC, --out and --dry-run.")
    if resume:
        with show_progress() as progress:
            outcome = resume_gate(RunFolder(resume.absolute()), set or (), progress=progress, detach=detach)
        finish(outcome, json=json)
    elif dry_run or detach or names_source:
        loaded = load_spec(spec, set or (), program)
        launch_spec(loaded, "gate", out=out, dry_run=dry_run, gpu=gpu, detach=detach, json=json)
    else:
        with show_progress() as progress:
            result = paceline.gate(spec, out=out, set=set or (), _progress=progress)
        finish(result, json=json)
