"""`paceline attach`"""

from paceline.cli.options import Json, RunPath


def attach(run: RunPath, json: Json = False) -> None:
    """Watch a run's Slurm job, and exit with its result. Ctrl-C leaves the job running."""
    from paceline.cli.output import finish, show_progress
    from paceline.experiments.follow import follow
    from paceline.store.folder import RunFolder

    with show_progress() as progress:
        result = follow(RunFolder(run.absolute()), progress)
    finish(result, json=json)
