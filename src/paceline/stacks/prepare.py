"""Makes each arm's stack ready to run, before any node is allocated."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from paceline.frameworks.registry import framework
from paceline.records.base import Arm, Say
from paceline.records.errors import PacelineError
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.spec.stack import Stack
from paceline.stacks.catalog import find_release, nearest_name, pinned_reference
from paceline.stacks.environments import (
    Environment,
    conflict_notes,
    dependency_notes,
    plan_environments,
    unpinned_notes,
)
from paceline.stacks.errors import StackError, in_arm
from paceline.stacks.images.prepare import ImageLookups, prepare_image
from paceline.stacks.installation import Installation, installation_of
from paceline.stacks.interpreters import (
    Interpreter,
    find_python,
    host_stack,
    installed_pythons,
    python_on_path,
    this_python,
)
from paceline.stacks.on_nodes.start import is_on_nodes, start_stack
from paceline.stacks.packages import Package, read_packages
from paceline.stacks.settings import check_flags
from paceline.stacks.swap import apply_swaps


def prepare_stacks(
    spec: Spec, arms: Sequence[Arm], *, requires: Sequence[str], say: Say, dry_run: bool = False
) -> dict[Arm, PreparedStack]:
    """Build each arm's environment or image and swap its libraries in. A dry run only notes what it would build."""
    environments = _plan_host_environments(spec, arms, requires, dry_run)
    if not dry_run:
        for arm, environment in environments.items():
            with in_arm(arm):
                environment.build(say)
    stacks = {}
    resolved = ImageLookups()
    for arm in sorted(arms):
        stack = spec.stack(arm)
        with in_arm(arm):
            if is_on_nodes(spec, arm):
                stacks[arm] = start_stack(spec, arm, dry_run=dry_run)
            elif stack.image:
                stacks[arm] = _in_image(spec, stack, requires, resolved, say=say, dry_run=dry_run)
            else:
                stacks[arm] = _on_host(spec, arm, environments)
            if not spec.cluster.shares_files:
                stacks[arm] = _for_remote_nodes(stacks[arm])
            check_flags(stack, spec.workload_of(arm), stacks[arm], folder=spec.folder)
    return apply_swaps(spec, stacks, say=say, dry_run=dry_run)


def prepare_arms(spec: Spec, arms: Sequence[Arm], say: Say, *, dry_run: bool = False) -> dict[Arm, PreparedStack]:
    """Prepare these arms' stacks, with the packages that the workload's framework requires."""
    return prepare_stacks(spec, arms, requires=framework(spec.workload.framework).requires, say=say, dry_run=dry_run)


def _for_remote_nodes(stack: PreparedStack) -> PreparedStack:
    """Mark a stack as one for nodes that share no files. Without a container, it needs their environment."""
    if stack.in_container:
        return stack.model_copy(update={"remote": True})
    return stack.model_copy(update={"remote": True, "inherited": {}})


def _plan_host_environments(
    spec: Spec, arms: Sequence[Arm], requires: Sequence[str], dry_run: bool
) -> dict[Arm, Environment]:
    groups: dict[tuple[str | None, bool], dict[Arm, tuple[Package, ...]]] = {}
    made_here = [arm for arm in arms if not (spec.stack(arm).image or is_on_nodes(spec, arm))]
    for arm in made_here:
        stack = spec.stack(arm)
        # Beside an arm that runs in a copy, one without packages does too, so that they start alike.
        if stack.packages or stack.keep_packages:
            with in_arm(arm):
                packages = read_packages(stack.packages, requires, folder=spec.folder) if stack.packages else ()
            groups.setdefault((stack.python, stack.keep_packages), {})[arm] = packages
    environments: dict[Arm, Environment] = {}
    for (python, keep_packages), wanted in groups.items():
        if not any(wanted.values()):
            continue
        first = next(iter(wanted))
        with in_arm(first):
            own = _python_of(spec, first)
            original = installation_of(own) if keep_packages else None
        others = () if python else (each for each in installed_pythons() if each.version[:2] != own.version[:2])
        environments |= plan_environments(wanted, chain([own], others), ask_index=not dry_run, original=original)
    for arm in made_here:
        if arm not in environments and not spec.cluster.shares_files:
            with in_arm(arm):
                installation = installation_of(_python_of(spec, arm))
            # Only a virtual environment can be sent.
            if not installation.is_self_contained:
                environments[arm] = Environment(installation.python, (), installation)
    return environments


