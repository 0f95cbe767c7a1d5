"""Pinning one arm: its image, packages, swapped libraries and settings, as they were in a run."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from paceline.agent.sources import place_in
from paceline.bundles.archive import BUNDLE_ROOT, PinnedEnvironment
from paceline.records.base import Say
from paceline.records.errors import InputError
from paceline.records.evidence import Evidence
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.stack import Artifact, Stack
from paceline.spec.values import package_name
from paceline.stacks.cache import content_id
from paceline.stacks.images.files import image_path
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.images.resolve import resolve_image
from paceline.stacks.images.tools import inspect, short_id
from paceline.stacks.installation import installed_in
from paceline.stacks.interpreters import host_stack, run_python
from paceline.stacks.packages import copy_project, read_packages
from paceline.stacks.sources.inventory import may_hold_credentials

# What a shell may have exported that changes speed or results, and that no launch sets for itself.
_TUNABLE = re.compile(r"(NCCL|RCCL|NVTE|HSA|XLA_PYTHON)_|JAX_(PLATFORMS|ENABLE_X64|DEFAULT_MATMUL_PRECISION)$")
_LIST_PACKAGES = """
import importlib.metadata, json, platform
found = {}
for each in importlib.metadata.distributions():
    found.setdefault(each.metadata["Name"] or "", [each.version, json.loads(each.read_text("direct_url.json") or "{}")])
print("\\n" + json.dumps([platform.python_version(), found]))
"""


class InstalledPackages(NamedTuple):
    """An environment's version of Python, and its packages."""

    python: str
    versions: dict[str, str]
    # Of those that came from no index: the URL, with a repository's commit.
    urls: dict[str, str]
    # Of editable installs: the project's folder.
    editable: dict[str, str]


def installed_packages(stack: PreparedStack) -> InstalledPackages | None:
    """List the packages that a stack has now, or return None if its Python does not run."""
    try:
        done = run_python(stack if stack.image else host_stack(stack.python), _LIST_PACKAGES, env={"PYTHONPATH": ""})
    except OSError:
        return None
    if done.returncode:
        return None
    python, listed = json.loads(done.stdout.splitlines()[-1])
    found = {package_name(name): each for name, each in listed.items() if name not in ("", "paceline")}
    urls = {}
    for name, (_, origin) in found.items():
        if vcs := origin.get("vcs_info"):
            part = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
            urls[name] = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{part}"
        elif origin:
            urls[name] = re.sub(r"\?.*|(?<=://)[^/]*@", "", origin["url"])
    editable = {
        name: unquote(origin["url"].removeprefix("file://"))
        for name, (_, origin) in found.items()
        if origin.get("dir_info", {}).get("editable")
    }
    return InstalledPackages(python, {name: found[name][0] for name in sorted(found)}, urls, editable)


