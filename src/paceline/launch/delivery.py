"""Gets an image into each node's own store, and proves that it is the one that was prepared."""

from collections.abc import Sequence
from pathlib import Path

from paceline.containers import contain
from paceline.launch.readiness import Finding
from paceline.launch.rounds import Rounds
from paceline.records.base import Say
from paceline.records.image import Image
from paceline.spec.model import Spec
from paceline.stacks.images.shipping import pull_command, save_archive
from paceline.stacks.images.tools import ENGINES, short

_TRANSFER_SECONDS = 3600
_INSPECT_SECONDS = 15
# The first start of a large image may have to map or mount all of it.
_START_SECONDS = 300


def deliver(rounds: Rounds, image: Image, spec: Spec, *, work: Path, say: Say) -> None:
    """The other runtimes run a file that the nodes share, which has been compared already."""
    if image.runtime in ENGINES and (missing := _without(rounds, image, rounds.sound)):
        name, count = image.name or image.reference, f"{len(missing)} node{'s' * (len(missing) > 1)}"
        if pull := pull_command(image, spec.cluster):
            say(f"Pulling {name} on {count}.")
            done = rounds.run(f"it cannot pull {name}", pull, on=missing, seconds=_TRANSFER_SECONDS)
        else:
            say(f"Sending {name} to {count} as an archive.")
            archive = Path(image.archive or save_archive(image, work))
            load = [image.runtime, "load", "--quiet", f"--input={archive}"]
            done = rounds.run(f"it cannot load {name}", load, on=missing, seconds=_TRANSFER_SECONDS)
        for node in _without(rounds, image, list(done)):
            rounds.note(node, Finding(f"it received {name}, but has no image with its ID, {short(image.id)}"))
    _start(rounds, image)


def _without(rounds: Rounds, image: Image, nodes: Sequence[int]) -> list[int]:
    argv = [image.runtime, "image", "inspect", "--format={{.Id}}", image.id]
    answers = rounds.run(None, argv, on=nodes, seconds=_INSPECT_SECONDS)
    having = {node for node, answer in answers.items() if answer["output"].endswith(image.id.removeprefix("sha256:"))}
    return [node for node in rounds.sound if node in nodes and node not in having]


def _start(rounds: Rounds, image: Image) -> None:
    """A runtime may answer and still be unable to start a container, or to give it the GPUs."""
    requests = {}
    for node in rounds.sound:
        contained = contain(
            image,
            ["/bin/sh", "-c", ":"],
            env={},
            secrets=(),
            mounts=(),
            workdir=Path("/"),
            gpus=rounds.nodes.machines[node].gpus,
            name=f"{rounds.nodes.folders[node].name}-{short(image.id)}",
            limits={},
        )
        requests[node] = rounds.command(contained.argv, seconds=_START_SECONDS, env=contained.env)
    for node, answer in rounds.nodes.ask("run", requests, seconds=_START_SECONDS + 3).items():
        # An image for a plain program may have no shell.
        if "failure" in answer and "/bin/sh" not in answer["failure"]:
            rounds.note(node, Finding(f"it cannot start {image.reference}: {answer['failure']}"))
