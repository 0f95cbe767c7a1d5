"""An image's files, read from the host."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.records.errors import InputError
from paceline.records.image import Image
from paceline.stacks.cache import hash_of, make_once
from paceline.stacks.images.tools import ENGINES, cache_path, run, short_id


@contextmanager
def image_root(image: Image) -> Iterator[Path]:
    """Give a folder with the image's file system, to read only. Absolute links in it still point at the host."""
    if not image.present:
        raise InputError(f"{image.reference} is not on this machine yet. Run once without --dry-run.")
    failure = f"Cannot read the files of {image.reference}"
    if image.runtime == "podman" and os.getuid() == 0:
        folder = run(["podman", "image", "mount", image.id], failure)
        try:
            yield Path(folder.strip())
        finally:
            run(["podman", "image", "unmount", image.id], failure)
        return
    # Docker's and rootless Podman's mounts are out of the user's sight.
    base = hash_of(Path(image.file)) if image.file else image.id
    root = make_once(cache_path(f"{short_id(base)}-root"), lambda made: _extract(image, made, failure))
    if image.overlays:
        merged = cache_path(f"{short_id(image.id)}-root")
        root = make_once(merged, lambda made: _apply_overlays(root, image.overlays, made, failure))
    yield root


def _extract(image: Image, folder: Path, failure: str) -> None:
    runtime = image.runtime
    if runtime in ENGINES:
        folder.mkdir()
        archive = folder.with_suffix(".tar")
        container = run([runtime, "create", "--pull=never", image.id, "true"], failure).strip()
        try:
            run([runtime, "export", f"--output={archive}", container], failure)
        finally:
            run([runtime, "rm", "--volumes", container], failure)
        flags = ["--no-same-owner", "--delay-directory-restore", "--anchored", "--exclude=dev/*"]
        run(["tar", "-x", *flags, "-f", archive, "-C", folder], failure)
    else:
        file = str(image.file)
        offset = _squashfs_offset(file, failure) if runtime == "apptainer" else "0"
        # Only root could make the device files.
        run(["unsquashfs", "-no-xattrs", "-no-progress", "-o", offset, "-d", folder, "-excludes", file, "dev"], failure)
    # So that the cache can be read, and removed.
    run(["chmod", "-R", "u+rwX,ug-s", folder], failure)


def _squashfs_offset(sif: str, failure: str) -> str:
    found = re.search(r"\|(\d+)-\d+ *\|FS \(Squashfs/\*System", run(["apptainer", "sif", "list", sif], failure))
    if not found:
        raise InputError(f"{failure}: it holds no plain squashfs. Use an image that is not encrypted.")
    return found[1]


def _apply_overlays(root: Path, overlays: tuple[str, ...], folder: Path, failure: str) -> None:
    run(["cp", "-al", root, folder], failure)
    for overlay in overlays:
        run(["cp", "-al", "--remove-destination", f"{overlay}/.", folder], failure)
