"""The checks of the nodes, in the order in which they run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from paceline.agent import protocol
from paceline.agent.gpus.nvidia import ANSWER_SECONDS
from paceline.agent.node import SurveyReply, fingerprint
from paceline.agent.requests import CONNECT_SECONDS
from paceline.containers.mounts import parse_mounts
from paceline.launch.nodes import SILENCE_SECONDS, Nodes
from paceline.launch.preflight import problems
from paceline.launch.preflight.checker import NodeChecker
from paceline.launch.preflight.images import check_runtimes, distribute_image
from paceline.launch.preflight.problems import NodeProblem
from paceline.records.base import Arm, Record, Say
from paceline.records.evidence import Node
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.images.tools import ENGINES, short_id

SETUP_SECONDS = 600
_PROBE_SECONDS = 15

CheckStatus = Literal["ok", "warning", "failed"]


class Check(Record, frozen=True):
    # A node's host, or for `doctor` a part of this machine.
    name: str
    status: CheckStatus
    # What is wrong with it, or else what it has.
    detail: str


def preflight(
    nodes: Nodes, spec: Spec, stacks: Mapping[Arm, PreparedStack], *, work: Path, say: Say
) -> tuple[Check, ...]:
    """Run the setup commands, and check each node's hardware, container runtime, network and images.

    Images travel last, and only if all nodes are healthy: nobody should wait for a pull to hear of a bad node.
    """
    checker = NodeChecker(nodes, spec)
    # A local run's images have just been prepared, by this machine's own runtime. Only enroot may have to unpack one.
    started = [stack.image for stack in stacks.values() if stack.image and stack.in_container]
    images = {image.id: image for image in started if nodes.remote or image.runtime == "enroot"}
    for command in spec.cluster.setup:
        checker.run(f"its setup command '{command}' failed", ["/bin/sh", "-c", command], seconds=SETUP_SECONDS)
    facts = _survey(checker, spec, stacks, work)
    for node, runtimes in check_runtimes(checker, images.values(), spec).items():
        facts[node] += runtimes
    if len(checker.healthy) > 1:
        _check_network(checker)
    for image in images.values():
        if not checker.any_failed:
            distribute_image(checker, image, spec, work=work, say=say)
            for node in checker.healthy:
                facts[node].append(f"image {short_id(image.id)[:12]}")
    checks = tuple(_check(machine, checker.problems[node], facts[node]) for node, machine in enumerate(nodes.machines))
    for check in checks:
        if nodes.remote or check.status != "ok":
            say(f"{check.name}: {check.status}: {check.detail}")
    return checks


def _check(machine: Node, found: list[NodeProblem], facts: list[str]) -> Check:
    if fatal := [problem.text.rstrip(".") for problem in found if problem.fatal]:
        return Check(name=machine.host, status="failed", detail="; ".join(fatal))
    detail = "; ".join([*(problem.text for problem in found), ", ".join(facts)])
    return Check(name=machine.host, status="warning" if found else "ok", detail=detail)


def _survey(checker: NodeChecker, spec: Spec, stacks: Mapping[Arm, PreparedStack], work: Path) -> list[list[str]]:
    """Check each node's GPUs, disks, limits and shared files. Returns a few words on each node."""
    nodes, remote = checker.nodes, checker.nodes.remote
    paths = dict(_needed_paths(spec, stacks)) if remote else {}
    overridden = set.intersection(*({*spec.workload.env, *spec.stack(arm).env} for arm in stacks))
    request = protocol.SurveyRequest(kind="survey", work=str(work), paths=list(paths), overridden=sorted(overridden))
    surveys: dict[int, SurveyReply] = checker.ask_all(
        "it cannot use the run folder or its disks", request, seconds=SILENCE_SECONDS + ANSWER_SECONDS
    )
    # Docker's engine sets a container's limits, whatever the user's are.
    user_limits_apply = any(
        not s.image or s.image.runtime != "docker" or (s.image.rootless and not remote) for s in stacks.values()
    )
    facts: list[list[str]] = [[] for _ in nodes.machines]
    machines = list(nodes.machines)
    for node, survey in surveys.items():
        # Setup may have loaded the GPUs' driver.
        machines[node] = machine = Node.model_validate({**survey["machine"], "host": machines[node].host})
        facts[node].append(problems.describe_survey(machine, survey))
        checker.add(node, *problems.resource_shortages(machine, survey, exclusive=remote))
        if user_limits_apply:
            checker.add(node, *problems.low_limits(survey, spec.workload.limits, together=not nodes.one_machine))
        for path, found in survey["fingerprints"].items():
            if found is None:
                need = (
                    "be on a file system that the nodes share"
                    if spec.cluster.shares_files
                    else "be there to be mounted"
                )
                checker.add(node, NodeProblem(f"it has no {path}, which must {need}"))
            elif paths[path] not in (None, found):
                checker.add(node, NodeProblem(f"its {path} is not the image that was prepared"))
    nodes.machines = tuple(machines)
    for node, problem in problems.gpu_problems(machines, surveys, spec):
        checker.add(node, problem)
    return facts


def _needed_paths(spec: Spec, stacks: Mapping[Arm, PreparedStack]) -> Iterator[tuple[str, str | None]]:
    """Yield the paths that every node must have, each with its fingerprint if its content matters."""
    for arm, stack in stacks.items():
        if stack.in_container:
            yield from ((str(mount.source), None) for mount in parse_mounts(spec.stack(arm).mounts, spec.folder))
    if not spec.cluster.shares_files:
        return
    yield str(spec.folder), None
    for stack in stacks.values():
        if not (image := stack.image):
            yield stack.python, None
        elif image.runtime not in ENGINES:
            yield from ((path, fingerprint(Path(path))) for path in (str(image.file), *image.overlays))


def _check_network(checker: NodeChecker) -> None:
    """Have each node open a port for a moment, and connect to some of the others'."""
    coordinator = checker.nodes.coordinator_host
    listen = protocol.ListenRequest(kind="listen", coordinator=coordinator)
    ports: dict[int, protocol.ListenReply] = checker.ask_all(
        f"it has no route to {coordinator}", listen, seconds=SILENCE_SECONDS
    )
    listening = sorted(ports)
    calls = {
        node: protocol.ConnectRequest(kind="connect", peers=[(peer, ports[peer]) for peer in peers])
        for node in listening
        if (peers := problems.peers_of(node, listening))
    }
    replies: dict[int, protocol.ConnectReply] = checker.ask(
        "it could not call the other nodes", calls, seconds=3 * CONNECT_SECONDS
    )
    checker.ask_all("it could not close its port", protocol.CloseRequest(kind="close"), seconds=SILENCE_SECONDS)
    unreached = {(node, peer): why for node in sorted(replies) for peer, why in replies[node]["unreached"]}
    for node, problem in problems.unreachable_nodes(unreached, [machine.host for machine in checker.nodes.machines]):
        checker.add(node, problem)
