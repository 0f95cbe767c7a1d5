"""Finds out who waits for whom on GPUs, in one short launch of the baseline that is traced and never scored.

A GPU that waits spins in its collective's kernel, and its host looks the same either way, so only a trace tells.
A tracer may slow a process even after it has stopped, so no timed launch has one.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from paceline.explain.summary import DeviceTime, summarise_device
from paceline.explain.xplane import read_trace
from paceline.launch.launcher import Launcher
from paceline.launch.profiling.launches import can_park, run_profiled
from paceline.launch.profiling.schedule import STEPS_BEFORE_TRACE, TurnSchedule, events_of
from paceline.records.base import Say
from paceline.records.errors import PacelineError, describe_error
from paceline.records.fleet.pace import DeviceActivity
from paceline.records.launch import Launch
from paceline.stats.outliers import FEWEST_STRETCHES
from paceline.stats.steady import summarise
from paceline.store.folder import read_record
from paceline.store.recordings import load_recording
from paceline.verdict.failures import describe_failure, is_failure

# A turn begins on idle devices, so short steps are traced several at a time.
_TURNS, _TURN_SECONDS, _MOST_STEPS_IN_A_TURN = 6, 0.3, 10
# In one process's trace, and in those of all nodes together: about a minute of reading.
_MOST_EVENTS, _MOST_EVENTS_IN_ALL = 1_000_000, 30_000_000


class _NotTraced(PacelineError):
    """Says why, in words that follow `as`."""


def with_traced_nodes(launcher: Launcher, launches: Sequence[Launch], say: Say) -> Sequence[Launch]:
    """Return a run's launches, of which one of the baseline has a trace of these nodes, or says why it has none.

    The nodes are traced once, and that launch's stored record is amended. Nothing is launched on CPUs.
    """
    hosts = [machine.host for machine in launcher.nodes.machines]

    def on_these_hosts(launch: Launch) -> bool:
        return launch.arm == "baseline" and not launch.failure and [pace.host for pace in launch.paces] == hosts

    first = next(filter(on_these_hosts, launches), None)
    if not (first and _needs_trace(launcher, first)):
        return launches
    stored = read_record(Launch, launcher.folder.launch_folder(first.name) / "launch.json")
    if not (stored.paces[0].traced or stored.untraced):
        stored = _traced(launcher, stored, say)
        launcher.folder.save_launch(stored)
    return [stored if launch is first else launch for launch in launches]


def _needs_trace(launcher: Launcher, launch: Launch) -> bool:
    on_gpus = all(rank.platform not in (None, "cpu") for rank in launch.evidence)
    return on_gpus and launcher.plans["baseline"].spec.gate.explain and not launch.pipelined


def _traced(launcher: Launcher, launch: Launch, say: Say) -> Launch:
    """Add a trace to a launch's record. Whatever goes wrong in that becomes the reason why it has none."""
    try:
        _check_repeatable(launcher)
        schedule = _schedule(launcher, launch)
        say("Launching the baseline once more, to see which nodes wait for which")
        busiest = _run_traced(launcher, schedule)
        paces = tuple(pace.model_copy(update={"traced": busiest[pace.node]}) for pace in launch.paces)
        return launch.model_copy(update={"paces": paces})
    except _NotTraced as error:
        why = str(error)
    except (PacelineError, OSError) as error:
        why = f"no trace could be had. {describe_error(error)}"
    except Exception as error:  # noqa: BLE001 - not even a bug here may cost a run its result.
        why = f"tracing them met an internal error: {error!r}"
    return launch.model_copy(update={"untraced": why})


def _check_repeatable(launcher: Launcher) -> None:
    """Refuse to start a program again that the user asked to have run once, unless it is known to leave nothing."""
    plan = launcher.plans["baseline"]
    leaves_files = not plan.framework.hook or plan.framework.solo_options & plan.workload.options.keys()
    if leaves_files and len(launcher.plans) == 1:
        raise _NotTraced("a traced launch could overwrite what this one wrote. A gate has one")


