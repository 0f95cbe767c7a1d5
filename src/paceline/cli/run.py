"""`paceline run`"""

import typer

from paceline.cli.options import Against, Detach, DryRun, Function, GpuName, Json, Out, Set, SpecPath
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
    json: Json = False,
) -> None:
    """Benchmark the baseline alone."""
    from paceline.cli.launching import launch_spec
    from paceline.spec.load import load_spec

    loaded = load_spec(spec, set or (), one_line(context, function=function, against=against))
    launch_spec(loaded, "run", out=out, dry_run=dry_run, gpu=gpu, detach=detach, json=json)
