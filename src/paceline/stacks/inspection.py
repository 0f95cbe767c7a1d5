"""What a stack holds: by the catalog, and by looking inside."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from paceline.agent.masking import HIDDEN, hide_logins, looks_secret
from paceline.records.base import Say
from paceline.records.errors import InputError
from paceline.records.stack import Contents, ContentsDifference, PreparedStack
from paceline.spec.stack import Stack
from paceline.spec.xla_flags import read_flags
from paceline.stacks.catalog import Release, find_release, nearest_name
from paceline.stacks.diff import diff_stacks
from paceline.stacks.images.files import SUFFIXES
from paceline.stacks.images.prepare import prepare_image
from paceline.stacks.images.tools import ENGINES, inspect
from paceline.stacks.interpreters import failure_reason, find_python, host_stack, run_python
from paceline.stacks.settings import RUNTIME_PREFIXES

# Components that come as Python packages. They win over the system's, as they do when JAX loads them.
_PACKAGED = {
    "rocm": r"rocm-sdk-core",
    "cuda": r"nvidia-cuda-runtime(-cu\d+)?",
    "cudnn": r"nvidia-cudnn-cu\d+",
    "jax": r"jax",
    "jaxlib": r"jaxlib",
    "transformer-engine": r"transformer-engine(-rocm)?(-jax)?",
    "flax": r"flax",
    "optax": r"optax",
    "maxtext": r"maxtext",
}
_PLUGIN = re.compile(r"jax-(cuda|rocm)\d+-(plugin|pjrt)")
_COMMIT = re.compile(r"(?<![0-9a-f])[0-9a-f]{7,40}\b")
SECTIONS = ("components", "libraries", "sources", "env", "xla_flags", "packages")


def describe_stack(target: str, *, runtime: str, pull: bool, say: Say) -> Contents:
    """Tell what a stack holds. A catalog image is inspected only if it is here, or with `pull`: they run to 60 GB."""
    release = find_release(target)
    local = _find_in_engine(release, runtime) if release else None
    if release and not (local or pull or Path(release.image).is_file()):
        return _from_catalog(target, release)
    contents = _inspect(target, open_stack(target, runtime=runtime, say=say))
    if not release:
        return contents
    digests = [name.partition("@")[2] for name in local[1].get("RepoDigests") or ()] if local else []
    digest = release.digest if release.digest in digests else contents.digest or next(iter(digests), None)
    contents = contents.model_copy(update={"image": release.image, "digest": digest, "notes": _notes(release)})
    return contents.model_copy(update={"disagreements": tuple(_disagreements(release, contents))})


def open_stack(target: str, *, runtime: str, say: Say) -> PreparedStack:
    """Make a Python environment or an image ready to run code in."""
    release, path = find_release(target), Path(target).expanduser()
    is_file = target.lower().endswith(SUFFIXES)
    is_path = path.exists() or target.startswith(("/", ".", "~"))
    if not release and not is_file and (is_path or re.fullmatch(r"python[\d.]*", target)):
        return host_stack(find_python(str(path) if "~" in target else target, folder=Path.cwd()).path)
    image = release.pinned if release else target
    if local := _find_in_engine(release or Release(image=target), runtime):
        runtime, image = local[0], local[1]["Id"]
    elif not (release or is_file or "/" in target or ":" in target):
        raise InputError(
            f"'{target}' is not in the catalog, a Python environment or an image on this machine."
            f"{nearest_name(target)} See 'paceline stack list'; give a registry's image with its tag."
        )
    stack = Stack(image=image)
    prepared = prepare_image(stack, runtime=runtime, folder=Path.cwd(), requires=(), say=say, dry_run=False)
    return prepared.model_copy(update={"notes": ()}) if local else prepared


def differences(left: Contents, right: Contents) -> Iterator[ContentsDifference]:
    """List what two stacks hold differently. Where only the catalog speaks for a side, what it omits cannot differ."""
    sections = ({section: getattr(side, section) for section in SECTIONS} for side in (right, left))
    # From right to left, which lists them in the left's order.
    for section, name, in_right, in_left in diff_stacks(*sections):
        if (in_left is None and not left.inspected) or (in_right is None and not right.inspected):
            continue
        if section == "packages" and name in left.components | right.components:
            continue
        recorded, found = (in_right, in_left) if left.inspected else (in_left, in_right)
        inexact = section == "components" and left.inspected != right.inspected
        if not (inexact and found and agrees(recorded, found)):
            yield ContentsDifference(section=section, name=name, left=in_left, right=in_right)


def agrees(recorded: str, found: str) -> bool:
    """Whether a version matches the catalog's: 3.12 covers 3.12.3, and a commit covers a version that ends in it."""
    if _COMMIT.fullmatch(recorded):
        return any(recorded.startswith(each) or each.startswith(recorded) for each in _COMMIT.findall(found))
    return all(re.match(rf"{re.escape(recorded)}(?!\d)", copy) for copy in found.split(" and "))


