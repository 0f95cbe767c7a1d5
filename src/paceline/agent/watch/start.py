"""Starts watching a process, as its launch's plan says."""

import atexit

from ..channel import Channel
from .laps import Laps
from .survey import Survey
from .wrapping import after_import, wrap_jax

# For `function`, which times a callable of its own.
watcher: Survey | Laps | None = None


def start(channel: Channel) -> None:
    """Survey, time or profile this process's jitted calls once it imports JAX, and report at its end."""
    global watcher
    watch = channel.config["watch"]
    if watch and watch["survey"]:
        watcher = Survey(channel, named=watch["function"])
    elif watch and watch["function"]:
        watcher = Laps(channel, watch)
    if channel.config["profiling"]:
        from ..profiling.profiler import Profiler

        channel.profiler = Profiler(channel.config, channel.meter, watcher)

    def finish() -> None:
        atexit.unregister(finish)
        if channel.profiler:
            channel.profiler.finish()
        if watcher:
            watcher.finish()
        channel.keep_programs()
        if channel.pid is None:
            channel.connect(stepping=False)
        channel.report_usage()

    def on_jax() -> None:
        # Handlers run in reverse order, and JAX has just added the one that gives up its devices.
        atexit.register(finish)
        if channel.profiler:
            channel.profiler.take_over_jax_profiler()
        if outermost := channel.profiler.calls if channel.profiler else watcher:
            wrap_jax(outermost)

    atexit.register(finish)
    after_import("jax", on_jax)
