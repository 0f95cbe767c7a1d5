"""Pinning one arm: its image, packages, swapped libraries and settings, as they were in a run."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from paceline.bundles.archive import HERE, PinnedEnvironment
from paceline.bundles.scripts import may_hold_credentials
from paceline.records.base import Say
from paceline.records.errors import InputError
from paceline.records.evidence import Evidence
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.stack import Artifact, Stack
from paceline.spec.values import package_name
from paceline.stacks.images.files import image_path
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.images.resolve import resolve_image
from paceline.stacks.images.tools import content_id, inspect, short
from paceline.stacks.interpreters import on_this_machine, run_python
from paceline.stacks.packages import copy_project, read_packages

# What a shell may have exported that changes speed or results, and that no launch sets for itself.
_TUNABLE = re.compile(r"(NCCL|RCCL|NVTE|HSA|XLA_PYTHON)_|JAX_(PLATFORMS|ENABLE_X64|DEFAULT_MATMUL_PRECISION)$")
_OWN_PATH = {"PYTHONPATH": ""}
_LIST_PACKAGES = """
import importlib.metadata, json, platform
found = {}
for each in importlib.metadata.distributions():
    found.setdefault(each.metadata["Name"] or "", [each.version, json.loads(each.read_text("direct_url.json") or "{}")])
