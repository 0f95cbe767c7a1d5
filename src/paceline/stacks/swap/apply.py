"""Planning every arm's swap, and only then carrying the plans out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.records.base import Arm, Say
from paceline.records.errors import PacelineError, describe_error
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.cache import cache_folder, scratch_folder
from paceline.stacks.errors import about, in_arm
from paceline.stacks.images.layers import add_layer
from paceline.stacks.images.root import image_root
from paceline.stacks.swap.artifacts import Build, open_artifact
from paceline.stacks.swap.clone import link_or_copy
from paceline.stacks.swap.describe import swap_notes
from paceline.stacks.swap.host import HostSwap
from paceline.stacks.swap.loader import Loader
from paceline.stacks.swap.plan import Plan, plan_swap
from paceline.stacks.swap.redirect import find_compiler
from paceline.stacks.swap.sites import HostSite, ImageSite

Stacks = dict[Arm, PreparedStack]


def swap_arms(spec: Spec, stacks: Stacks, *, say: Say, dry_run: bool) -> Stacks:
    """Plan and apply the swaps of all arms, so that a refusal of one leaves nothing built for another."""
    plans: dict[Arm, Plan] = {}
    hosts: dict[Arm, HostSwap] = {}
    for arm, stack in stacks.items():
        with _swap_errors(arm):
            builds = [build for one in spec.stack(arm).libraries for build in open_artifact(one, say=say)]
            if dry_run and not (stack.image.present if stack.image else Path(stack.python).exists()):
                notes = [f"Would swap in {build.name}, once the stack is there to search." for build in builds]
                plans[arm] = Plan(notes=notes)
            elif stack.image:
                plans[arm] = _plan_in_image(stack.image, _loader(spec, arm, stack), builds)
            else:
                site = _host_site(spec, arm, stack)
                plans[arm] = plan_swap(site, builds)
                hosts[arm] = HostSwap(site, plans[arm], spec.workload.env | spec.stack(arm).env)
    redirected = _needs_redirect(list(hosts.values()))
    if not dry_run:
        stacks = _apply(stacks, plans, hosts, redirected=redirected, say=say)
    return {arm: _with_swap_records(stack, plans[arm], dry_run=dry_run) for arm, stack in stacks.items()}


@contextmanager
def _swap_errors(arm: Arm) -> Iterator[None]:
    try:
        with in_arm(arm), about("libraries"):
            yield
    except OSError as error:
        raise PacelineError(
            f"Cannot swap the {arm}'s libraries, which are made in PACELINE_CACHE. {describe_error(error)}"
        ) from None


def _loader(spec: Spec, arm: Arm, stack: PreparedStack) -> Loader:
    env = stack.inherited | stack.activation | spec.workload.env | spec.stack(arm).env
    return Loader(Path("/"), {name: value for name, value in env.items() if value is not None}, str(spec.folder))


def _plan_in_image(image: Image, loader: Loader, builds: Sequence[Build]) -> Plan:
    if not builds:
        return Plan()
    with image_root(image) as root:
        site = ImageSite(Loader(root, loader.env, loader.working_folder), image.id)
        plan = plan_swap(site, builds)
        # A folder in a layer would replace a link to a folder.
        plan.kernels = {site.loader.real(path): file for path, file in plan.kernels.items()}
    return plan


def _host_site(spec: Spec, arm: Arm, stack: PreparedStack) -> HostSite:
    command, interpreter = spec.workload.command, stack.python
    if command and re.fullmatch(r".*/python[\d.]*", command[0]):
        interpreter = str(spec.folder / command[0])
    texts = [*command, *filter(None, (spec.workload.env | spec.stack(arm).env).values())]
    hints = [".", *(word for text in texts for word in re.split("[:=]", text) if re.search(r"\w/|/\w", word))]
    artifacts = [one for stack in (spec.baseline, spec.candidate) for one in stack.libraries if not one.is_url]
    paths = [Path(artifact.source).resolve() for artifact in artifacts]
    return HostSite(_loader(spec, arm, stack), interpreter, command, hints, paths)


def _needs_redirect(hosts: Sequence[HostSwap]) -> bool:
    """Whether to use LD_AUDIT. Both arms get it or neither does, so that what it costs cancels out."""
    outside = [path for host in hosts for path in host.external_copies]
    if outside and not find_compiler():
        raise PacelineError(
            f"{outside[0]} is outside the Python environment, and swapping it there takes a C compiler. "
            "Put cc, gcc or clang on PATH, or run the workload in an image."
        )
    return bool(find_compiler()) and (bool(outside) or any(host.may_miss_clone for host in hosts))


def _apply(stacks: Stacks, plans: dict[Arm, Plan], hosts: dict[Arm, HostSwap], *, redirected: bool, say: Say) -> Stacks:
    clones: dict[Path | None, Path] = {}
    for arm, host in hosts.items():
        if host.environment and host.environment not in clones:
            with _swap_errors(arm):
                clones[host.environment] = host.plain_clone(host.environment, say=say)
    done = dict(stacks)
    for arm, stack in stacks.items():
        if names := [swap.soname for swap in plans[arm].swaps]:
            say(f"Swapping {', '.join(names)} into the {arm}")
        with _swap_errors(arm):
            if arm in hosts:
                plain = clones.get(hosts[arm].site.python.environment) if clones else None
                done[arm] = hosts[arm].apply(stack, plain, redirected=redirected)
            elif stack.image and names:
                done[arm] = stack.model_copy(update={"image": _with_layer(stack.image, plans[arm], say)})
    return done


def _with_layer(image: Image, plan: Plan, say: Say) -> Image:
    with scratch_folder(cache_folder("swap/stacks")) as scratch:
        tree = scratch / "layer"
        for path, file in plan.files().items():
            (tree / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(file, tree / path[1:])
        for path, name in plan.links.items():
            (tree / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (tree / path[1:]).symlink_to(name)
        # A layer's folders give their mode to the image's, whatever the user's umask.
        for folder in (tree, *(path for path in tree.rglob("*") if path.is_dir())):
            folder.chmod(0o755)
        return add_layer(image, tree, say=say)


def _with_swap_records(stack: PreparedStack, plan: Plan, *, dry_run: bool) -> PreparedStack:
    swaps = tuple(plan.swaps) if dry_run else plan.made_swaps()
    notes = (*stack.notes, *(note for swap in swaps for note in swap_notes(swap)), *plan.notes)
    return stack.model_copy(update={"swaps": swaps, "notes": notes})
