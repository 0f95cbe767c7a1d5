"""The leased nodes: starts their agents, sends them commands and receives their events."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from paceline.agent.protocol import CARRIED, Ask, Command, Event, FindPort, NodeEvent, RankEvent, Request, Response
from paceline.clusters.base import Allocation, Cluster, Lease
from paceline.containers.host import ContainerHost
from paceline.records.errors import PacelineError
from paceline.records.evidence import Node
from paceline.records.progress import Progress

SILENCE_SECONDS = 20
FELL_SILENT = "its agent fell silent"
_FIRST_ANSWER_SECONDS = 60


class NodeLost(PacelineError):
    """An agent died or fell silent."""

    def __init__(self, message: str, hosts: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.hosts = tuple(hosts)


class BadNodes(NodeLost):
    """Nodes failed their checks before anything was launched."""


def lease_nodes(cluster: Cluster, progress: Progress) -> AbstractContextManager[Lease]:
    """Lease nodes for a controller that stays on this machine, and so ends with its session."""
    if cluster.needs_job:
        progress.status("Waiting for nodes")
    return cluster.lease(progress)


@contextmanager
def start_nodes(cluster: Cluster, lease: Lease, work: Path, *, python: str | None = None) -> Iterator["Nodes"]:
    """Start an agent on each leased node, and wait until all have answered. `python` is the spec's, for an error."""
    with cluster.agents(lease, copy_agent(work), None) as allocation:
        try:
            nodes = Nodes(allocation, lease, remote=cluster.remote)
        except NodeLost as loss:
            if not cluster.remote:
                raise
            # Until their agents have spoken, nodes have only numbers.
            hosts = [lease.hosts[int(number)] for number in loss.hosts]
            why = str(loss).partition(":")[2]
            needs = f"Each node needs {python or sys.executable} (cluster.python) and the run folder."
            raise BadNodes(f"No agent started on {', '.join(hosts)}:{why} {needs}", hosts) from None
        yield nodes


def copy_agent(work: Path) -> Path:
    """Copy the packages that run on the nodes to a folder that they share. Returns the agent's."""
    package = work / "carried" / "paceline"
    for name in ("agent", *CARRIED):
        source = Path(__file__).parent.parent / name
        shutil.copytree(source, package / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    (package / "__init__.py").touch()
    return package / "agent"


class Nodes:
    """The running agents, one on each node."""

    def __init__(self, allocation: Allocation, lease: Lease, *, remote: bool) -> None:
        count = len(lease.hosts)
        self._allocation = allocation
        self.coordinator_host, self.remote = lease.coordinator_host, remote
        # By launch.
        self.listeners: dict[str, Callable[[RankEvent], None]] = {}
        self.machines: tuple[Node, ...] = ()
        # Why each node that was given up on can run nothing more.
        self.lost: dict[int, str] = {}
        # Only time spent listening counts as silence, so a busy or suspended controller blames nobody.
        self._listened = 0.0
        self._heard = [0.0] * count
        self._last_request = 0
        hellos = [event for event in self._await("hello", range(count)) if event["event"] == "hello"]
        machines = [Node.model_validate(hello["machine"]) for hello in hellos]
        self.one_machine = len({machine.host for machine in machines}) == 1
        if self.one_machine and count > 1:
            machines = [node.model_copy(update={"host": f"{node.host}-{i}"}) for i, node in enumerate(machines)]
        self.machines = tuple(machines)
        # Filled in by preflight, for the nodes that will start containers.
        self.container_hosts: dict[int, ContainerHost] = {}
        self.folders = tuple(Path(hello["folder"]) for hello in hellos)

    def send(self, node: int, command: Command) -> None:
        if node not in self.lost:
            self._allocation.send(node, command)

    def broadcast(self, command: Command) -> None:
        for node in range(len(self.machines)):
            self.send(node, command)

    def free_port(self) -> int:
        """Find a port on node 0 for a new launch's coordinator. Raises NodeLost if any node has been given up."""
        if self.lost:
            node, why = next(iter(self.lost.items()))
            raise self._loss([node], why)
        self.send(0, FindPort(op="port"))
        [event] = self._await("port", [0])
        assert event["event"] == "port"
        return event["port"]

    def silent(self, seconds: float) -> list[int]:
        """List the nodes whose agents have not been heard for so long."""
        return [node for node, heard in enumerate(self._heard) if self._listened - heard > seconds]

    def ask(self, requests: Mapping[int, Request], *, seconds: float) -> dict[int, Response]:
        """Send these nodes their requests, all at once. Every one gets a response, if only a `failure`."""
        self._last_request = id = self._last_request + 1
        for node, request in requests.items():
            self.send(node, Ask(op="ask", id=id, request=request))
        responses: dict[int, Response] = {}
        deadline, next_check = self._listened + seconds, 0.0
        while len(responses) < len(requests):
            event = self._receive(1)
            if event and event["event"] == "error":
                self.lost[event["node"]], next_check = event["message"], 0
            elif event and event["event"] == "response" and event["id"] == id:
                responses.setdefault(event["node"], event)
            if self._listened >= next_check:
                next_check = self._listened + 0.5
                self.lost = dict.fromkeys(self.silent(SILENCE_SECONDS), FELL_SILENT) | self.lost
                late = f"no answer within {seconds:.0f} s" if self._listened > deadline else None
                for node in requests.keys() - responses.keys():
                    if failure := self.lost.get(node, late):
                        responses[node] = Response(event="response", node=node, id=id, reply=None, failure=failure)
        return responses

    def dispatch(self, timeout: float) -> NodeEvent | None:
        """Hand the next event to its launch. One that belongs to no launch is returned."""
        if not (event := self._receive(timeout)):
            return None
        if event["event"] == "error" and event["node"] not in self.lost:
            raise self._loss([event["node"]], event["message"])
        match event["event"]:
            case "line" | "tick" | "lap" | "survey" | "usage" | "busy" | "parked" | "still" | "exit":
                if listener := self.listeners.get(event["launch"]):
                    listener(event)
                return None
            case _:
                return event

    def _receive(self, timeout: float) -> Event | None:
        began = time.monotonic()
        event = self._allocation.receive(timeout)
        self._listened += min(time.monotonic() - began, timeout)
        if event:
            self._heard[event["node"]] = self._listened
        return event

    def _await(self, kind: str, nodes: Sequence[int]) -> list[NodeEvent]:
        """Wait for one event of this kind from each of these nodes, and return them in the nodes' order."""
        events: dict[int, NodeEvent] = {}
        deadline = self._listened + _FIRST_ANSWER_SECONDS
        while len(events) < len(nodes):
            if (event := self.dispatch(1)) and event["event"] == kind:
                events[event["node"]], deadline = event, self._listened + SILENCE_SECONDS
            elif self._listened > deadline:
                raise self._loss([node for node in nodes if node not in events], "its agent did not answer")
        return [events[node] for node in nodes]

    def _loss(self, nodes: Sequence[int], why: str) -> NodeLost:
        hosts = [self.machines[node].host if self.machines else str(node) for node in nodes]
        return NodeLost(f"Node {', '.join(hosts)} was lost: {why}.", hosts)
