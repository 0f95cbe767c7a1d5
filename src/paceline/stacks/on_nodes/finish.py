"""Finishes the stacks of nodes that share no files, once those are leased."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from subprocess import CompletedProcess

from paceline.frameworks.registry import framework
from paceline.records.base import Arm, Say
from paceline.records.errors import PacelineError
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.spec.stack import Stack
from paceline.stacks.cache import content_id, key_of
from paceline.stacks.environments import Environment, conflict_notes, dependency_notes, unpinned_notes
from paceline.stacks.errors import StackError, in_arm
from paceline.stacks.interpreters import OLDEST
from paceline.stacks.on_nodes.packages import build_for_node, node_installation, packages_tree
from paceline.stacks.on_nodes.probe import NodePython, describe_python
from paceline.stacks.on_nodes.shell import NodeCallError, NodeShell, call_on_all
from paceline.stacks.on_nodes.tree import NodeTree
from paceline.stacks.packages import Package, read_packages
from paceline.stacks.settings import check_flags


def finish_stacks(
    spec: Spec, stacks: Mapping[Arm, PreparedStack], shells: Mapping[Arm, NodeShell], say: Say
) -> dict[Arm, PreparedStack]:
    """Return all stacks ready to run. What is made for them is sent, and one arm is finished before the next."""
    finished = dict(stacks)
    # Read once, so that a branch cannot move between the arms.
    entries = {entry for arm in stacks if stacks[arm].on_nodes for entry in spec.stack(arm).packages}
    named = {entry: read_packages([entry], (), folder=spec.folder)[0] for entry in entries}
    environments: dict[Arm, Environment] = {}
    swaps_on_nodes = any(stack.unfinished and spec.stack(arm).libraries for arm, stack in stacks.items())
    for arm, stack in sorted(stacks.items()):
        if not stack.remote or stack.in_container:
            continue
        shell = shells[arm]
        with in_arm(arm):
            if stack.on_nodes:
                pythons = _find_pythons(spec.stack(arm), shell)
                stack = _with_pythons(stack, pythons, shell)
                if spec.stack(arm).packages:
                    environments[arm] = _install(spec, arm, named, next(iter(pythons.values())), shell, say)
                    stack = _with_packages(stack, arm, environments, shell)
                    stack = stack.model_copy(update={"notes": (*stack.notes, *_commit_notes(spec.stack(arm), named))})
            stack = _with_node_environment(stack, spec.stack(arm), shell)
            check_flags(spec.stack(arm), spec.workload_of(arm), stack, folder=spec.folder)
        if swaps_on_nodes:
            stack = _with_swaps(spec, arm, stack, shell, say)
        finished[arm] = stack.model_copy(update={"unfinished": False, "image": _as_changed(stack)})
    return finished


def _find_pythons(stack: Stack, shell: NodeShell) -> dict[str, NodePython]:
    """Describe a stack's Python on each host. One that lacked it would make its arm look like one that crashes."""
    names = [stack.python, f"{stack.python}/bin/python"] if stack.python else ["python3", "python"]
    problems: dict[str, str] = {}
    for name in names:
        try:
            pythons = call_on_all(shell, name, describe_python)
        except NodeCallError as error:
            problems.setdefault(error.host, error.reason)
            continue
        if not (old := [host for host, python in pythons.items() if tuple(python["version"]) < OLDEST]):
            return pythons
        problems[old[0]] = "it is older"
    # The name that got further says more.
    host, reason = problems.popitem()
    place = f"in {stack.image}" if stack.image else f"on {host}"
    raise StackError(
        f"{names[0]} does not run as Python 3.10 or newer {place} ({reason}). "
        "Give the path of an interpreter or of a virtual environment that all nodes have.",
        key="python",
    )


def _with_pythons(prepared: PreparedStack, pythons: Mapping[str, NodePython], shell: NodeShell) -> PreparedStack:
    first, python = next(iter(pythons.items()))
    notes = list(prepared.notes)
    if others := [host for host, each in pythons.items() if each["fingerprint"] != python["fingerprint"]]:
        notes.append(f"{python['executable']} or its packages are not the same on {', '.join(others)} as on {first}.")
    answers: dict[str, CompletedProcess[str]] = {}

    def run(argv: list[str], *, env: Mapping[str, str]) -> CompletedProcess[str]:
        # Asking again could take a switch of the pods' image.
        if (key := key_of(argv, env)) not in answers:
            answers[key] = shell.run(argv, env=env)
        return answers[key]

    changes = {
        "python": python["executable"],
        "image": _as_running(prepared.image, shell.image_id) if prepared.image else None,
        "installed": key_of(sorted({each["fingerprint"] for each in pythons.values()}), shell.image_id),
        "notes": tuple(notes),
        "run_on_node": run,
    }
    return prepared.model_copy(update=changes)