print("\\n" + json.dumps([platform.python_version(), found]))
"""


class Installed(NamedTuple):
    python: str
    versions: dict[str, str]
    # Of those that came from no index: the URL, with a repository's commit.
    urls: dict[str, str]


def installed(stack: PreparedStack) -> Installed | None:
    """None if its Python does not run."""
    try:
        done = run_python(stack if stack.image else on_this_machine(stack.python), _LIST_PACKAGES, env=_OWN_PATH)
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
    return Installed(python, {name: found[name][0] for name in sorted(found)}, urls)


@dataclass
class Pins:
    """Gathers what the arms of one bundle need."""

    folder: Path
    scratch: Path
    say: Say
    # By their names in the bundle.
    files: dict[str, Path] = field(default_factory=dict)
    # For each runtime, the IDs of the images to save from its store.
    images: dict[str, set[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def arm(
        self, stack: Stack, ran: PreparedStack, evidence: Sequence[Evidence]
    ) -> tuple[Stack, PinnedEnvironment | None]:
        changes = _settings(stack, ran, evidence)
        changes |= {"libraries": self._libraries(stack, ran), "options": ran.options | stack.options}
        environment = None
        if ran.image:
            changes["image"] = image = self._image(ran.image, layered=bool(stack.packages or ran.swaps))
            if stack.packages:
                text = str(image_path(ran.image.reference, self.folder) or image)
                base = resolve_image(text, runtime=ran.image.runtime, folder=self.folder, say=self.say, dry_run=False)
                before = _as_it_was(ran.model_copy(update={"image": base.image}), ())
                changes["packages"] = self._requirements(stack, ran, _as_it_was(ran, evidence), before.versions)
        elif stack.packages or not evidence or any("python" in (each.executable or "python") for each in evidence):
            now = _as_it_was(ran, evidence)
            requirements = self._requirements(stack, ran, now, {})
            environment = PinnedEnvironment(python=now.python, versions=now.versions, requirements=requirements)
            if stack.packages:
                changes["packages"] = requirements
        return stack.model_copy(update=changes), environment

    def _add(self, name: str, file: Path) -> str:
        self.files[name] = file
        return f"{HERE}/{name}"

    def _image(self, image: Image, *, layered: bool) -> str:
        """Without what Paceline added to it, which a replay adds again."""
        if path := image_path(image.reference, self.folder):
            return self._add(f"images/{_key(path)}/{path.name}", path)
        if digest := image.digest or image.base_digest:
            # With a scheme, the catalog is not asked.
            scheme = image.reference.rpartition("://")[0] or "docker"
            return f"{scheme}://{parse_reference(image.reference).name}@{digest}"
        ran = inspect(image.runtime, image.id)
        base = inspect(image.runtime, parse_reference(image.reference).local_name) if layered else ran
        if not ran or not base or base["RootFS"]["Layers"] != ran["RootFS"]["Layers"][: len(base["RootFS"]["Layers"])]:
            raise InputError(
                f"{image.runtime} no longer has {image.reference} as it ran ({short(image.id)}), and it has no digest. "
                "Bundle the run on the machine that prepared it, before the image is removed or its name is reused."
            )
        self.images.setdefault(image.runtime, set()).add(base["Id"])
        return str(base["Id"])

    def _requirements(self, stack: Stack, ran: PreparedStack, now: Installed, given: dict[str, str]) -> tuple[str, ...]:
        """Each without its dependencies, as those are all listed. `given` is what an image brings."""
        pins = {name: f"{name}=={version}" for name, version in now.versions.items() if given.get(name) != version}
        pins |= {name: f"{name} @ {now.urls[name]}" for name in pins.keys() & now.urls.keys()}
        for entry in stack.packages:
            # An image keeps no URLs, so only a note has the commit that a branch stood for.
            known = (note[len(entry) + 4 : -1] for note in ran.notes if note.startswith(f"{entry} is "))
            entry = next(known, entry)
            if "://" in entry and "file://" not in entry and not ran.image and "${" not in entry:
                continue
            (package,) = read_packages([entry], (), folder=self.folder)
            if package.local:
                pins[package.name] = f"{package.name} @ {self._local(package.local)}"
            elif "://" in entry:
                pins[package.name] = package.requirement
        if lost := sorted(name for name, pin in pins.items() if " @ file:" in pin):
            self.notes.append(f"Not in the bundle, as the spec's 'packages' does not name them: {', '.join(lost)}.")
        return tuple(f"{pins[name]} --no-deps" for name in sorted(pins.keys() - lost))

    def _local(self, path: Path) -> str:
        name = f"packages/{_key(path)}/{path.name}"
        if path.is_file():
            return self._add(name, path)
        if not (copy := self.scratch / name).exists():
            copy_project(path, copy)
        for file in copy.rglob("*"):
            if not file.is_relative_to(copy / ".git") and file.is_file() and not may_hold_credentials(file):
                self._add(f"{name}/{file.relative_to(copy)}", path / file.relative_to(copy))
        return f"{HERE}/{name}"

    def _libraries(self, stack: Stack, ran: PreparedStack) -> tuple[Artifact, ...]:
        """Of an archive or a folder, only its libraries and their GPU kernels."""
        from paceline.stacks.swap.artifacts import open_artifact

        pinned = []
        for artifact in stack.libraries:
            swapped = {swap.origin.sha256 for swap in ran.swaps if swap.origin.source == artifact.source}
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
            source = f"{HERE}/{home}" if builds[0].top else source
            pinned.append(artifact.model_copy(update={"source": source, "sha256": None}))
        return tuple(pinned)


def _key(source: object) -> str:
    return short(content_id(str(source)))[:8]


def _as_it_was(ran: PreparedStack, evidence: Sequence[Evidence]) -> Installed:
    if not (now := installed(ran)):
        place = f"{ran.python} in {ran.image.reference}" if ran.image else ran.python
        raise InputError(
            f"{place} no longer runs, so its packages cannot be listed. "
            "Bundle a run on the machine that prepared it, before its environments are removed."
        )
    # On PYTHONPATH, another copy may have come first.
    shadowed = any(setting.name == "PYTHONPATH" and setting.value for setting in ran.settings)
    for name, version in evidence[0].versions.items() if evidence and not shadowed else ():
        if (current := now.versions.get(name, version)).partition("+")[0] != version.partition("+")[0]:
            raise InputError(
                f"The run had {name} {version}, and {ran.python} now has {current}. "
                "Put that version back, or run the gate again."
            )
    return now


def _settings(stack: Stack, ran: PreparedStack, evidence: Sequence[Evidence]) -> dict[str, object]:
    """Everything is spelled out, so that neither a later profile nor another shell has a say."""
    exported = {
        name: value
        for name, value in (evidence[0].env if evidence and not ran.image else {}).items()
        if _TUNABLE.match(name) and name not in stack.secrets and all(each.env.get(name) == value for each in evidence)
    }
    env = {setting.name: setting.value for setting in ran.settings if setting.kind == "env"}
    flags = {setting.name: setting.value for setting in ran.settings if setting.kind == "xla_flag"}
    return {"tuning": "none", "env": exported | env | {"XLA_FLAGS": None}, "xla_flags": flags}
