"""Planning every arm's swap, and only then carrying the plans out."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.frameworks.registry import framework
from paceline.records.base import Arm, Say
from paceline.records.errors import InputError, PacelineError, describe_error
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.stacks.cache import cache_folder, scratch_folder
from paceline.stacks.errors import about, in_arm
from paceline.stacks.images.layers import add_layer
from paceline.stacks.images.root import image_root
from paceline.stacks.interpreters import failure_reason, run_python
from paceline.stacks.swap.artifacts import Build, open_artifact
from paceline.stacks.swap.clone import link_or_copy
from paceline.stacks.swap.describe import swap_notes
from paceline.stacks.swap.elf import ElfError, read_elf
from paceline.stacks.swap.host import HostSwap
from paceline.stacks.swap.loader import Loader
from paceline.stacks.swap.plan import Plan, plan_swap
from paceline.stacks.swap.redirect import build_auditor, find_compiler
from paceline.stacks.swap.sites import ASK_PYTHON, HostSite, ImageSite, Python
from paceline.stacks.swap.trees import FileTree, LocalTree

Stacks = dict[Arm, PreparedStack]
# Where the vendors' plugins look by their RUNPATH.
_VENDOR_FOLDERS = ("/opt/rocm/lib", "/usr/local/cuda/lib64")


def swap_arms(spec: Spec, stacks: Stacks, *, say: Say, dry_run: bool) -> Stacks:
    """Plan and apply the swaps of all arms, so that a refusal of one leaves nothing built for another."""
    builds: dict[Arm, list[Build]] = {}
    for arm in stacks:
        with _swap_errors(arm):
            builds[arm] = [build for one in spec.stack(arm).libraries for build in open_artifact(one, say=say)]
    later = _left_to_nodes(spec, stacks, builds)
    stacks = {arm: stack for arm, stack in stacks.items() if arm not in later}
    plans: dict[Arm, Plan] = {}
    hosts: dict[Arm, HostSwap] = {}
    for arm, stack in stacks.items():
        with _swap_errors(arm):
            if dry_run and not (stack.image.present if stack.image else Path(stack.python).exists()):
                plans[arm] = Plan(notes=_would_swap(builds[arm]))
            elif stack.image:
                plans[arm] = _plan_in_image(stack.image, _loader(spec, arm, stack), builds[arm])
            else:
                hosts[arm] = _plan_on_host(spec, arm, _host_site(spec, arm, stack), builds[arm])
                plans[arm] = hosts[arm].plan
    redirected = _needs_redirect(list(hosts.values()))
    if not dry_run:
        stacks = _apply(stacks, plans, hosts, redirected=redirected, say=say)
    done = {arm: _with_swap_records(stack, plans[arm], dry_run=dry_run) for arm, stack in stacks.items()}
    for arm, stack in later.items():
        with _swap_errors(arm):
            done[arm] = _unfinished(stack, builds[arm], dry_run=dry_run)
    return {arm: done[arm] for arm in builds}


def swap_on_node(spec: Spec, arm: Arm, stack: PreparedStack, tree: FileTree, say: Say) -> PreparedStack:
    """Plan an arm's swap against a node's files, and make its mirrors and its redirect, which `sent` then lists."""
    with _swap_errors(arm):
        artifacts = [
            one.model_copy(update={"sha256": stack.downloads.get(one.source, one.sha256)})
            for one in spec.stack(arm).libraries
        ]
        builds = [build for one in artifacts for build in open_artifact(one, say=say)]
        host = _plan_on_host(spec, arm, _node_site(spec, arm, stack, tree), builds)
        _check_compiler([patch.elf.machine for patch in host.plan.libraries.values()])
    stack = _apply({arm: stack}, {arm: host.plan}, {arm: host}, redirected=True, say=say)[arm]
    return _with_swap_records(stack, host.plan, dry_run=False)


def _left_to_nodes(spec: Spec, stacks: Stacks, builds: dict[Arm, list[Build]]) -> Stacks:
    """Select the stacks whose swaps need the nodes' files. Both arms wait or neither does, so that they start alike."""
    remote = {arm: stack for arm, stack in stacks.items() if stack.remote and not stack.in_container}
    swapping = [arm for arm in remote if builds[arm]]
    if swapping and any(stack.on_nodes for stack in remote.values()):
        return remote
    return {} if all(_fits_in_clone(spec, arm, stacks[arm], builds[arm]) for arm in swapping) else remote


