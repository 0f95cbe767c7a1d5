"""A stack as one image that others can pull: its base, packages, libraries and settings."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from paceline.records.base import ARMS, Arm, Record, Say
from paceline.records.errors import InputError, PacelineError, suggest
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.load import load_spec
from paceline.spec.model import Spec
from paceline.spec.workload import Workload
from paceline.stacks.cache import content_id
from paceline.stacks.images.layers import build_image, find_built, image_name
from paceline.stacks.images.logins import LOGIN_COMMANDS
from paceline.stacks.images.reference import DOCKER_HUB, Reference, parse_reference
from paceline.stacks.images.registry import resolve_digest
from paceline.stacks.images.resolve import tls_flags
from paceline.stacks.images.tools import ENGINES, run, short_id
from paceline.stacks.prepare import prepare_stacks
from paceline.stacks.settings import environment, resolve_settings


class BuiltStack(Record, frozen=True):
    # What to write after `image:`. None if a dry run cannot tell.
    image: str | None
    id: str | None
    base: str
    base_digest: str | None
    packages: tuple[str, ...]
    libraries: tuple[str, ...]
    env: dict[str, str]
    notes: tuple[str, ...]


def recipes() -> dict[str, dict[str, Any]]:
    stacks = yaml.safe_load(Path(__file__).with_name("recipes.yaml").read_bytes())
    common = stacks.pop("common")
    return {name: stack | {"packages": [*stack["packages"], *common]} for name, stack in stacks.items()}


def load_source(source: str, assignments: Sequence[str]) -> Spec:
    """Load a spec, or a recipe as the baseline of one."""
    if source in recipes() and not Path(source).is_file():
        return load_spec({"workload": {"framework": "maxtext"}, "baseline": recipes()[source]}, assignments).spec
    if not Path(source).exists() and not Path(source).suffix:
        raise InputError(f"'{source}' is neither a spec nor a recipe. {suggest(source, recipes())}")
    return load_spec(source, assignments).spec


def build_stack(
    spec: Spec, arm: Arm, *, requires: Sequence[str], push: str | None, say: Say, dry_run: bool
) -> BuiltStack:
    """Build one arm as an image, and push it if asked."""
    stack, target = spec.stack(arm), _push_target(push) if push is not None else None
    if not stack.image:
        raise InputError(f"The {arm} has no image to build on. Add one, as in --set {arm}.image=NAME:TAG.")
    _require_engine(spec.cluster.runtime)
    # As in a gate, the candidate is built on the baseline.
    arms = [each for each in ARMS[: ARMS.index(arm) + 1] if spec.stack(each).image == stack.image]
    prepared = prepare_stacks(spec, arms, requires=requires, say=say, dry_run=dry_run)[arm]
    assert prepared.image
    _require_engine(prepared.image.runtime)
    env, notes = _settings(spec, arm, prepared)
    image = _with_env(prepared.image, env, dry_run=dry_run)
    name = (image.name or image.id) if image.present else None
    if target and dry_run:
        notes.append(f"Would push it to {push}.")
    elif target:
        name = _push(image, target, say)
    return BuiltStack(
        image=name,
        id=image.id if image.present else None,
        base=image.reference,
        base_digest=image.base_digest or image.digest,
        packages=stack.packages,
        libraries=tuple(swap.soname for swap in prepared.swaps),
        env=env,
        notes=tuple(notes),
    )


def _require_engine(runtime: str) -> None:
    if runtime not in (*ENGINES, "auto"):
        raise InputError(
            f"Images are built with Docker or Podman, not {runtime}. Start from a registry's image with "
            f"--set cluster.runtime=podman and --push the result, which {runtime} can then pull."
        )


def _settings(spec: Spec, arm: Arm, prepared: PreparedStack) -> tuple[dict[str, str], list[str]]:
    stack, notes = spec.stack(arm), []
    if stack.tuning.lower() == "auto":
        notes.append("'tuning: auto' picks on the node, so no profile is in the image. Name one to put it in.")
        stack = stack.model_copy(update={"tuning": "none"})
    resolved = resolve_settings(stack, Workload(), prepared, (), folder=spec.folder)
    # The machine that builds need not have the GPUs, and its shell is no part of the image.
    notes += [note for note in resolved.notes if "other hardware" not in note and "Your shell" not in note]
    env = {}
    for name, value in environment(resolved).items():
        if value is None and name in prepared.inherited:
            notes.append(f"An image cannot unset its base's {name}, so it is empty.")
            value = ""
        if value is not None and value != prepared.inherited.get(name):
            if "\n" in value:
                raise InputError(f"{name} has a line break, which an image cannot be given. Remove it.")
            env[name] = value
    return env, notes


def _with_env(image: Image, env: dict[str, str], *, dry_run: bool) -> Image:
    if not env:
        return image
    key = content_id(image.id, sorted(env.items()))
    if existing := find_built(image, key):
        return existing
    if dry_run:
        return image.derived(id=key, name=image_name(key), present=False)
    escaped = {name: re.sub(r'[\\"$]', r"\\\g<0>", value) for name, value in env.items()}
    step = "ENV " + " ".join(f'{name}="{value}"' for name, value in sorted(escaped.items()))
    return build_image(image, key, [step], failure=f"Cannot put the settings in {image.reference}")


def _push_target(text: str) -> Reference:
    target = parse_reference(text)
    named = target.registry != DOCKER_HUB or DOCKER_HUB in text
    if target.digest or not named or target.registry == "localhost":
        raise InputError(f"--push {text} must name its registry, and no digest. Write REGISTRY/NAME[:TAG].")
    return target if target.local_name.endswith(f":{target.tag}") else target._replace(tag="")


def _push(image: Image, target: Reference, say: Say) -> str:
    target = target._replace(tag=target.tag or short_id(image.id))
    name, runtime = f"{target.name}:{target.tag}", image.runtime
    say(f"Pushing {name}.")
    failure = f"Cannot push to {target.registry}. The image is kept here as {image.name or image.id}"
    try:
        if runtime == "docker":
            run(["docker", "tag", image.id, name], failure)
        source = [image.id] if runtime == "podman" else []
        run([runtime, "push", "--quiet", *tls_flags(target, runtime), *source, name], failure)
    except PacelineError as error:
        if re.search(r"unauthorized|authentication required|denied|no basic auth", str(error), re.I):
            remedy = LOGIN_COMMANDS[runtime].format(target.registry)
            raise InputError(f"{error}\nThe registry wants a login that may push. {remedy}.") from None
        raise PacelineError(f"{error}\nCheck that the registry is up, then run this again.") from None
    scheme = "http://" if target.plain_http and not parse_reference(name).plain_http else ""
    return f"{scheme}{name}@{resolve_digest(target, runtime)}"
