"""`paceline bundle`"""

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Json, RunPath

_MAX_LISTED = 30


def bundle(
    run: RunPath,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="The archive. Default: RUN's name and .zip, here.")
    ] = None,
    include: Annotated[
        list[Path] | None, typer.Option("--include", metavar="PATH", help="Add a file or a folder. Repeatable.")
    ] = None,
    json: Json = False,
) -> None:
    """Pack a run into one archive, with everything pinned, for `paceline replay`."""
    import shlex

    from paceline.bundles.create import bundle_run
    from paceline.cli.output import show, show_progress
    from paceline.store.folder import RunFolder

    name = f"{run.resolve().name}.zip"
    path = (out / name if out and out.is_dir() else out or Path(name)).absolute()
    with show_progress() as (say, _):
        made = bundle_run(RunFolder(run.absolute()), path, include=include or (), say=say)
    size, names = path.stat().st_size, list(made.files)
    if json:
        print(dumps({"bundle": str(path), "bytes": size, "files": names, "notes": made.notes}, indent=2))
        return
    more = [f"and {len(names) - _MAX_LISTED:,} more"] if len(names) > _MAX_LISTED else []
    show(
        f"Wrote {path} ({size:,} bytes) with the pinned spec{' and' if names else '.'}",
        *(f"  {line}" for line in (*names[:_MAX_LISTED], *more)),
        *(f"Note: {note}" for note in made.notes),
        f"To run it again: paceline replay {shlex.quote(str(path))}",
    )
