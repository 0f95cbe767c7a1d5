"""Gets an image into each node's own store, and proves that it is the one that was prepared."""

from collections.abc import Sequence
from pathlib import Path

from paceline.containers import container_command
from paceline.launch.preflight.checker import NodeChecker
from paceline.launch.preflight.problems import NodeProblem
from paceline.records.base import Say
from paceline.records.counts import count
from paceline.records.image import Image
from paceline.spec.model import Spec
from paceline.stacks.images.shipping import pull_command, save_archive
from paceline.stacks.images.tools import ENGINES, short_id

_TRANSFER_SECONDS = 3600
_INSPECT_SECONDS = 15
# The first start of a large image may have to map or mount all of it.
_START_SECONDS = 300


def distribute_image(checker: NodeChecker, image: Image, spec: Spec, *, work: Path, say: Say) -> None:
    """Pull or load the image where it is missing, and try it on every node.

    Apptainer and enroot run a file that the nodes share, which the survey has compared already.
    """
    if image.runtime in ENGINES and (missing := _nodes_without(checker, image, checker.healthy)):
        name, targets = image.name or image.reference, count(len(missing), "node")
        if pull := pull_command(image, spec.cluster):
            say(f"Pulling {name} on {targets}.")
            done = checker.run(f"it cannot pull {name}", pull, on=missing, seconds=_TRANSFER_SECONDS)
        else:
            say(f"Sending {name} to {targets} as an archive.")
            archive = Path(image.archive or save_archive(image, work))
            load = [image.runtime, "load", "--quiet", f"--input={archive}"]
            done = checker.run(f"it cannot load {name}", load, on=missing, seconds=_TRANSFER_SECONDS)
        for node in _nodes_without(checker, image, list(done)):
            checker.add(node, NodeProblem(f"it received {name}, but has no image with its ID, {short_id(image.id)}"))
    _try_starting(checker, image)


def _nodes_without(checker: NodeChecker, image: Image, nodes: Sequence[int]) -> list[int]:
    argv = [image.runtime, "image", "inspect", "--format={{.Id}}", image.id]
    responses = checker.run(None, argv, on=nodes, seconds=_INSPECT_SECONDS)
    having = {
        node for node, response in responses.items() if response["output"].endswith(image.id.removeprefix("sha256:"))
    }
    return [node for node in checker.healthy if node in nodes and node not in having]


def _try_starting(checker: NodeChecker, image: Image) -> None:
    """Start an empty container, as a runtime may answer and still be unable to start one, or to give it the GPUs."""
    requests = {}
    for node in checker.healthy:
        contained = container_command(
            image,
            ["/bin/sh", "-c", ":"],
            env={},
            secrets=(),
            mounts=(),
            workdir=Path("/"),
            gpus=checker.nodes.machines[node].gpus,
            name=f"{checker.nodes.folders[node].name}-{short_id(image.id)}",
            limits={},
        )
        requests[node] = checker.run_request(contained.argv, seconds=_START_SECONDS, env=contained.env)
    for node, response in checker.nodes.ask(requests, seconds=_START_SECONDS + 3).items():
        # An image for a plain program may have no shell.
        if response["failure"] is not None and "/bin/sh" not in response["failure"]:
            checker.add(node, NodeProblem(f"it cannot start {image.reference}: {response['failure']}"))
