"""`paceline run`"""

import typer

from paceline.cli.options import Against, Detach, DryRun, Function, GpuName, Json, Out, Resume, Set, SpecPath
from paceline.cli.program import one_line


def run(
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
    """Benchmark the baseline alone, at every point if the spec is a matrix."""
    from paceline.cli.launching import launch_spec, resume_folder
    from paceline.spec.load import load_spec

    program = one_line(context, function=function, against=against)
    if resume:
        resume_folder(
            resume, "run", set or (), program, names_spec=bool(spec or out or dry_run), detach=detach, json=json
        )
        return
    loaded = load_spec(spec, set or (), program)
    launch_spec(loaded, "run", out=out, dry_run=dry_run, gpu=gpu, detach=detach, json=json)
