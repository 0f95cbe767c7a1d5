"""Images that come as files: Apptainer's, enroot's, and what `docker save` writes."""

import re
import tarfile
from pathlib import Path, PurePosixPath
from posixpath import normpath

from paceline.records.base import Say
from paceline.records.errors import InputError
from paceline.records.image import Image
from paceline.stacks.cache import hash_of, make_once
from paceline.stacks.images.layers import image_name
from paceline.stacks.images.tools import ENGINES, cache_path, inspect, run, short_id

SUFFIXES = (".sif", ".sqsh", ".squashfs", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
# The offset and the bytes that mark each runtime's file.
_MAGIC = {"apptainer": (32, b"SIF_MAGIC"), "enroot": (0, b"hsqs")}


def image_path(reference: str, folder: Path) -> Path | None:
    """Find the file that a reference stands for. None if it is an image's name."""
    text = re.sub(r"^(docker|oci)-archive:", "", reference)
    if text == reference and not text.lower().endswith(SUFFIXES) and not text.startswith(("/", ".", "~")):
        return None
    path = folder / Path(text).expanduser()
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"The image {path} {problem}. Give a .sif, a .sqsh, or a .tar from 'docker save'.")
    return path.resolve()


def runtime_of(path: Path) -> str | None:
    """The one runtime that reads this file, or None for an archive."""
    with path.open("rb") as file:
        head = file.read(64)
    return next((runtime for runtime, (at, mark) in _MAGIC.items() if head.startswith(mark, at)), None)


def open_file(reference: str, path: Path, runtime: str, *, say: Say, dry_run: bool) -> Image:
    """Make an image file ready for the runtime, loading or converting an archive if need be."""
    native = runtime_of(path)
    if native and native != runtime:
        raise InputError(f"{path} is an image for {native}, not {runtime}. Set cluster.runtime to {native}.")
    image = Image(reference=reference, runtime=runtime, id=hash_of(path))
    if native:
        return image.model_copy(update={"file": str(path)})
    if runtime in ENGINES:
        return _load(image, path, say=say, dry_run=dry_run)
    if runtime == "enroot":
        raise InputError(f"enroot cannot read {path}. Give a .sqsh made by 'enroot import', or a registry's name.")
    sif = cache_path(f"{short_id(image.id)}.sif")
    if not sif.exists():
        source = f"{_archive_kind(path)}:{path}"
        if not dry_run:
            say(f"Converting {path} for Apptainer.")
            failure = f"Cannot convert {path}"
            make_once(sif, lambda made: run(["apptainer", "build", made, source], failure, error=InputError))
    return image.model_copy(update={"file": str(sif), "present": sif.exists()})


def _load(image: Image, path: Path, *, say: Say, dry_run: bool) -> Image:
    name = image_name(image.id)
    if not inspect(image.runtime, name):
        _archive_kind(path)
        if dry_run:
            return image.model_copy(update={"present": False})
        say(f"Loading {path}.")
        output = run([image.runtime, "load", f"--input={path}"], f"Cannot load {path}", error=InputError)
        names = re.findall(r"[^\s,]+", " ".join(re.findall(r"^Loaded image[^:]*: (.+)", output, re.M)))
        ids = {details["Id"] for loaded in names if (details := inspect(image.runtime, loaded))}
        if len(ids) != 1:
            raise InputError(f"{path} holds {len(ids)} images. Save just the one to run.")
        run([image.runtime, "tag", *ids, name], f"Cannot name {path}")
    return image.model_copy(update={"id": (inspect(image.runtime, name) or {})["Id"]})


def _archive_kind(path: Path) -> str:
    """Check that a tar file is a safe image archive, and return Apptainer's name for its format."""
    try:
        with tarfile.open(path) as archive:
            members = archive.getmembers()
    except (tarfile.TarError, EOFError):
        raise InputError(
            f"{path} is not an image: neither a SIF file, a squashfs file nor a whole tar archive. "
            "Copy it again, or make one with 'docker save'."
        ) from None
    for member in members:
        start = PurePosixPath(member.name).parent if member.issym() else PurePosixPath()
        for name in map(normpath, (member.name, str(start / member.linkname))):
            if name.partition("/")[0] in ("", ".."):
                raise InputError(
                    f"{path} holds '{member.name}', which leads outside the archive. Make it again with 'docker save'."
                )
    names = {normpath(member.name) for member in members}
    if names.isdisjoint(("manifest.json", "index.json")):
        raise InputError(f"{path} holds files but no image. Make it with 'docker save', not 'docker export'.")
    return "docker-archive" if "manifest.json" in names else "oci-archive"
