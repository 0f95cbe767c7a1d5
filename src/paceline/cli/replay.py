"""`paceline replay`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Detach, DryRun, GpuName, Json, Out, Set


def replay(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A file that `paceline bundle` wrote.")],
    out: Out = None,
    set: Set = None,
    dry_run: DryRun = False,
    gpu: GpuName = None,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Run a bundle again. It holds programs, so replay only what you trust."""
    from paceline.bundles.replay import open_replay
    from paceline.cli.launching import launch_spec
    from paceline.cli.output import show_progress

    with ExitStack() as stack:
        with show_progress() as (say, _):
            loaded, kind, out = stack.enter_context(open_replay(bundle, set or (), out=out, say=say))
        launch_spec(loaded, kind, out=out, dry_run=dry_run, gpu=gpu, detach=detach, json=json)
