"""The two ways in which an image in Docker's or Podman's store reaches another machine's."""

from pathlib import Path

from paceline.records.image import Image
from paceline.spec.cluster import ClusterSpec
from paceline.stacks.cache import make_once
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.images.resolve import tls_flags
from paceline.stacks.images.tools import run, short_id


def pull_command(image: Image, cluster: ClusterSpec, engine: str | None = None) -> list[str] | None:
    """The command that pulls an image by digest, as a tag may have moved. None if it must travel as an archive."""
    # No registry has an image that Paceline built, or a local one.
    if image.name or not image.digest or cluster.images == "archive":
        return None
    reference, engine = parse_reference(image.reference), engine or image.runtime
    return [engine, "pull", "--quiet", *tls_flags(reference, engine), f"{reference.name}@{image.digest}"]


def save_archive(image: Image, folder: Path) -> Path:
    """Save the image as a tar file in `folder`, unless it is there."""
    name, failure = image.name or image.id, f"Cannot save {image.reference}"
    archive = folder / f"{short_id(image.id)}.tar"
    return make_once(archive, lambda new: run([image.runtime, "save", f"--output={new}", name], failure))
