"""How one node kept up with the others in a launch."""

from paceline.records.base import Record

# One value for each of a few stretches of the launch's steady steps. The stretches are the same on all nodes.
Series = tuple[float, ...]


class HostActivity(Record, frozen=True):
    """What a node's busiest rank did besides waiting for others, as shares of its time. Only measured on CPUs."""

    # By a signal, and by its own choice.
    stopped: Series
    sleeping: Series
    # On a CPU, and in the queue for one. Threads add up, so these may be over 1.
    main_thread: Series
    other_threads: Series
    queued: Series
    # Its cgroup's limit in cores, the share of that quota's periods in which the cgroup used it up, and the cores
    # that this rank's process used.
    quota: float | None = None
    throttled: float = 0
    cores: float = 0


class DeviceActivity(Record, frozen=True):
    """What a node's busiest device did outside collectives, as shares of each traced turn."""

    device: str
    computing: Series
    idle: Series


class NodePace(Record, frozen=True):
    # Counted from 0. The nodes of a local cluster have the same host.
    node: int
    host: str
    # Of its slowest rank: the mean time for a unit of work, and that of the typical step.
    step_costs: Series = ()
    typical_cost: float | None = None
    # From one step to the next, by Paceline's clock.
    seconds_between_steps: float | None = None
    activity: HostActivity | None = None
    traced: DeviceActivity | None = None