def _schedule(launcher: Launcher, launch: Launch) -> TurnSchedule:
    """Choose the turns by how long and how large a step is, and how many the program has."""
    step_seconds = summarise(launch.steps, launch.dropped).step_seconds
    if not (step_seconds and can_park([launch])):
        raise _NotTraced("a trace needs every process to report its steps from Python's main thread")
    in_laps = bool(launch.timing and launch.timing.function)
    available = (launch.steps[-1].step if in_laps else len(launch.steps)) - STEPS_BEFORE_TRACE - 1
    devices = [len(rank.devices) or 1 for rank in launch.evidence]
    events = max(1, events_of([load_recording(launcher.folder, "baseline").step]))
    readable = min(_MOST_EVENTS / max(devices), _MOST_EVENTS_IN_ALL / sum(devices)) / events
    if readable < FEWEST_STRETCHES:
        raise _NotTraced("their traces would be too large to read")
    if available < FEWEST_STRETCHES:
        raise _NotTraced(f"a trace needs {FEWEST_STRETCHES + STEPS_BEFORE_TRACE + 1} steps")
    most = int(min(available, readable))
    turns = min(_TURNS, most)
    length = max(1, min(round(_TURN_SECONDS / step_seconds), _MOST_STEPS_IN_A_TURN, most // turns))
    seconds = launch.costs.get("startup", 0) + (STEPS_BEFORE_TRACE + turns * length) * step_seconds
    if seconds > launcher.deadline - time.monotonic():
        raise _NotTraced("the budget had no room for a traced launch")
    return TurnSchedule(traced=(length,) * turns)


def _run_traced(launcher: Launcher, schedule: TurnSchedule) -> dict[int, DeviceActivity]:
    """Trace every rank, and return each node's busiest device. The traces are removed once they are read."""
    plans, folder = launcher.plans, launcher.folder
    cluster = plans["baseline"].spec.cluster
    try:
        [launch] = run_profiled(launcher, ["baseline"], schedule, traced_ranks=cluster.ranks)
    finally:
        launcher.plans = plans
    try:
        if is_failure(launch):
            raise _NotTraced(f"the launch that was to trace them failed. {describe_failure(launch)}")
        busiest: dict[int, DeviceActivity] = {}
        for rank in launch.evidence:
            node = rank.rank // cluster.processes
            for device in _devices_of(launcher, launch.name, rank.rank, rank.host):
                busiest[node] = max(busiest.get(node, device), device, key=_time_outside_collectives)
        return busiest
    finally:
        for rank in launch.evidence:
            folder.trace(launch.name, rank.rank, rank.host).unlink(missing_ok=True)
            folder.host_samples(launch.name, rank.rank, rank.host).unlink(missing_ok=True)


def _devices_of(launcher: Launcher, launch: str, rank: int, host: str) -> Iterator[DeviceActivity]:
    if not (path := launcher.folder.trace(launch, rank, host)).exists():
        raise _NotTraced(f"rank {rank} on {host} left no trace")
    trace = read_trace(path)
    if len(trace.turns) < FEWEST_STRETCHES:
        raise _NotTraced(f"the trace of rank {rank} on {host} has too few steps")
    for device in trace.devices:
        yield device_activity(device.name, summarise_device(trace, device))


def device_activity(name: str, device: DeviceTime) -> DeviceActivity:
    """Split each turn of a device. A collective counts as waiting only while nothing else runs beside it."""
    communicates = np.array([op.identity.part == "exposed_communication" for op in device.ops])
    computing = device.seconds[~communicates].sum(0) / device.step_seconds
    idle = np.maximum(0, 1 - device.seconds.sum(0) / device.step_seconds)
    return DeviceActivity(device=name, computing=computing.round(3).tolist(), idle=idle.round(3).tolist())


def _time_outside_collectives(device: DeviceActivity) -> float:
    return float(np.mean(device.computing) + np.mean(device.idle))