def _as_running(image: Image, image_id: str | None) -> Image:
    """Give an image the digest that its pods run. One that was loaded into the nodes by hand has only an ID."""
    if not image_id:
        raise PacelineError(f"The cluster does not say which {image.reference} its pods run. See `kubectl get pods`.")
    name, _, running = image_id.rpartition("@")
    digest = image.digest or (running if name else None)
    return image.model_copy(update={"id": digest or running.rpartition("://")[2], "digest": digest})


def _as_changed(stack: PreparedStack) -> Image | None:
    """Mark an image that gets packages or libraries, which must never be recorded as the stock one."""
    if not (stack.image and (stack.added_packages or stack.swaps)):
        return stack.image
    added = stack.added_packages.name if stack.added_packages else None
    return stack.image.derived(id=content_id(stack.image.id, added, [swap.origin.sha256 for swap in stack.swaps]))


def _with_node_environment(prepared: PreparedStack, stack: Stack, shell: NodeShell) -> PreparedStack:
    """Let a stack inherit the node's variables, with its own programs first on the node's PATH."""
    folders = [str(prepared.added_packages / "bin")] if prepared.added_packages else []
    if stack.python or not prepared.image:
        folders.append(str(Path(prepared.python).parent))
    path = {"PATH": os.pathsep.join([*folders, *os.get_exec_path(shell.env)])} if folders else {}
    return prepared.model_copy(update={"inherited": dict(shell.env), "activation": prepared.activation | path})


def _install(
    spec: Spec, arm: Arm, named: Mapping[str, Package], python: NodePython, shell: NodeShell, say: Say
) -> Environment:
    """Install an arm's packages, with those that its framework needs and the node lacks."""
    original = node_installation(python, shell)
    needs = {
        each.name: each for each in read_packages((), framework(spec.workload.framework).requires, folder=spec.folder)
    }
    packages = {name: each for name, each in needs.items() if name not in original.packages}
    for each in (named[entry] for entry in spec.stack(arm).packages):
        packages[each.name] = each._replace(no_deps=each.no_deps or needs.get(each.name, each).no_deps)
    return build_for_node([packages[name] for name in sorted(packages)], python, original, say)


def _with_packages(
    stack: PreparedStack, arm: Arm, environments: Mapping[Arm, Environment], shell: NodeShell
) -> PreparedStack:
    tree = packages_tree(environments[arm], stack.python)
    shell.send(tree)
    # Or else the first launch would compile them, and seem slow to start. What does not compile is no error.
    shell.run_on_all([stack.python, "-I", "-S", "-m", "compileall", "-qq", "-j0", str(tree)])
    notes = (*stack.notes, *_package_notes(arm, environments, tree))
    return stack.model_copy(update={"added_packages": tree, "sent": (*stack.sent, tree), "notes": notes})


def _commit_notes(stack: Stack, named: Mapping[str, Package]) -> list[str]:
    """Say which commit each branch or tag stood for. A bundle pins them from these."""
    return [f"{each} is {named[each]}." for each in stack.packages if "git+" in each and str(named[each]) not in each]


def _package_notes(arm: Arm, environments: Mapping[Arm, Environment], tree: Path) -> Iterator[str]:
    environment = environments[arm]
    yield from conflict_notes(environment)
    yield from unpinned_notes(environment)
    if arm == "candidate" and (baseline := environments.get("baseline")):
        yield from dependency_notes(baseline.versions(), baseline.packages, environment)
    elif arm == "candidate" and environment.original:
        installed = {name: each.version for name, each in environment.original.packages.items()}
        yield from dependency_notes(installed, (), environment)
    if unread := sorted(file.name for file in tree.glob("*.pth") if file.name != "distutils-precedence.pth"):
        yield f"Packages reach the nodes' Python by PYTHONPATH, so it does not run {', '.join(unread)}."


def _with_swaps(spec: Spec, arm: Arm, stack: PreparedStack, shell: NodeShell, say: Say) -> PreparedStack:
    # Only a swap pays for importing the ELF reader.
    from paceline.stacks.swap.apply import swap_on_node

    sent = [spec.folder, *stack.sent, *([stack.source.root] if stack.source else [])]
    if not stack.on_nodes:
        sent.append(Path(stack.python).parent.parent)
    swapped = swap_on_node(spec, arm, stack, NodeTree(shell, stack.python, sent, say), say)
    for path in swapped.sent[len(stack.sent) :]:
        shell.send(path)
    return swapped
