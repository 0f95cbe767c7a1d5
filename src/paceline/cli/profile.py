"""`paceline profile`"""

from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Against, DryRun, Function, GpuName, Json, Out, Set
from paceline.cli.program import one_line
from paceline.records.errors import InputError


def profile(
    context: typer.Context,
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SPEC | TRACE [TRACE]]",
            help="A spec to trace. Or .xplane.pb files, their folders, run folders or folders of XLA's dumps.",
        ),
    ] = None,
    against: Against = None,
    function: Function = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="How many steady steps to trace.")] = 5,
    perfetto: Annotated[Path | None, typer.Option(metavar="FILE", help="Export JSON, or .gz, for Perfetto.")] = None,
    out: Out = None,
    set: Set = None,
    dry_run: DryRun = False,
    gpu: GpuName = None,
    json: Json = False,
) -> None:
    """Show where a step's time goes, or what explains the difference between two."""
    from paceline.cli.dry_run import show_plan
    from paceline.cli.output import show, show_progress
    from paceline.experiments.profile import profile_spec
    from paceline.explain.difference import profile_or_difference
    from paceline.explain.perfetto import export_perfetto
    from paceline.records.profile import Profile, ProfileDifference, ProgramDifference
    from paceline.reports.profiles import profile_summary
    from paceline.spec.load import load_spec
    from paceline.store.recordings import find_recordings

    if perfetto and (perfetto.exists() or not perfetto.absolute().parent.is_dir()):
        raise InputError(f"{perfetto} exists, or its folder does not. Give --perfetto a new file.")
    found: Profile | ProfileDifference | ProgramDifference
    program = one_line(context, function=function, against=against)
    if not sources or (len(sources) == 1 and sources[0].suffix.lower() in (".yaml", ".yml", ".json")):
        loaded = load_spec(sources[0] if sources else None, set or (), program)
        if dry_run:
            show_plan(loaded, "profile", gpu=gpu, out=out, json=json)
            return
        with show_progress() as progress:
            found = profile_spec(loaded, steps=steps, out=out, progress=progress)
    elif program.is_given or against:
        raise InputError("Traces are only read. Give either them, or a program to trace.")
    elif out or set or dry_run:
        raise InputError("--out, --set and --dry-run are for a spec. Traces are only read.")
    else:
        found = profile_or_difference(find_recordings(sources))
    if perfetto:
        if isinstance(found, ProgramDifference):
            raise InputError("--perfetto exports traces, and these are compiled programs. Leave it out.")
        export_perfetto(found, perfetto)
    if json:
        print(found.model_dump_json(indent=2))
    else:
        run = None if isinstance(found, ProgramDifference) else found.run
        ends = [f"{label}: {path}" for label, path in (("Traces", run), ("For Perfetto", perfetto)) if path]
        show(profile_summary(found, ends))
