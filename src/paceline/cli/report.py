"""`paceline report`"""

from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Json, RunPath


def report(
    run: RunPath,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Where to write the page. Default: in RUN.")
    ] = None,
    json: Json = False,
) -> None:
    """Show a stored run's result and write its HTML report again."""
    from paceline.cli.output import show, show_result
    from paceline.experiments.publish import write_report
    from paceline.store.folder import RunFolder

    folder = RunFolder(run.absolute())
    if folder.members() and not out and (suite := folder.result()):
        for member in folder.members():
            write_report(member, member.report)
        show_result(suite, json=json)
        return
    stored = folder.load()
    if out and out.is_dir():
        out /= folder.report.name
    page = out.absolute() if out else folder.report
    page.parent.mkdir(parents=True, exist_ok=True)
    write_report(folder, page)
    if stored.result:
        show_result(stored.result.model_copy(update={"report": page}), json=json)
    elif json:
        from paceline.verdict.results import invalid

        unfinished = invalid("the run has not finished", f"It holds {len(stored.launches)} launches and no result.")
        show_result(unfinished.model_copy(update={"run": folder.path, "report": page}), json=True)
    else:
        show(f"The run has not finished. It holds {len(stored.launches)} launches.", f"Report: {page}")
