"""A stack with an image, made ready to run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paceline.containers import capture
from paceline.containers.mounts import parse_mounts
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.stack import Stack
from paceline.spec.values import package_name
from paceline.stacks.images.packages import add_packages, is_pinned
from paceline.stacks.images.resolve import NotedImage, resolve_image
from paceline.stacks.images.tools import ENGINES, inspect
from paceline.stacks.packages import Package, read_packages


@dataclass
class ImageLookups:
    """What one run has looked up. Both arms share it, so a tag or a branch cannot move between them."""

    bases: dict[str, NotedImage] = field(default_factory=dict)
    packages: dict[str, Package] = field(default_factory=dict)
    # For each base and interpreter, the first arm's packages and image.
    first: dict[tuple[str, str], tuple[dict[str, Package], Image]] = field(default_factory=dict)


def prepare_image(
    stack: Stack,
    *,
    runtime: str,
    folder: Path,
    requires: Sequence[str],
    say: Say,
    dry_run: bool,
    resolved: ImageLookups | None = None,
    shares_files: bool = True,
) -> PreparedStack:
    """Resolve a stack's image and add its packages, with those of `requires` that it lacks. Do the baseline first."""
    resolved, reference = resolved or ImageLookups(), str(stack.image)
    for mount in parse_mounts(stack.mounts, folder):
        # Outside the project, nodes that share no files have their own.
        if not mount.source.exists() and (shares_files or mount.source.is_relative_to(folder)):
            raise InputError(f"The mount {mount.source} does not exist. Write PATH or HOST:/CONTAINER[:ro].")
    for entry in stack.packages:
        if entry not in resolved.packages:
            (resolved.packages[entry],) = read_packages([entry], (), folder=folder)
    if reference not in resolved.bases:
        resolved.bases[reference] = resolve_image(reference, runtime=runtime, folder=folder, say=say, dry_run=dry_run)
    image, notes = resolved.bases[reference]
    inherited = _environment(image) if image.present else {}
    python = _find_python(image, stack) if image.present else stack.python or "python3"
    if stack.packages:
        needs = {package.name: package for package in read_packages((), requires, folder=folder)}
        image, more = _with_packages(image, stack, python, needs, resolved, say=say, dry_run=dry_run)
        notes += more
    if not image.present:
        notes += (f"A dry run pulls and builds nothing, so nothing in {reference} was checked.",)
    return PreparedStack(python=python, image=image, inherited=inherited, notes=notes)


def _environment(image: Image) -> dict[str, str]:
    if image.runtime in ENGINES:
        lines = ((inspect(image.runtime, image.id) or {}).get("Config") or {}).get("Env") or []
    else:
        done = capture(image, ["env", "-0"])
        if done.returncode:
            raise PacelineError(f"{image.runtime} cannot start {image.reference}: {done.stderr.strip()}")
        lines = done.stdout.split("\0")
    return dict(entry.split("=", 1) for entry in lines if "=" in entry)


def _find_python(image: Image, stack: Stack) -> str:
    names = [stack.python] if stack.python else ["python3", "python"]
    done = capture(image, ["/bin/sh", "-c", 'for name; do command -v "$name" && break; done; true', "sh", *names])
    if done.returncode and "/bin/sh" not in done.stderr:
        raise PacelineError(f"{image.runtime} cannot start {image.reference}: {done.stderr.strip()}")
    # A plain program needs no Python, and one in a mount is not there yet.
    if not done.stdout and (stack.packages or (stack.python and not stack.mounts)):
        raise InputError(f"{image.reference} has no {' or '.join(names)}. Set 'python' to its path in the image.")
    return done.stdout.strip() or names[0]


def _with_packages(
    base: Image, stack: Stack, python: str, needs: dict[str, Package], resolved: ImageLookups, say: Say, dry_run: bool
) -> NotedImage:
    """Add a stack's packages. A later arm builds on the first arm's image, so that they differ in nothing else."""
    named = {}
    for entry in stack.packages:
        package = resolved.packages[entry]
        named[package.name] = package._replace(no_deps=package.no_deps or needs.get(package.name, package).no_deps)
    earlier, image = resolved.first.get((base.reference, python), ({}, base))
    if not named.keys() >= earlier.keys():
        earlier, image = {}, base
    notes = [
        f"{entry} is {resolved.packages[entry]}."
        for entry in stack.packages
        if "git+" in entry and str(resolved.packages[entry]) not in entry
    ]
    if unpinned := [str(package) for package in named.values() if not is_pinned(package)]:
        notes.append(f"Not pinned: {', '.join(unpinned)}. The image keeps the versions of its first build.")
    if named != earlier:
        # Named again, the versions that stay cannot be moved by the ones that change.
        packages = [each for each in named.values() if each != earlier.get(each.name) or "==" in each.requirement]
        missing = needs.keys() - named.keys() - _installed(image, python) if needs and image.present else ()
        if missing:
            notes.append(f"Added {', '.join(sorted(missing))}, which the workload needs and the image lacks.")
        packages += [needs[name] for name in sorted(missing)]
        image = add_packages(image, packages, python=python, secrets=stack.secrets, say=say, dry_run=dry_run)
    resolved.first.setdefault((base.reference, python), (named, image))
    return NotedImage(image, tuple(notes))


def _installed(image: Image, python: str) -> set[str]:
    script = "import importlib.metadata as m; print(*(d.metadata['Name'] for d in m.distributions()))"
    return set(map(package_name, capture(image, [python, "-c", script]).stdout.split()))
