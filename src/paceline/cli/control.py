"""What a submitted job runs. It is not for users, and is left out of the help."""

import typer

from paceline.cli.options import RunPath


def control(run: RunPath) -> None:
    """Execute a submitted run: in its job, or in the background on this machine."""
    from paceline.cli.output import exit_code, show_progress
    from paceline.experiments.leased.replacing import Resubmitted
    from paceline.experiments.submit import control as control_job
    from paceline.store.folder import RunFolder

    with show_progress() as progress:
        try:
            result = control_job(RunFolder(run), progress)
        except Resubmitted as news:
            progress.say(str(news))
            return
    raise typer.Exit(exit_code(result))