@dataclass
class Pins:
    """Pins the arms of one bundle, and gathers the files and images that they need."""

    folder: Path
    scratch: Path
    say: Say
    # By their names in the bundle.
    files: dict[str, Path] = field(default_factory=dict)
    # For each runtime, the IDs of the images to save from its store.
    images: dict[str, set[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def pin_arm(
        self, stack: Stack, prepared: PreparedStack, evidence: Sequence[Evidence]
    ) -> tuple[Stack, PinnedEnvironment | None]:
        """Return the stack with everything pinned as it ran, and its Python environment if it has no image."""
        changes = _settings(stack, prepared, evidence)
        changes |= {"libraries": self._libraries(stack, prepared), "options": prepared.options | stack.options}
        environment = None
        if prepared.on_nodes:
            changes |= self._on_nodes(stack, prepared)
        elif prepared.image:
            changes["image"] = image = self._image(prepared.image, layered=bool(stack.packages or prepared.swaps))
            if stack.packages:
                text = str(image_path(prepared.image.reference, self.folder) or image)
                runtime = prepared.image.runtime
                base = resolve_image(text, runtime=runtime, folder=self.folder, say=self.say, dry_run=False)
                before = _verified_packages(prepared.model_copy(update={"image": base.image}), ())
                now = _verified_packages(prepared, evidence)
                changes["packages"] = self._requirements(stack, prepared, now, before.versions)
        elif stack.packages or not evidence or any("python" in (each.executable or "python") for each in evidence):
            now = _without_project(_verified_packages(prepared, evidence), prepared)
            requirements = self._requirements(stack, prepared, now, {})
            environment = PinnedEnvironment(python=now.python, versions=now.versions, requirements=requirements)
            if stack.packages:
                changes["packages"] = requirements
            if stack.keep_packages:
                # The pins are whole, so nothing is laid over what a replay finds on its PATH.
                python = None if prepared.swaps else prepared.python
                changes |= {"keep_packages": False, "packages": (), "python": python}
        return stack.model_copy(update=changes), environment

    def _on_nodes(self, stack: Stack, prepared: PreparedStack) -> dict[str, object]:
        """Pin what can be of a stack that only the nodes have: its image's digest, and the packages that were added."""
        changes: dict[str, object] = {}
        if prepared.image and (prepared.image.digest or prepared.image.base_digest):
            changes["image"] = self._image(prepared.image, layered=False)
        else:
            self.notes.append(f"Not pinned, as only the nodes have it: {stack.image or stack.python}.")
        if tree := prepared.added_packages:
            if not tree.is_dir():
                raise InputError(f"{tree} is gone. Bundle a run on the machine that prepared it, with its cache.")
            added = InstalledPackages("", {each.name: each.version for each in installed_in(tree)}, {}, {})
            changes["packages"] = self._requirements(stack, prepared, added, {})
        return changes

    def _add(self, name: str, file: Path) -> str:
        """Put a file into the bundle, and return its path for the bundled spec."""
        self.files[name] = file
        return f"{BUNDLE_ROOT}/{name}"

    def _image(self, image: Image, *, layered: bool) -> str:
        """Pin an image, without what Paceline added to it, which a replay adds again."""
        if path := image_path(image.reference, self.folder):
            return self._add(f"images/{_key(path)}/{path.name}", path)
        if digest := image.digest or image.base_digest:
            # With a scheme, the catalog is not asked.
            scheme = image.reference.rpartition("://")[0] or "docker"
            return f"{scheme}://{parse_reference(image.reference).name}@{digest}"
        used = inspect(image.runtime, image.id)
        base = inspect(image.runtime, parse_reference(image.reference).local_name) if layered else used
        base_layers = base["RootFS"]["Layers"] if base else []
        if not used or not base or base_layers != used["RootFS"]["Layers"][: len(base_layers)]:
            raise InputError(
                f"{image.runtime} no longer has {image.reference} as it ran ({short_id(image.id)}), and it has no "
                "digest. Bundle the run on the machine that prepared it, before the image is removed or its name is "
                "reused."
            )
        self.images.setdefault(image.runtime, set()).add(base["Id"])
        return str(base["Id"])

    def _requirements(
        self, stack: Stack, prepared: PreparedStack, now: InstalledPackages, in_image: dict[str, str]
    ) -> tuple[str, ...]:
        """Pin each package that the image does not bring, without its dependencies, as those are all listed."""
        pins = {name: f"{name}=={version}" for name, version in now.versions.items() if in_image.get(name) != version}
        pins |= {name: f"{name} @ {now.urls[name]}" for name in pins.keys() & now.urls.keys()}
        for entry in stack.packages:
            # An image keeps no URLs, so only a note has the commit that a branch stood for.
            prefix = f"{entry} is "
            known = (note[len(prefix) : -1] for note in prepared.notes if note.startswith(prefix))
            entry = next(known, entry)
            has_urls = not (prepared.image or prepared.on_nodes)
            if "://" in entry and "file://" not in entry and has_urls and "${" not in entry:
                continue
            (package,) = read_packages([entry], (), folder=self.folder)
            if package.local:
                pins[package.name] = f"{package.name} @ {self._local_package(package.local)}"
            elif "://" in entry:
                pins[package.name] = package.requirement
        if unbundled := sorted(name for name, pin in pins.items() if " @ file:" in pin):
            names = ", ".join(unbundled)
            self.notes.append(f"Not in the bundle, as the spec's 'packages' does not name them: {names}.")
        return tuple(f"{pins[name]} --no-deps" for name in sorted(pins.keys() - unbundled))

    def _local_package(self, path: Path) -> str:
        """Put a wheel or a project's files into the bundle, and return its path there."""
        name = f"packages/{_key(path)}/{path.name}"
        if path.is_file():
            return self._add(name, path)
        if not (copy := self.scratch / name).exists():
            copy_project(path, copy)
        for file in copy.rglob("*"):
            if not file.is_relative_to(copy / ".git") and file.is_file() and not may_hold_credentials(file):
                self._add(f"{name}/{file.relative_to(copy)}", path / file.relative_to(copy))
        return f"{BUNDLE_ROOT}/{name}"

    def _libraries(self, stack: Stack, prepared: PreparedStack) -> tuple[Artifact, ...]:
        """Put the swapped libraries into the bundle: of an archive or a folder, only they and their GPU kernels."""
        from paceline.stacks.swap.artifacts import open_artifact

        pinned = []
        for artifact in stack.libraries:
            swapped = {swap.origin.sha256 for swap in prepared.swaps if swap.origin.source == artifact.source}
            if artifact.is_url and swapped:
                artifact = artifact.model_copy(update={"sha256": min(swapped)})
            builds = open_artifact(artifact, say=self.say)
            if not swapped <= {build.origin().sha256 for build in builds}:
                raise InputError(
                    f"{artifact.source} has changed since the run. Put back the build that ran, or run the gate again."
                )
            home = f"libraries/{_key(artifact.source)}/lib"
            for build in builds:
                name = Path(home, build.elf.file.relative_to(build.top or build.elf.file.parent))
                source = self._add(str(name), build.elf.file)
                for kernel, file in build.kernels().items():
                    self._add(f"{name.parents[1]}/.kpack/{kernel}", file)
            source = f"{BUNDLE_ROOT}/{home}" if builds[0].top else source
            pinned.append(artifact.model_copy(update={"source": source, "sha256": None}))
        return tuple(pinned)


def _without_project(installed: InstalledPackages, prepared: PreparedStack) -> InstalledPackages:
    """Drop the editable installs of the project itself, which a replay imports from each arm's source instead."""
    if not (source := prepared.source):
        return installed
    own = {name for name, folder in installed.editable.items() if place_in(folder, str(source.root))}
    return installed._replace(versions={name: each for name, each in installed.versions.items() if name not in own})


def _key(source: object) -> str:
    """A short folder name that keeps apart files of the same name from different sources."""
    return short_id(content_id(str(source)))[:8]


def _verified_packages(prepared: PreparedStack, evidence: Sequence[Evidence]) -> InstalledPackages:
    """List a stack's packages, and refuse if their versions are no longer those that the run loaded."""
    if not (now := installed_packages(prepared)):
        place = f"{prepared.python} in {prepared.image.reference}" if prepared.image else prepared.python
        raise InputError(
            f"{place} no longer runs, so its packages cannot be listed. "
            "Bundle a run on the machine that prepared it, before its environments are removed."
        )
    # On PYTHONPATH, another copy may have come first.
    shadowed = any(setting.name == "PYTHONPATH" and setting.value for setting in prepared.settings)
    if not evidence or shadowed:
        return now
    for name, version in evidence[0].versions.items():
        if (current := now.versions.get(name, version)).partition("+")[0] != version.partition("+")[0]:
            raise InputError(
                f"The run had {name} {version}, and {prepared.python} now has {current}. "
                "Put that version back, or run the gate again."
            )
    return now


def _settings(stack: Stack, prepared: PreparedStack, evidence: Sequence[Evidence]) -> dict[str, object]:
    """Spell out every variable and flag of an arm, so that neither a later profile nor another shell has a say."""
    host_env = evidence[0].env if evidence and not prepared.image else {}
    # A value in which a secret was masked is not the one that the arm had.
    private = {*stack.secrets, *(name for name, value in host_env.items() if re.search(r"<\w+>", value))}
    exported = {
        name: value
        for name, value in host_env.items()
        if _TUNABLE.match(name) and name not in private and all(each.env.get(name) == value for each in evidence)
    }
    env = {setting.name: setting.value for setting in prepared.settings if setting.kind == "env"}
    if prepared.added_packages and env.pop("PYTHONPATH", None) and "PYTHONPATH" in stack.env:
        # A replay adds its own folder of packages.
        env["PYTHONPATH"] = stack.env["PYTHONPATH"]
    flags = {setting.name: setting.value for setting in prepared.settings if setting.kind == "xla_flag"}
    return {"tuning": "none", "env": exported | env | {"XLA_FLAGS": None}, "xla_flags": flags}
