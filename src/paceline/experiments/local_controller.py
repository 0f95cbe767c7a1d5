"""A job's controller that stays on this machine, because the job's nodes have neither Paceline nor the run folder.

Other commands know it by a lock and reach it through job.json. No process id is kept, so none can be mistaken.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from paceline.records.errors import PacelineError
from paceline.records.progress import Progress
from paceline.records.run import Job
from paceline.store.folder import RunFolder
from paceline.store.lock import has_controller, lock_controller

_POLL_SECONDS = 0.25
# For a cancelled controller to end its ranks and its job. One that is suspended never does.
_STOP_SECONDS = 30


class Cancelled(SystemExit):
    """`paceline cancel` has ended the run that this process controls."""


def start_detached(folder: RunFolder, job: Job, argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Start the job's controller in a session of its own, which outlives the terminal."""
    # It inherits the lock, so the job is never seen without a controller.
    with lock_controller(folder) as lock, folder.job_log.open("ab") as log:
        folder.save_job(job)
        subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **env},
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


@contextmanager
def stopping_if_cancelled(folder: RunFolder) -> Iterator[None]:
    """Raise Cancelled in the body once the job is cancelled. Any thread but the main one only loses its nodes."""
    done, controller = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            with suppress(PacelineError, OSError):
                if (job := folder.job()) and job.cancelled:
                    # Only a signal ends a wait for a pipe or a process.
                    signal.pthread_kill(controller, signal.SIGUSR1)
                    return

    def stop(number: int, frame: object) -> None:
        if not done.is_set():
            raise Cancelled(128 + signal.SIGTERM)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watcher, earlier = threading.Thread(target=watch, daemon=True), signal.signal(signal.SIGUSR1, stop)
    try:
        watcher.start()
        yield
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, earlier)


def await_controller(folder: RunFolder) -> None:
    """Give a cancelled controller on this machine, if there is one, a moment to end."""
    deadline = time.monotonic() + _STOP_SECONDS
    while has_controller(folder) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def logged(folder: RunFolder, progress: Progress) -> Progress:
    """Return a progress whose lines also go to job.log, where `status` and `attach` read them."""

    def say(line: str) -> None:
        with suppress(OSError), folder.job_log.open("a", encoding="utf-8", errors="replace") as log:
            print(line, file=log)
        progress.say(line)

    return progress._replace(say=say)