def _find_in_engine(release: Release, runtime: str) -> tuple[str, dict[str, Any]] | None:
    """The engine that already holds this image, and its details. No registry is asked."""
    for engine in ENGINES:
        if runtime in ("auto", engine) and shutil.which(engine):
            for reference in dict.fromkeys((release.pinned, release.image)):
                if details := inspect(engine, reference):
                    return engine, details
    return None


def _notes(release: Release) -> tuple[str, ...]:
    notes = [release.note] if release.note else []
    if release.nightlies:
        notes.append("This tag moves every night. Append -YYYY-MM-DD to the name for a fixed one.")
    return (*notes, f"The catalog's source: {release.source}.")


def _from_catalog(name: str, release: Release) -> Contents:
    unseen = "From the catalog alone. Add --pull to fetch the image and check it."
    return Contents(
        name=name,
        image=release.image,
        digest=release.digest,
        inspected=False,
        components=release.components,
        notes=(*_notes(release), unseen),
        **_variables({name: value for name, value in release.env.items() if value is not None}),
    )


def _inspect(name: str, stack: PreparedStack) -> Contents:
    env = stack.inherited
    if not stack.image:
        env = {key: env[key] for key in env if key.startswith((*RUNTIME_PREFIXES, "MALLOC_", "LD_"))}
    image, digest = (name, stack.image.digest) if stack.image else (None, None)
    contents = partial(Contents, name=name, image=image, digest=digest, inspected=True, **_variables(env))
    probe = Path(__file__).with_name("inspect_probe.py").read_text()
    done = run_python(stack, probe, env={"PYTHONDONTWRITEBYTECODE": "1"})
    if done.returncode:
        note = f"Only its variables were read, as looking inside needs Python 3.8 or newer: {failure_reason(done)}"
        return contents(notes=(*stack.notes, note))
    found = json.loads(done.stdout.splitlines()[-1])
    return contents(
        notes=stack.notes,
        components=_components(found["system"], found["packages"], found["libraries"]),
        libraries=found["libraries"],
        sources={key: value for text in found["manifests"] for key, value in _sources(text)},
        packages=dict(sorted(found["packages"].items())),
    )


def _variables(env: Mapping[str, str]) -> dict[str, Any]:
    """The `env` and `xla_flags` fields of Contents, with secrets hidden."""
    shown = {name: HIDDEN if looks_secret(name, env[name]) else hide_logins(env[name]) for name in sorted(env)}
    # Anything else is the name of a file in the stack, or text that XLA cannot read: show it as it is.
    if shown.get("XLA_FLAGS", "").lstrip().startswith("-"):
        with suppress(InputError):
            flags = read_flags(shown["XLA_FLAGS"], folder=Path())
            return {"env": {name: shown[name] for name in shown if name != "XLA_FLAGS"}, "xla_flags": flags}
    return {"env": shown}


def _components(system: dict[str, str], packages: dict[str, str], libraries: dict[str, str]) -> dict[str, str]:
    components = {name: version for name, version in system.items() if version}
    for component, pattern in _PACKAGED.items():
        if names := sorted(name for name in packages if re.fullmatch(pattern, name)):
            version, checkout = packages[names[0]], components.get("maxtext")
            lacks_commit = component == "maxtext" and checkout and "(" not in version
            components[component] = f"{version} ({checkout})" if lacks_commit else version
    components |= {name: version for name, version in packages.items() if _PLUGIN.fullmatch(name)}
    for kind in ("nccl", "rccl"):
        if versions := [version for path, version in libraries.items() if f"/lib{kind}.so" in path]:
            components[kind] = " and ".join(dict.fromkeys(versions))
    return components


def _sources(manifest: str) -> Iterator[tuple[str, str]]:
    """JAX Toolbox's record of the repositories that an image was built from."""
    try:
        entries = yaml.load(manifest, yaml.BaseLoader)
    except yaml.YAMLError:
        entries = {"manifest": {"version": "is not valid YAML"}}
    if not isinstance(entries, dict):
        return
    for name, entry in entries.items():
        if isinstance(entry, dict):
            ref = entry.get("latest_verified_commit") or entry.get("tracking_ref") or entry.get("version", "")
            text = f"{hide_logins(str(entry['url']))}@{ref}" if entry.get("url") else str(ref)
            yield name, " + ".join([text, *(entry.get("patches") or ())])


def _disagreements(release: Release, found: Contents) -> Iterator[str]:
    if release.digest and found.digest != release.digest:
        yield f"digest: the catalog has {release.digest}, the image here has {found.digest or 'none'}."
    for name, recorded in release.components.items():
        actual = found.components.get(name.lower()) or found.packages.get(name.lower())
        # Nothing in an image names its base.
        if name != "base" and not (actual and agrees(recorded, actual)):
            yield f"{name}: the catalog has {recorded}, the image has {actual or 'none that can be found'}."
    listed = _from_catalog(found.name, release)
    for expected, present in ((listed.env, found.env), (listed.xla_flags, found.xla_flags)):
        for name, value in expected.items():
            if present.get(name) != value:
                actual = f"has '{present[name]}'" if name in present else "does not set it"
                yield f"{name}: the catalog has '{value}', the image {actual}."
