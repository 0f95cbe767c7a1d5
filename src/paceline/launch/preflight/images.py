"""Finds each node's container runtime, gets the images there, and proves that they are the ones that were prepared."""

import platform
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from paceline.agent.protocol import SOCKET_NAME, ContainerHostRequest, RunReply
from paceline.containers import container_command
from paceline.containers.commands import ENROOT_RC, ContainerCommand
from paceline.containers.host import ContainerHost
from paceline.containers.runtimes import PROBES
from paceline.launch.preflight.checker import NodeChecker
from paceline.launch.preflight.problems import NodeProblem
from paceline.records.base import Say
from paceline.records.counts import count
from paceline.records.image import Image
from paceline.spec.model import Spec
from paceline.stacks.cache import cache_folder, scratch_folder
from paceline.stacks.images.shipping import pull_command, save_archive
from paceline.stacks.images.tools import ENGINES, short_id

_TRANSFER_SECONDS = 3600
_PROBE_SECONDS = 15
# A node's store may hold hundreds of images.
_SEARCH_SECONDS = 120
# The first start of a large image may have to map or mount all of it.
_START_SECONDS = 300
_STORE_SCRIPT = "hook/_paceline_agent/scripts/image_store.py"
# Its arguments are the agent's socket, the agent's network if that matters, and the GPUs' device if there is one.
_TRIAL = """
[ -S "$1" ] || echo amiss:folder
[ -z "$2" ] || [ "$(readlink /proc/self/ns/net || echo "$2")" = "$2" ] || echo amiss:network
[ -z "$3" ] || [ -w "$3" ] || echo amiss:device
"""
_AMISS = {
    "folder": "do not see its temporary folder. Docker from a snap has its own, and DOCKER_HOST may lead elsewhere",
    "network": "are not on its network, as with rootless Docker before 29.5. Update that, or change cluster.runtime",
    "device": "may not use its GPUs' driver. Join the group that owns the device. Podman keeps groups only with crun",
}


def check_runtimes(checker: NodeChecker, images: Collection[Image], spec: Spec) -> dict[int, list[str]]:
    """Ask each node what its containers' commands depend on. Returns the runtimes that each will use."""
    if not images:
        return {}
    hosts, request = checker.nodes.container_hosts, ContainerHostRequest(kind="container_host")
    for node, facts in checker.ask_all("it cannot list its devices", request, seconds=_PROBE_SECONDS).items():
        hosts[node] = ContainerHost(**facts)
        if facts["architecture"] != platform.machine():
            problem = f"it is {facts['architecture']}, and images are prepared for the machine that starts the run"
            checker.add(node, NodeProblem(f"{problem}, which is {platform.machine()}. Start it on one like the nodes"))
    used: dict[int, list[str]] = {node: [] for node in hosts}
    for wanted in sorted({image.runtime for image in images}):
        for node, runtime in _find_runtime(checker, wanted, spec).items():
            used[node].append(runtime)
    for node in checker.healthy:
        for name, least in spec.workload.limits.items():
            if hosts[node].rootless and 0 <= (hard := hosts[node].docker_limits[name]) < least:
                problem = f"its rootless Docker has a hard limit of {name}={hard}, and the workload needs {least}"
                checker.add(node, NodeProblem(f"{problem}. Raise Limit{name.upper()} in the engine's unit"))
    return used


def _find_runtime(checker: NodeChecker, wanted: str, spec: Spec) -> dict[int, str]:
    """Find the runtime that starts `wanted`'s images on each node. With `auto`, either engine takes the other's."""
    hosts, found, nodes = checker.nodes.container_hosts, {}, checker.healthy
    failures: dict[int, str] = {}
    for runtime in dict.fromkeys((wanted, *PROBES)):
        request = checker.run_request(PROBES[runtime], seconds=_PROBE_SECONDS)
        for node, response in checker.nodes.ask(dict.fromkeys(nodes, request), seconds=_PROBE_SECONDS + 3).items():
            # Some Docker clients exit with 0 when they reach no engine.
            if response["failure"] is not None or not response["reply"]["output"]:
                why = response["failure"] or response["reply"]["errors"] or "it gave no version"
                failures.setdefault(node, f"{wanted} does not work: {why.rstrip('.')}")
                continue
            nodes.remove(node)
            stands_in = spec.cluster.runtime == "auto" and runtime in ENGINES and wanted in ENGINES
            if runtime != wanted and not stands_in:
                remedy = f"{runtime} does: set cluster.runtime to it, and have it on the machine that starts the run"
                checker.add(node, NodeProblem(f"{failures[node]}. {remedy}"))
                continue
            found[node] = runtime
            if runtime in ENGINES:
                hosts[node] = replace(hosts[node], engine=runtime, rootless="rootless" in response["reply"]["output"])
    for node in nodes:
        checker.add(node, NodeProblem(checker.nodes.lost.get(node, failures[node])))
    return found


def distribute_image(checker: NodeChecker, image: Image, spec: Spec, *, work: Path, say: Say) -> None:
    """Get the image to the nodes that lack it, and try it on every node."""
    if image.runtime in ENGINES:
        _fill_stores(checker, image, spec, work, say)
    else:
        # Where the nodes share these files, the survey has compared them.
        layers = [f"{overlay}.sqsh" for overlay in image.overlays]
        for path in (image.file, *(layers if image.runtime == "apptainer" else (*image.overlays, ENROOT_RC))):
            checker.nodes.send_tree(Path(str(path)), checker.healthy)
    _try_starting(checker, image, spec, say)


