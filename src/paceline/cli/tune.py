"""`paceline tune`"""

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import DryRun, Function, Json, Out, Set, SpecPath
from paceline.cli.program import one_line

_EXIT_CODES = {"gain": 0, "no gain": 0, "invalid": 3, "inconclusive": 4}


def tune(
    context: typer.Context,
    spec: SpecPath = None,
    function: Function = None,
    over: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. Repeatable.")] = None,
    space: Annotated[Path | None, typer.Option(metavar="FILE", help="The same, in YAML.")] = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="For all of it. Default: gate.budget.")] = None,
    out: Out = None,
    set: Set = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Search for settings that make the baseline faster, and write them as a profile."""
    from paceline.cli.output import show, show_progress
    from paceline.reports.searches import tune_summary
    from paceline.search.spaces import given_space
    from paceline.search.tune import check_tuning, tune
    from paceline.spec.load import load_spec
    from paceline.spec.units import format_duration

    assignments = list(set or ())
    if budget:
        assignments.append(f"gate.budget={budget}")
    loaded = check_tuning(load_spec(spec, assignments, one_line(context, function=function, against=None)))
    values = given_space(loaded, over or (), space)
    if dry_run and json:
        print(dumps({"space": values or None, "budget": loaded.spec.gate.budget}))
    elif dry_run:
        lines = [f"{key}: {own}" for key, own in values.items()] or ["The default space for the nodes' GPUs."]
        show(*lines, f"Dry run: it would take {format_duration(loaded.spec.gate.budget)}.")
    else:
        with show_progress() as progress:
            result = tune(loaded, values, out=out, progress=progress)
        if json:
            print(result.model_dump_json(indent=2))
        else:
            show(tune_summary(result))
        raise typer.Exit(_EXIT_CODES[result.outcome])
