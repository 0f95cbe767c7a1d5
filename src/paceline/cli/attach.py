"""`paceline attach`"""

from paceline.cli.options import Json, RunPath


def attach(run: RunPath, json: Json = False) -> None:
    """Watch a run's job on Slurm or Kubernetes, and exit with its result. Ctrl-C leaves the job running."""
    from paceline.cli.output import finish, show_progress
    from paceline.experiments.api import attach_run
    from paceline.store.folder import RunFolder

    with show_progress() as progress:
        result = attach_run(RunFolder(run.absolute()), progress)
    finish(result, json=json)
