"""`paceline cancel`"""

from paceline.cli.options import Json, RunPath


def cancel(run: RunPath, json: Json = False) -> None:
    """End a run's job on Slurm or Kubernetes, and free its nodes. Its finished pairs are kept."""
    from paceline.cli.output import show_status
    from paceline.experiments.follow import cancel_run
    from paceline.store.folder import RunFolder

    show_status(cancel_run(RunFolder(run.absolute())), json=json)
