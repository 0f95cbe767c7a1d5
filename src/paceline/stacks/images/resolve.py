"""From the name in a spec to one image on this machine."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paceline.agent.scripts.image_store import content_of
from paceline.containers.runtimes import PROBES, pick_runtime
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError
from paceline.records.image import Image
from paceline.stacks.cache import content_id, make_once
from paceline.stacks.images.files import image_path, open_file, runtime_of
from paceline.stacks.images.reference import Reference, parse_reference
from paceline.stacks.images.registry import ARCHITECTURE, RegistryUnavailable, check_platform, resolve_digest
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
    try:
        runtime = pick_runtime(runtime)
    except InputError:
        if not dry_run:
            raise
        return _assume_runtime(text, path, "docker" if runtime == "auto" else runtime)
    if path:
        base = _local_image(open_file(text, path, runtime, say=say, dry_run=dry_run))
    else:
        resolve = _resolve_in_engine if runtime in ENGINES else _resolve_as_file
        try:
            base = resolve(text, runtime, say=say, dry_run=dry_run)
        except RegistryUnavailable as error:
            if not dry_run:
                raise
            return NotedImage(_unresolved(text, None, runtime), (str(error),))
    details = inspect(runtime, base.image.id) if runtime in ENGINES else None
    if details and details["Architecture"] != ARCHITECTURE:
        raise InputError(
            f"{text} is built for {details['Architecture']}, but this machine is {ARCHITECTURE}. "
            "Choose an image that is built for it."
        )
    rootless = runtime == "docker" and "rootless" in run(PROBES["docker"], text)
    found = {"rootless": rootless, "content": content_of(details) if details else None}
    return base._replace(image=base.image.model_copy(update=found))


def _assume_runtime(text: str, path: Path | None, runtime: str) -> NotedImage:
    """Describe an image for a dry run on a machine where no runtime works."""
    note = f"This assumes {runtime}, which does not work on this machine. A run needs it here too, to prepare {text}."
    return NotedImage(_unresolved(text, path, runtime), (note,))


def _unresolved(text: str, path: Path | None, runtime: str) -> Image:
    digest = None if path else parse_reference(text).digest
    file = None
    if runtime not in ENGINES:
        file = path if path and runtime_of(path) else _pulled_file(digest or "DIGEST", runtime)
    id = digest or content_id(text)
    return Image(reference=text, runtime=runtime, id=id, digest=digest, file=str(file) if file else None, present=False)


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
    if stored and (local_only or _was_built_here(reference, stored)):
        return _local_image(image)
    if local_only:
        raise InputError(f"{runtime} has no image {text}. See '{runtime} images', or build or load it first.")
    try:
        digest = resolve_digest(reference, runtime)
    except PacelineError as error:
        if stored:
            return _local_image(image, f"It may be out of date, as its registry did not confirm it: {error}")
        raise
    if stored and stored["Id"] != digest and _registry_lacks(reference, stored, runtime):
        return _local_image(image)
    pinned = f"{reference.name}@{digest}"
    pulled = inspect(runtime, pinned)
    if not pulled and not dry_run:
        say(f"Pulling {pinned}.")
        _pull([runtime, "pull", "--quiet", *tls_flags(reference, runtime), pinned], reference, digest)
        pulled = inspect(runtime, pinned)
    image_id = pulled["Id"] if pulled else digest
    image = Image(reference=text, runtime=runtime, id=image_id, digest=digest, present=bool(pulled))
    if stored and stored["Id"] != image.id:
        other = short_id(stored["Id"])
        unused = f"The other image of that name here, {other}, is not used: name it by that ID to run it."
        return NotedImage(image, (f"{text} is {digest} in its registry. {unused}",))
    return NotedImage(image)


def _was_built_here(reference: Reference, stored: dict[str, Any]) -> bool:
    """Tell from an engine's own record whether an image was built or loaded, and not pulled."""
    # Podman files it under localhost/, and Docker's older store gives it no digest.
    podman_name = f"localhost/{reference.local_name.partition(':')[0]}:{reference.tag}"
    if not stored.get("RepoDigests") or podman_name in (stored.get("RepoTags") or ()):
        return True
    origin = stored.get("Identity") or {}
    return bool(origin.get("Build")) and not origin.get("Pull")


def _registry_lacks(reference: Reference, stored: dict[str, Any], runtime: str) -> bool:
    """Ask whether an image in Docker's containerd store is unknown to its registry, and so was built or loaded here.

    That store gives every image a digest, which is also its ID, and only newer ones record where it came from.
    """
    is_containerd = any(name.endswith(stored["Id"]) for name in stored["RepoDigests"])
    if not is_containerd or (stored.get("Identity") or {}).get("Pull"):
        return False
    try:
        resolve_digest(reference._replace(digest=stored["Id"]), runtime)
    except InputError:
        return True
    return False


def _pull(argv: Sequence[str], reference: Reference, digest: str) -> None:
    env = {"ENROOT_ALLOW_HTTP": "yes"} if reference.plain_http else {}
    try:
        run(argv, f"Cannot pull {reference.local_name}", env=env)
    except PacelineError:
        # Only now, as reading an index counts as a pull.
        with suppress(RegistryUnavailable):
            check_platform(reference._replace(digest=digest), argv[0])
        raise


def tls_flags(reference: Reference, runtime: str) -> list[str]:
    """The flags that allow a registry without TLS. Docker has none: its engine decides."""
    flags = {"podman": ["--tls-verify=false"], "apptainer": ["--no-https"]}
    return flags.get(runtime, []) if reference.plain_http else []


def _resolve_as_file(text: str, runtime: str, *, say: Say, dry_run: bool) -> NotedImage:
    reference = parse_reference(text)
    if reference.registry == "localhost":
        raise InputError(f"{runtime} cannot see {text} in Podman's store. Push it, or 'podman save' it to a .tar.")
    digest = reference.digest
    if not (digest and _pulled_file(digest, runtime).exists()):
        digest = resolve_digest(reference, runtime)
    file = _pulled_file(digest, runtime)

    def pull(made: Path) -> None:
        say(f"Pulling {reference.name}@{digest}.")
        _pull(file_pull_command(reference, digest, runtime, made), reference, digest)

    if not dry_run:
        make_once(file, pull)
    image = Image(reference=text, runtime=runtime, id=digest, digest=digest, file=str(file), present=file.exists())
    return NotedImage(image)


def _pulled_file(digest: str, runtime: str) -> Path:
    return cache_path(f"{short_id(digest)}-{ARCHITECTURE}{'.sif' if runtime == 'apptainer' else '.sqsh'}")


def file_pull_command(reference: Reference, digest: str, runtime: str, file: Path) -> list[str]:
    """The command with which Apptainer or enroot pulls an image into a file."""
    if runtime == "apptainer":
        source = f"docker://{reference.name}@{digest}"
        return ["apptainer", "pull", "--disable-cache", *tls_flags(reference, runtime), str(file), source]
    # Every release of enroot takes a digest in the place of the tag; only new ones take @DIGEST.
    host = reference.registry.replace("docker.io", "registry-1.docker.io")
    return ["enroot", "import", f"--output={file}", f"docker://{host}#{reference.repository}:{digest}"]
