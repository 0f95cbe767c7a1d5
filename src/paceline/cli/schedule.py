"""`paceline schedule`"""

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Json
from paceline.records.errors import InputError

_Seconds = Annotated[float, typer.Option(min=0, max=1e9, help="Its time for one microbatch on one rank.")]


def schedule(
    name: Annotated[
        str, typer.Argument(help="gpipe, 1f1b, eager-1f1b, interleaved-1f1b, zero-bubble or dualpipev.")
    ] = "1f1b",
    stages: Annotated[int, typer.Option(min=1, max=64, help="The pipeline's ranks.")] = 4,
    microbatches: Annotated[int, typer.Option(min=1, max=512)] = 8,
    forward: _Seconds = 1,
    backward: _Seconds = 1,
    weights: _Seconds = 1,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it in this file.")] = None,
    json: Json = False,
) -> None:
    """Draw a pipeline schedule, with its bubble and the activations that it holds."""
    import shutil

    from paceline.cli.output import show
    from paceline.pipeline.schedules import PipelineError, make_schedule, stages_per_rank
    from paceline.pipeline.simulator import Cost, simulate
    from paceline.reports.timeline import timeline_svg, timeline_text

    if not forward + backward + weights > 0:
        raise InputError("--forward, --backward and --weights take no time. Give one of them some.")
    try:
        made = make_schedule(name.lower(), stages, microbatches)
    except PipelineError as error:
        raise InputError(str(error)) from None
    share = 1 / stages_per_rank(made.name)
    timeline = simulate(made, [Cost(forward * share, backward * share, weights * share, share)] * len(made.ranks))
    rows = timeline.rows()
    if svg:
        try:
            svg.write_text(timeline_svg({made.name: rows}, unit="time"), encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {svg}: {error.strerror}. Give --svg another file.") from None
    if json:
        keys = ("rank", "kind", "stage", "microbatch", "start", "end")
        figures = {name: getattr(timeline, name) for name in ("seconds", "bubble", "peak_activations")}
        print(dumps({"name": made.name, **figures, "ops": [dict(zip(keys, row, strict=True)) for row in rows]}))
        return
    held = ", ".join(f"{peak:g}" for peak in timeline.peak_activations)
    show(
        f"{made.name}: {stages} ranks, {microbatches} microbatches",
        *timeline_text(rows, width=shutil.get_terminal_size((160, 0)).columns),
        f"Time {timeline.seconds:g}, bubble {timeline.bubble:.1%}. Most microbatches held, by rank: {held}.",
    )