def _fill_stores(checker: NodeChecker, image: Image, spec: Spec, work: Path, say: Say) -> None:
    hosts, name, shared = checker.nodes.container_hosts, image.name or image.reference, spec.cluster.shares_files
    missing = _nodes_without(checker, image, checker.healthy)
    if missing and pull_command(image, spec.cluster):
        say(f"Pulling {name} on {count(len(missing), 'node')}.")
        pulls = {node: pull_command(image, spec.cluster, hosts[node].engine) or [] for node in missing}
        # A job no longer has the image to send instead.
        failure = f"it cannot pull {name}, which 'images: archive' under cluster would send it" if shared else None
        _run_each(checker, failure, pulls, _TRANSFER_SECONDS)
        missing = _nodes_without(checker, image, missing)
    if missing and not (shared and pull_command(image, spec.cluster)):
        say(f"Sending {name} to {count(len(missing), 'node')} as an archive.")
        with scratch_folder(work if shared else cache_folder("images")) as scratch:
            archive = Path(image.archive or save_archive(image, scratch))
            checker.nodes.send_tree(archive, missing)
            loads = {node: [str(hosts[node].engine), "load", "--quiet", f"--input={archive}"] for node in missing}
            _run_each(checker, f"it cannot load {name}", loads, _TRANSFER_SECONDS)
        missing = _nodes_without(checker, image, missing)
    for node in missing:
        checker.add(node, NodeProblem(f"it received {name}, but has no image with its layers and settings"))


def _nodes_without(checker: NodeChecker, image: Image, nodes: Sequence[int]) -> list[int]:
    """Note the ID by which each of these nodes knows the image, and return the healthy ones that lack it."""
    hosts, searches = checker.nodes.container_hosts, {}
    for node in set(nodes).intersection(checker.healthy):
        script = [hosts[node].python, "-I", "-S", str(checker.nodes.folders[node] / _STORE_SCRIPT)]
        searches[node] = [*script, str(hosts[node].engine), image.id, image.content or ""]
    for node, reply in _run_each(checker, "it cannot list its images", searches, _SEARCH_SECONDS).items():
        if reply["output"]:
            hosts[node] = replace(hosts[node], image_ids={**hosts[node].image_ids, image.id: reply["output"]})
    return [node for node in checker.healthy if node in nodes and image.id not in hosts[node].image_ids]


def _run_each(
    checker: NodeChecker, failure: str | None, commands: Mapping[int, Sequence[str]], seconds: float
) -> dict[int, RunReply]:
    requests = {node: checker.run_request(argv, seconds=seconds) for node, argv in commands.items()}
    return checker.ask(failure, requests, seconds=seconds + 3)


def _try_starting(checker: NodeChecker, image: Image, spec: Spec, say: Say) -> None:
    """Start a container, as a runtime may answer and still be unable to start one, or to give it what a rank needs."""
    trials = {node: _trial(checker, node, image, spec) for node in checker.healthy}
    unpacking = {
        node: checker.run_request(trial.unpack, seconds=_TRANSFER_SECONDS, env=trial.env)
        for node, trial in trials.items()
        if trial.unpack
    }
    if unpacking:
        say(f"Unpacking {image.label}, unless that was done before, on {count(len(unpacking), 'node')}.")
        checker.ask(f"it cannot unpack {image.label}", unpacking, seconds=_TRANSFER_SECONDS + 3)
    requests = {
        node: checker.run_request(trials[node].argv, seconds=_START_SECONDS, env=trials[node].env)
        for node in checker.healthy
    }
    responses = checker.nodes.ask(requests, seconds=_START_SECONDS + 3)
    for node, response in responses.items():
        if response["failure"] is None:
            for what in re.findall(r"amiss:(\w+)", response["reply"]["output"]):
                checker.add(node, NodeProblem(f"its containers {_AMISS[what]}"))
        # An image for a plain program may have no shell.
        elif "/bin/sh" not in response["failure"]:
            checker.add(node, NodeProblem(f"it cannot start {image.label}: {response['failure']}"))
    # A client that was killed for taking too long has left its container.
    failed = [node for node, response in responses.items() if response["failure"] and trials[node].cleanup]
    _run_each(checker, None, {node: trials[node].cleanup for node in failed}, _PROBE_SECONDS)


def _trial(checker: NodeChecker, node: int, image: Image, spec: Spec) -> ContainerCommand:
    nodes = checker.nodes
    host, folder, gpus = nodes.container_hosts[node], nodes.folders[node], nodes.machines[node].gpus
    driver = host.driver_devices.get(gpus[0].vendor, "") if gpus else ""
    network = host.network if spec.cluster.nodes > 1 else ""
    return container_command(
        image,
        ["/bin/sh", "-c", _TRIAL, "sh", str(folder / SOCKET_NAME), network, driver],
        env={},
        secrets=(),
        mounts=[str(folder)],
        workdir=Path("/"),
        gpus=gpus,
        name=f"{folder.name}-{short_id(image.id)}",
        limits={str(name): value for name, value in spec.workload.limits.items()},
        host=host,
        options=spec.cluster.container_options,
    )
