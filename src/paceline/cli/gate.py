"""`paceline gate`"""

import typer

from paceline.cli.options import Against, Detach, DryRun, Function, GpuName, Json, Out, Resume, Set, SpecPath
from paceline.cli.program import one_line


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
    from paceline.cli.launching import launch_spec, resume_folder
    from paceline.cli.output import finish, show_progress
    from paceline.spec.load import load_spec

    program = one_line(context, function=function, against=against)
    names_source = program.is_given or against is not None
    if resume:
        resume_folder(
            resume, "gate", set or (), program, names_spec=bool(spec or out or dry_run), detach=detach, json=json
        )
    elif dry_run or detach or names_source:
        loaded = load_spec(spec, set or (), program)
        launch_spec(loaded, "gate", out=out, dry_run=dry_run, gpu=gpu, detach=detach, json=json)
    else:
        with show_progress() as progress:
            result = paceline.gate(spec, out=out, set=set or (), _progress=progress)
        finish(result, json=json)
