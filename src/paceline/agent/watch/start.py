"""Starts watching a process, as its launch's plan says."""

import atexit

from ..channel import Channel
from .laps import Laps
from .survey import Survey
from .wrapping import after_import, wrap_jax

# For `function`, which times a callable of its own.
watcher: Survey | Laps | None = None


def start(channel: Channel) -> None:
    """Survey or time this process's jitted calls once it imports JAX, and report at its end."""
    global watcher
    watch = channel.config["watch"]
    if watch["survey"]:
        watcher = Survey(channel, named=watch["function"])
    elif watch["function"]:
        watcher = Laps(channel, watch)

    def finish() -> None:
        atexit.unregister(finish)
        if watcher:
            watcher.finish()
        if channel.pid is None:
            channel.connect(stepping=False)
        channel.report_usage()

    def on_jax() -> None:
        # Handlers run in reverse order, and JAX has just added the one that gives up its devices.
        atexit.register(finish)
        if watcher:
            wrap_jax(watcher)

    atexit.register(finish)
    after_import("jax", on_jax)
