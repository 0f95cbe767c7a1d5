"""Making an image from another. Its name follows from the parent and the change, so it is built once."""

import shutil
import stat
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.agent.scripts.image_store import content_of
from paceline.records.base import Say
from paceline.records.errors import PacelineError
from paceline.records.image import Image
from paceline.stacks.cache import cache_folder, content_id, hash_of, make_once, scratch_folder
from paceline.stacks.images.tools import ENGINES, cache_path, inspect, run, short_id


def image_name(key: str) -> str:
    return f"localhost/paceline:{short_id(key)}"


def find_built(parent: Image, key: str) -> Image | None:
    """Find the image that was built under this key, if the engine still has it."""
    details = inspect(parent.runtime, image_name(key))
    return parent.derived(id=details["Id"], content=content_of(details), name=image_name(key)) if details else None


def build_image(
    parent: Image,
    key: str,
    steps: Sequence[str],
    *,
    context: Path | None = None,
    flags: Sequence[str] = (),
    failure: str,
    error: type[PacelineError] = PacelineError,
    secrets: Sequence[str] = (),
) -> Image:
    """Run Containerfile steps on the parent, with Docker or Podman."""
    runtime, start = parent.runtime, parent.id
    if runtime == "docker":
        # BuildKit would take an ID for a name and ask a registry.
        start = image_name(parent.id)
        run(["docker", "tag", parent.id, start], failure)
    own = ["--pull-never", "--force-rm", "--http-proxy=false"] if runtime == "podman" else []
    with scratch_folder(cache_folder("images")) as folder, _clean_up_if_interrupted(parent):
        (folder / "Containerfile").write_text("\n".join([f"FROM {start}", *steps, ""]))
        argv = [runtime, "build", "--no-cache", "--network=host", *own, *flags, f"--tag={image_name(key)}"]
        run([*argv, f"--file={folder}/Containerfile", context or folder], failure, error=error, secrets=secrets)
    if image := find_built(parent, key):
        return image
    raise PacelineError(f"{failure}: {runtime} built it, but {image_name(key)} is not in its store.")


@contextmanager
def _clean_up_if_interrupted(parent: Image) -> Iterator[None]:
    """Remove the working container that Podman keeps when a build is interrupted."""
    if parent.runtime != "podman":
        yield
        return

    def working() -> set[str]:
        argv = ["podman", "ps", "--external", "--format={{.ID}} {{.ImageID}} {{.Command}}"]
        rows = map(str.split, run(argv, "Cannot list containers").splitlines())
        return {row[0] for row in rows if row[2:] == ["buildah"] and row[1][:12] == short_id(parent.id)[:12]}

    before = working()
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        # With more than one, another run is building too, and there is no telling whose is whose.
        if len(left := working() - before) == 1:
            subprocess.run(["podman", "rm", "--force", *left], capture_output=True)
        raise


def add_layer(image: Image, tree: Path, *, say: Say) -> Image:
    """Add one layer with the files and links in `tree`, which stands for the image's root.

    No path in `tree` may lead through what is a link in the image: give /usr/lib, not /lib.
    """
    files = hash_of(tree)
    key = content_id(image.id, files)
    if image.runtime not in ENGINES:
        overlays = (*image.overlays, str(_overlay(tree, files, image.runtime)))
        return image.derived(id=key, overlays=overlays)
    if existing := find_built(image, key):
        return existing
    say(f"Adding a layer to {image.reference} as {image_name(key)}.")
    # With no dates in it, the same layer gives the same ID on every machine.
    flags = ["--timestamp=0", "--layers=false"] if image.runtime == "podman" else []
    # Docker runs it as the user, and its older builder has no --chmod.
    private = any(not path.lstat().st_mode & stat.S_IROTH for path in tree.rglob("*"))
    mode = "--chmod=755 " if private else ""
    failure = f"Cannot add a layer to {image.reference}"
    return build_image(image, key, [f"COPY {mode}. /"], context=tree, flags=flags, failure=failure)


def _overlay(tree: Path, files: str, runtime: str) -> Path:
    folder = make_once(cache_path(f"{short_id(files)}-layer"), lambda made: shutil.copytree(tree, made, symlinks=True))
    if runtime == "apptainer":
        # Only root may use a folder as an overlay where Apptainer is installed setuid.
        flags = ["-all-root", "-root-mode", "755", "-noD", "-noF", "-no-progress"]
        packed = cache_path(f"{folder.name}.sqsh")
        make_once(packed, lambda made: run(["mksquashfs", folder, made, *flags], "Cannot pack a layer"))
    return folder
