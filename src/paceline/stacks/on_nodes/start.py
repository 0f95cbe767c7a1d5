"""What can be done for a stack that exists only on the nodes before any is leased."""

import re

from paceline.records.base import ARMS, Arm
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.spec.stack import Stack
from paceline.stacks.catalog import pinned_reference
from paceline.stacks.errors import StackError, about, in_arm
from paceline.stacks.images.files import image_path
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.interpreters import has_python
from paceline.stacks.packages import read_packages

_IGNORES_PATH = re.compile(r"\bpython[\d.]*(?: -[bBdOPqsSuv]+)* -[bBdOPqsSuv]*[IE]")


def is_on_nodes(spec: Spec, arm: Arm) -> bool:
    """Tell whether an arm runs on an image that the cluster starts, or on a Python that only the nodes can have."""
    stack = spec.stack(arm)
    if stack.image:
        return spec.cluster.starts_images
    if spec.cluster.shares_files or not stack.python:
        return False
    return not has_python(stack.python, folder=spec.folder)


def start_stack(spec: Spec, arm: Arm, *, dry_run: bool) -> PreparedStack:
    """Check an arm's keys, and return the unfinished stack that names what its nodes are to run."""
    stack = spec.stack(arm)
    if stack.mounts and spec.cluster.starts_images:
        raise StackError(
            "a pod cannot mount this machine's folders. Give it volumes and volumeMounts in cluster.pod_template.",
            key="mounts",
        )
    command = " ".join(spec.workload_of(arm).command)
    if stack.packages and (found := _IGNORES_PATH.search(command)):
        raise StackError(
            f"they reach the nodes' own Python by PYTHONPATH, which '{found[0]}' ignores. Leave out -I and -E.",
            key="packages",
        )
    packages = read_packages(stack.packages, (), folder=spec.folder)
    image = _image(spec, stack.image) if stack.image else None
    notes = []
    if stack.mounts:
        notes.append("'mounts' does nothing without an image: the workload sees the node's files as they are.")
    if not image:
        notes.append(f"This machine has no {stack.python}, so the nodes' own is used.")
    if dry_run:
        name = image.reference if image else stack.python
        notes.append(f"Only the nodes can see into {name}, so its Python, variables and XLA flags were not checked.")
        if packages:
            notes.append(f"Would install {', '.join(map(str, packages))} over what it has, once the nodes are there.")
    python = stack.python or "python3"
    return PreparedStack(python=python, image=image, notes=tuple(notes), on_nodes=True, unfinished=True)


def with_pod_images(spec: Spec) -> Spec:
    """Return the spec with its arms' images named as a kubelet takes them, for a cluster that starts them itself."""
    stacks: dict[str, Stack] = {}
    for arm in ARMS:
        if spec.cluster.starts_images and (image := spec.stack(arm).image):
            with in_arm(arm):
                stacks[arm] = spec.stack(arm).model_copy(update={"image": _image(spec, image).reference})
    return spec.model_copy(update=stacks)


def _image(spec: Spec, named: str) -> Image:
    """Name the image as a kubelet takes it. Its ID is only known once a pod runs it."""
    pinned = pinned_reference(named)
    with about("image"):
        if image_path(pinned, spec.folder):
            raise StackError(f"a pod cannot run the file {pinned}. Push it to a registry, and name that.", key="image")
        reference = parse_reference(pinned)
    name, digest = reference.local_name, reference.digest
    return Image(reference=name, runtime="kubernetes", id=digest or name, digest=digest, present=False)