def _python_of(spec: Spec, arm: Arm) -> Interpreter:
    """Find the interpreter that an arm without an image starts from."""
    stack = spec.stack(arm)
    if stack.python:
        return find_python(stack.python, folder=spec.folder)
    return python_on_path(spec.folder) if stack.keep_packages else this_python()


def _in_image(
    spec: Spec, stack: Stack, requires: Sequence[str], resolved: ImageLookups, *, say: Say, dry_run: bool
) -> PreparedStack:
    named = str(stack.image)
    pinned = pinned_reference(named)
    stack, runtime = stack.model_copy(update={"image": pinned}), spec.cluster.runtime
    try:
        return prepare_image(
            stack,
            runtime=runtime,
            folder=spec.folder,
            requires=requires,
            say=say,
            dry_run=dry_run,
            resolved=resolved,
            shares_files=spec.cluster.shares_files,
        )
    except PacelineError as error:
        if pinned in resolved.bases or isinstance(error, StackError):
            raise
        hint = nearest_name(named)
        if release := find_release(named):
            hint = f" The catalog pins this image; docker://{release.image} is not pinned." if release.digest else ""
        raise type(error)(f"{error}{hint}") from None


def _on_host(spec: Spec, arm: Arm, environments: Mapping[Arm, Environment]) -> PreparedStack:
    stack = spec.stack(arm)
    sent: list[Path] = []
    notes = list(_host_notes(stack, shares_files=spec.cluster.shares_files))
    if arm in environments:
        python = str(environments[arm].python)
        notes += _environment_notes(stack, environments[arm])
        if (original := environments[arm].original) and not spec.cluster.shares_files:
            # A copy only links to conda's libraries, which its compiled packages need.
            sent = [prefix / "lib" for prefix in original.prefixes if (prefix / "conda-meta").is_dir()]
        baseline = environments.get("baseline")
        if arm == "candidate" and baseline and baseline.built and environments[arm].built:
            notes += dependency_notes(baseline.versions(), baseline.packages, environments[arm])
    else:
        python = _python_of(spec, arm).path
    return host_stack(python).model_copy(update={"notes": tuple(notes), "sent": tuple(sent)})


def _host_notes(stack: Stack, *, shares_files: bool) -> Iterator[str]:
    if stack.mounts:
        yield "'mounts' does nothing without an image: the workload sees the node's files as they are."
    if not (stack.python or stack.packages):
        return
    if shares_files and os.environ.get("PYTHONPATH") and "PYTHONPATH" not in stack.env:
        yield "Your shell's PYTHONPATH comes before this environment. 'env: {PYTHONPATH: null}' drops it."
    if "PATH" in stack.env:
        yield "'env' sets PATH, so this environment's programs no longer come first on it."


def _environment_notes(stack: Stack, environment: Environment) -> Iterator[str]:
    if not environment.built:
        packages = ", ".join(map(str, environment.packages))
        fallback = "" if stack.python else ", or on another installed Python if they need one"
        if not environment.original:
            yield f"Would install {packages} in a new environment on {environment.base}{fallback}."
        elif packages:
            yield f"Would install {packages} over a copy of the environment of {environment.original.python}{fallback}."
        return
    if environment.original:
        yield from _copy_notes(environment, environment.original)
    elif not stack.python and environment.base != this_python():
        own = ".".join(map(str, this_python().version[:2]))
        yield f"Runs on {environment.base}, as the spec's packages cannot all be installed on Python {own}."
    yield from unpinned_notes(environment)


def _copy_notes(environment: Environment, original: Installation) -> Iterator[str]:
    if environment.base != original.python:
        yield (
            f"Runs on {environment.base}, as the packages cannot all be installed on {original.python}. "
            "What that has installed is carried over."
        )
        if missing := sorted(original.packages.keys() - environment.versions().keys()):
            yield f"Left out, for want of a build for that Python: {', '.join(missing)}."
    yield from conflict_notes(environment)
