"""`paceline status`"""

from paceline.cli.options import Json, RunPath


def status(run: RunPath, json: Json = False) -> None:
    """Say whether a run is queued, running, finished or interrupted."""
    from paceline.cli.output import show_status
    from paceline.experiments.follow import find_status
    from paceline.store.folder import RunFolder

    show_status(find_status(RunFolder(run.absolute())), json=json)
