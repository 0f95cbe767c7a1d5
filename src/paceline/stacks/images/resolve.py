"""From the name in a spec to one image on this machine."""

import re
from pathlib import Path
from typing import NamedTuple

from paceline.containers import pick_runtime
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError
from paceline.records.image import Image
from paceline.stacks.cache import make_once
from paceline.stacks.images.files import image_path, open_file, runtime_of
from paceline.stacks.images.reference import Reference, parse_reference
from paceline.stacks.images.registry import ARCHITECTURE, resolve_digest
from paceline.stacks.images.tools import ENGINES, cache_path, inspect, run, short_id


class NotedImage(NamedTuple):
    """An image, and what the result must say about it."""

    image: Image
    notes: tuple[str, ...] = ()


def resolve_image(text: str, *, runtime: str, folder: Path, say: Say, dry_run: bool) -> NotedImage:
    """Pick a runtime, and find, pull or load the image that a spec names."""
    path = image_path(text, folder)
    if path and runtime == "auto":
        runtime = runtime_of(path) or "auto"
    runtime = pick_runtime(runtime)
    if path:
        base = _local_image(open_file(text, path, runtime, say=say, dry_run=dry_run))
    elif runtime in ENGINES:
        base = _resolve_in_engine(text, runtime, say=say, dry_run=dry_run)
    else:
        base = NotedImage(_resolve_as_file(text, runtime, say=say, dry_run=dry_run))
    details = inspect(runtime, base.image.id) if runtime in ENGINES else None
    if details and details["Architecture"] != ARCHITECTURE:
        raise InputError(
            f"{text} is built for {details['Architecture']}, but this machine is {ARCHITECTURE}. "
            "Choose an image that is built for it."
        )
    if runtime == "docker" and "rootless" in run(["docker", "info", "--format={{.SecurityOptions}}"], text):
        return base._replace(image=base.image.model_copy(update={"rootless": True}))
    return base


def _local_image(image: Image, *why: str) -> NotedImage:
    note = f"{image.reference} is a local image, so it has no digest to pin. Its ID is {short_id(image.id)}."
    return NotedImage(image, (note, *why))


def _resolve_in_engine(text: str, runtime: str, *, say: Say, dry_run: bool) -> NotedImage:
    reference = parse_reference(text)
    stored = inspect(runtime, reference.local_name)
    image = Image(reference=text, runtime=runtime, id=stored["Id"] if stored else "")
    if stored and reference.digest:
        return NotedImage(image.model_copy(update={"digest": reference.digest}))
    local_only = re.fullmatch(r"(sha256:)?[0-9a-f]{12,64}", text) or reference.registry == "localhost"
    # Podman files what it builds under localhost/, and Docker gives it no digest.
    podman_built = {f"localhost/{reference.local_name.partition(':')[0]}:{reference.tag}"}
    if stored and (local_only or not stored.get("RepoDigests") or podman_built & set(stored["RepoTags"])):
        return _local_image(image)
    if local_only:
        raise InputError(f"{runtime} has no image {text}. See '{runtime} images', or build or load it first.")
    try:
        digest = resolve_digest(reference, runtime)
    except PacelineError as error:
        if stored:
            return _local_image(image, f"It may be out of date, as its registry did not confirm it: {error}")
        raise
    pinned = f"{reference.name}@{digest}"
    pulled = inspect(runtime, pinned)
    if not pulled and not dry_run:
        say(f"Pulling {pinned}.")
        run([runtime, "pull", "--quiet", *tls_flags(reference, runtime), pinned], f"Cannot pull {text}")
        pulled = inspect(runtime, pinned)
    image_id = pulled["Id"] if pulled else digest
    image = Image(reference=text, runtime=runtime, id=image_id, digest=digest, present=bool(pulled))
    if stored and stored["Id"] != image.id:
        other = short_id(stored["Id"])
        unused = f"The other image of that name here, {other}, is not used: name it by that ID to run it."
        return NotedImage(image, (f"{text} is {digest} in its registry. {unused}",))
    return NotedImage(image)


def tls_flags(reference: Reference, runtime: str) -> list[str]:
    """The flags that allow a registry without TLS. Docker has none: its engine decides."""
    flags = {"podman": ["--tls-verify=false"], "apptainer": ["--no-https"]}
    return flags.get(runtime, []) if reference.plain_http else []


def _resolve_as_file(text: str, runtime: str, *, say: Say, dry_run: bool) -> Image:
    reference = parse_reference(text)
    if reference.registry == "localhost":
        raise InputError(f"{runtime} cannot see {text} in Podman's store. Push it, or 'podman save' it to a .tar.")
    suffix = f"-{ARCHITECTURE}{'.sif' if runtime == 'apptainer' else '.sqsh'}"
    digest = reference.digest
    if not (digest and cache_path(short_id(digest) + suffix).exists()):
        digest = resolve_digest(reference, runtime)
    file = cache_path(short_id(digest) + suffix)

    def pull(made: Path) -> None:
        say(f"Pulling {reference.name}@{digest}.")
        env = {"ENROOT_ALLOW_HTTP": "yes"} if reference.plain_http else {}
        run(file_pull_command(reference, digest, runtime, made), f"Cannot pull {text}", env=env)

    if not dry_run:
        make_once(file, pull)
    return Image(reference=text, runtime=runtime, id=digest, digest=digest, file=str(file), present=file.exists())


def file_pull_command(reference: Reference, digest: str, runtime: str, file: Path) -> list[str]:
    """The command with which Apptainer or enroot pulls an image into a file."""
    if runtime == "apptainer":
        source = f"docker://{reference.name}@{digest}"
        return ["apptainer", "pull", "--disable-cache", *tls_flags(reference, runtime), str(file), source]
    # Every release of enroot takes a digest in the place of the tag; only new ones take @DIGEST.
    host = reference.registry.replace("docker.io", "registry-1.docker.io")
    return ["enroot", "import", f"--output={file}", f"docker://{host}#{reference.repository}:{digest}"]