def _fits_in_clone(spec: Spec, arm: Arm, stack: PreparedStack, builds: Sequence[Build]) -> bool:
    """Tell whether all of these libraries have their place in the Python environment, which the nodes are sent."""
    with _swap_errors(arm), suppress(InputError):
        host = _plan_on_host(spec, arm, _host_site(spec, arm, stack), builds)
        return not (host.external_copies or host.plan.notes)
    return False


def _unfinished(stack: PreparedStack, builds: Sequence[Build], *, dry_run: bool) -> PreparedStack:
    """Leave a stack's swap until the nodes are there, having checked all that can be without them."""
    _check_compiler([build.elf.machine for build in builds])
    downloads = {build.artifact.source: build.origin().sha256 for build in builds if build.artifact.is_url}
    notes = (*stack.notes, *(_would_swap(builds) if dry_run else ()))
    return stack.model_copy(update={"unfinished": True, "downloads": downloads, "notes": notes})


def _would_swap(builds: Sequence[Build]) -> list[str]:
    return [f"Would swap in {build.name}, once the stack is there to search." for build in builds]


def _check_compiler(machines: Sequence[str]) -> None:
    """Refuse to swap on nodes unless this machine's compiler builds the redirect for one of these architectures."""
    if not machines:
        return
    problem = "a swap among the nodes' own files takes a small library that is compiled on this machine"
    if not (compiler := find_compiler()):
        raise InputError(f"{problem}, which has no C compiler. Put cc, gcc or clang on PATH.")
    try:
        made = read_elf(build_auditor({})).machine
    except ElfError:
        made = "another system"
    if made not in machines:
        raise InputError(
            f"{problem}. The artifact is for {machines[0]}, and {compiler} builds for {made}. "
            "Put a cross-compiler first on PATH as cc, or run Paceline on a machine like the nodes."
        )


@contextmanager
def _swap_errors(arm: Arm) -> Iterator[None]:
    try:
        with in_arm(arm), about("libraries"):
            yield
    except OSError as error:
        raise PacelineError(
            f"Cannot swap the {arm}'s libraries, which are made in PACELINE_CACHE. {describe_error(error)}"
        ) from None


def _loader(spec: Spec, arm: Arm, stack: PreparedStack, tree: FileTree | None = None) -> Loader:
    env = stack.inherited | stack.activation | spec.workload.env | spec.stack(arm).env
    variables = {name: value for name, value in env.items() if value is not None}
    return Loader(tree or LocalTree(), variables, str(spec.folder))


def _plan_in_image(image: Image, loader: Loader, builds: Sequence[Build]) -> Plan:
    if not builds:
        return Plan()
    with image_root(image) as root:
        site = ImageSite(Loader(LocalTree(root), loader.env, loader.working_folder), image.id)
        plan = plan_swap(site, builds)
        # A folder in a layer would replace a link to a folder.
        plan.kernels = {site.loader.real(path): file for path, file in plan.kernels.items()}
    return plan


def _plan_on_host(spec: Spec, arm: Arm, site: HostSite, builds: Sequence[Build]) -> HostSwap:
    return HostSwap(site, plan_swap(site, builds), spec.workload.env | spec.stack(arm).env)


def _node_site(spec: Spec, arm: Arm, stack: PreparedStack, tree: FileTree) -> HostSite:
    """Search a node as this machine would be, and last of all the vendors' folders or the whole image."""
    site, loader = _host_site(spec, arm, stack), _loader(spec, arm, stack, tree)
    done = run_python(stack, ASK_PYTHON, env={"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "1"})
    if done.returncode:
        raise InputError(f"{stack.python} does not run: {failure_reason(done)}")
    executable, prefix, path = json.loads(done.stdout.splitlines()[-1])
    first = [str(stack.added_packages or ""), *loader.env.get("PYTHONPATH", "").split(":")]
    python = Python(Path(executable), prefix, None, [*filter(None, first), *path])
    hints = [*site.hints, *(["/"] if stack.image else [f"{prefix}/lib", *_VENDOR_FOLDERS])]
    # A node's own file may well have the path that an artifact has here.
    artifacts = [path for path in site.artifacts if path.is_relative_to(spec.folder.resolve())]
    return HostSite(loader, stack.python, site.command, hints, artifacts, python)


def _host_site(spec: Spec, arm: Arm, stack: PreparedStack) -> HostSite:
    programs = framework(spec.workload.framework).programs(spec.workload)
    command = tuple(dict.fromkeys(word for program in programs for word in program)) or spec.workload.command
    interpreter = stack.python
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
