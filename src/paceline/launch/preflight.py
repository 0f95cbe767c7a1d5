"""Every node is set up and checked before anything is launched, so that a bad one is named and not JAX."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from paceline.agent.errands import DIAL_SECONDS
from paceline.agent.node import fingerprint
from paceline.containers.here import PROBES
from paceline.containers.mounts import parse_mounts
from paceline.launch.delivery import deliver
from paceline.launch.nodes import SILENCE_SECONDS, Nodes
from paceline.launch.readiness import Finding, cut_off, describe, lacking_room, low_limits, peers_of, unlike_the_rest
from paceline.launch.rounds import Rounds
from paceline.records.base import Arm, Record, Say
from paceline.records.evidence import Node
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.images.tools import ENGINES, short

SETUP_SECONDS = 600
_PROBE_SECONDS = 15


class NodeCheck(Record, frozen=True):
    host: str
    status: Literal["ok", "warning", "failed"]
    # What is wrong with it, or else what it has.
    detail: str

    @property
    def line(self) -> str:
        return f"{self.host}: {self.status}: {self.detail}"


class Preflight(Record, frozen=True):
    checks: tuple[NodeCheck, ...]

    @property
    def bad_hosts(self) -> tuple[str, ...]:
        return tuple(check.host for check in self.checks if check.status == "failed")

    @property
    def problems(self) -> tuple[str, ...]:
        """A sentence for each bad node."""
        return tuple(
            f"Node {each.host} is not ready: {each.detail}." for each in self.checks if each.status == "failed"
        )


def preflight(nodes: Nodes, spec: Spec, stacks: Mapping[Arm, PreparedStack], *, work: Path, say: Say) -> Preflight:
    """Images travel last, and only if all nodes are sound: nobody should wait for a pull to hear of a bad node."""
    rounds = Rounds(nodes, spec)
    remote = spec.cluster.kind != "local"
    images = {stack.image.id: stack.image for stack in stacks.values() if stack.image}
    for command in spec.cluster.setup:
        rounds.run(f"its setup command '{command}' failed", ["/bin/sh", "-c", command], seconds=SETUP_SECONDS)
    facts = _survey(rounds, spec, stacks, work)
    # This machine's runtime has just prepared the images.
    for runtime in sorted({image.runtime for image in images.values()} if remote else ()):
        for node, answer in rounds.run(f"{runtime} does not work", PROBES[runtime], seconds=_PROBE_SECONDS).items():
            if not answer["output"]:  # Some Docker clients exit with 0 when they reach no engine.
                rounds.note(node, Finding(f"{runtime} does not work: {answer['errors'] or 'it gave no version'}"))
            facts[node].append(runtime)
    if len(rounds.sound) > 1:
        _call_each_other(rounds, nodes)
    for image in images.values() if remote else ():
        if not rounds.failed:
            deliver(rounds, image, spec, work=work, say=say)
            for node in rounds.sound:
                facts[node].append(f"image {short(image.id)[:12]}")
    checks = tuple(_check(machine, rounds.findings[node], facts[node]) for node, machine in enumerate(nodes.machines))
    for check in checks:
        if remote or check.status != "ok":
            say(check.line)
    return Preflight(checks=checks)


def _check(machine: Node, findings: list[Finding], facts: list[str]) -> NodeCheck:
    if fatal := [finding.text.rstrip(".") for finding in findings if finding.fatal]:
        return NodeCheck(host=machine.host, status="failed", detail="; ".join(fatal))
    detail = "; ".join([*(finding.text for finding in findings), ", ".join(facts)])
    return NodeCheck(host=machine.host, status="warning" if findings else "ok", detail=detail)


def _survey(rounds: Rounds, spec: Spec, stacks: Mapping[Arm, PreparedStack], work: Path) -> list[list[str]]:
    """Notes what is wrong, and returns a few words on each node."""
    nodes, remote = rounds.nodes, spec.cluster.kind != "local"
    paths = dict(_needed_paths(spec, stacks)) if remote else {}
    request = {"work": str(work), "paths": list(paths)}
    surveys = rounds.ask("it cannot use the run folder or its disks", "survey", request, seconds=SILENCE_SECONDS)
    # Docker's engine sets a container's limits, whatever the user's are.
    bound = any(not s.image or s.image.runtime != "docker" or s.image.rootless for s in stacks.values())
    facts: list[list[str]] = [[] for _ in nodes.machines]
    machines = list(nodes.machines)
    for node, survey in surveys.items():
        # Setup may have loaded the GPUs' driver.
        machines[node] = machine = Node.model_validate(survey["machine"] | {"host": machines[node].host})
        facts[node].append(describe(machine, survey))
        rounds.note(node, *lacking_room(machine, survey, exclusive=remote))
        rounds.note(node, *low_limits(survey, spec.workload.limits, together=not nodes.one_machine) if bound else ())
        for path, found in survey["prints"].items():
            if found is None:
                rounds.note(node, Finding(f"it has no {path}, which must be on a file system that the nodes share"))
            elif paths[path] not in (None, found):
                rounds.note(node, Finding(f"its {path} is not the image that was prepared"))
    nodes.machines = tuple(machines)
    for node, finding in unlike_the_rest(machines, spec.cluster.gpus if remote else None):
        rounds.note(node, finding)
    return facts


def _needed_paths(spec: Spec, stacks: Mapping[Arm, PreparedStack]) -> Iterator[tuple[str, str | None]]:
    """Each with its fingerprint, if its content matters."""
    yield str(spec.folder), None
    for arm, stack in stacks.items():
        if not (image := stack.image):
            yield stack.python, None
            continue
        yield from ((str(mount.source), None) for mount in parse_mounts(spec.stack(arm).mounts, spec.folder))
        if image.runtime not in ENGINES:
            yield from ((path, fingerprint(Path(path))) for path in (str(image.file), *image.overlays))


def _call_each_other(rounds: Rounds, nodes: Nodes) -> None:
    coordinator = {"coordinator": nodes.coordinator_host}
    ports = rounds.ask(f"it has no route to {nodes.coordinator_host}", "listen", coordinator, seconds=SILENCE_SECONDS)
    listening = sorted(ports)
    calls = {
        node: {"peers": [(peer, ports[peer]["address"], ports[peer]["port"]) for peer in peers]}
        for node in listening
        if (peers := peers_of(node, listening))
    }
    answers = rounds.ask_each("it could not call the other nodes", "dial", calls, seconds=3 * DIAL_SECONDS)
    rounds.ask("it could not close its port", "hang_up", {}, seconds=SILENCE_SECONDS)
    unreached = {(node, peer): why for node in sorted(answers) for peer, why in answers[node]["unreached"]}
    for node, finding in cut_off(unreached, [machine.host for machine in nodes.machines]):
        rounds.note(node, finding)
