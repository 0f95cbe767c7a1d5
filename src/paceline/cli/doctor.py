"""`paceline doctor`"""

from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Json, Set


def doctor(
    spec: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="Check this spec's nodes instead.")] = None,
    set: Set = None,
    json: Json = False,
) -> None:
    """Check that this machine, or a spec's nodes, are ready."""
    from paceline.cli.output import show, show_progress
    from paceline.experiments.validate import validate
    from paceline.launch.doctor import check_machine, check_nodes
    from paceline.spec.load import load_spec

    with show_progress() as progress:
        if spec or set:
            loaded = load_spec(spec, set or ())
            validate(loaded, "gate")
            # A suite's first workload stands for all.
            checkup = check_nodes(loaded.spec, progress)
        else:
            checkup = check_machine()
    if json:
        print(checkup.model_dump_json(indent=2))
    else:
        show(*(f"{check.status:8} {check.name:14} {check.detail}" for check in checkup.checks))
    raise typer.Exit(0 if checkup.ok else 3)
