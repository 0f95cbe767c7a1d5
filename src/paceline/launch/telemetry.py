"""Has the agents sample their GPUs during each launch, and tells them afterwards which part of it was steady."""

import os
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence

from paceline.agent.gpus.devices import VISIBILITY
from paceline.agent.gpus.telemetry import BeginSampling, EndSampling
from paceline.agent.protocol import Ask, RankEvent, RankPlan
from paceline.launch.live import LiveLaunch
from paceline.launch.nodes import Nodes
from paceline.records.evidence import Node
from paceline.records.fleet.telemetry import GpuTelemetry
from paceline.records.launch import Launch
from paceline.stacks.settings import environment
from paceline.stats.steady import warm_up_length

_SWITCH = "PACELINE_TELEMETRY"
_ANSWER_SECONDS = 5
# Steps arrive in batches, so the last one ended up to this long before it was heard of.
_STEP_DELAY_SECONDS = 0.5
# No request that is waited for has this number.
_UNAWAITED = 0


class LaunchTelemetry:
    """The sampling of one launch, from just before its start. Nodes without whole GPUs are asked nothing."""

    def __init__(self, nodes: Nodes, launch: LiveLaunch, ranks: Sequence[RankPlan]) -> None:
        self._nodes, self._launch = nodes, launch
        # Each new highest step, and how long after the start it was heard of.
        self._steps, self._seconds = array("q"), array("d")
        self._began = time.monotonic()
        # The places of each sampled node's GPUs.
        self._places: dict[int, list[int] | None] = {}
        if os.environ.get(_SWITCH) == "off" or launch.plan.env.get("JAX_PLATFORMS") == "cpu":
            return
        cluster = launch.plan.spec.cluster
        for node, machine in enumerate(nodes.machines[: cluster.nodes]):
            if _has_whole_gpus(machine):
                own = ranks[node * cluster.processes : (node + 1) * cluster.processes]
                self._places[node] = _places(own)
                vendor, numbers = machine.gpus[0].vendor, [rank["rank"] for rank in own]
                begin = BeginSampling(
                    kind="telemetry", action="begin", launch=launch.name, vendor=vendor, ranks=numbers
                )
                nodes.send(node, Ask(op="ask", id=_UNAWAITED, request=begin))

    def listener(self) -> Callable[[RankEvent], None]:
        """Return what is to handle the launch's events."""
        return self._handle if self._places else self._launch.handle

    def added_to(self, record: Launch) -> Launch:
        """End the sampling, and add what it found to the launch's record. A node that does not answer is left out."""
        if not self._places:
            return record
        names = {name for each in VISIBILITY.values() for name in each}
        env = {name: value for name, value in environment(self._launch.plan.stack).items() if name in names}
        steady = self._steady_window(record)
        requests = {
            node: EndSampling(kind="telemetry", action="end", launch=record.name, steady=steady, env=env, places=places)
            for node, places in self._places.items()
            if node not in self._nodes.lost
        }
        responses = self._nodes.ask(requests, seconds=_ANSWER_SECONDS)
        if any(evidence.platform == "cpu" for evidence in record.evidence):
            return record
        gpus = tuple(
            GpuTelemetry(host=self._nodes.machines[node].host, **gpu)
            for node, response in sorted(responses.items())
            for gpu in response["reply"] or ()
        )
        return record.model_copy(update={"telemetry": gpus})

    def _handle(self, event: RankEvent) -> None:
        self._launch.handle(event)
        step = self._launch.step
        if step is not None and step.bit_length() < 64 and (not self._steps or step > self._steps[-1]):
            self._steps.append(step)
            self._seconds.append(time.monotonic() - self._began)

    def _steady_window(self, record: Launch) -> tuple[float, float] | None:
        """Return the seconds from the end of the warm-up to the last step, or None without steady steps."""
        warm_up = warm_up_length(record.steps, record.dropped)
        if not 0 < warm_up < len(record.steps):
            return None
        first, last = (bisect_left(self._steps, record.steps[at].step) for at in (warm_up - 1, -1))
        if last == len(self._steps):
            return None
        return self._seconds[first], self._seconds[last] - _STEP_DELAY_SECONDS


def _has_whole_gpus(machine: Node) -> bool:
    """Tell whether a node has GPUs with sensors of their own. A slice's are the whole board's."""
    return bool(machine.gpus) and not any(" MIG" in gpu.name or "partition" in gpu.name for gpu in machine.gpus)


def _places(ranks: Sequence[RankPlan]) -> list[int] | None:
    """List the places of the visible GPUs that were shared out to these ranks, or None if they may use any."""
    given = [place.strip() for rank in ranks for place in (rank["env"].get("JAX_LOCAL_DEVICE_IDS") or "").split(",")]
    return list(map(int, given)) if all(place.isdecimal() for place in given) else None
