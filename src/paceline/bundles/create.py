"""Packs a run folder into a bundle."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from paceline import __version__
from paceline.agent.masking import HIDDEN, Masker
from paceline.agent.sources import in_project
from paceline.bundles.archive import BUNDLE_ROOT, Bundle, PinnedRun, write_bundle
from paceline.bundles.pins import Pins
from paceline.bundles.scripts import MAX_BYTES, WorkloadFiles
from paceline.bundles.sources import SourceFiles
from paceline.containers.mounts import Mount, parse_mounts
from paceline.records.base import ARMS, Arm, Say
from paceline.records.errors import InputError
from paceline.records.phrases import point_name
from paceline.records.result import GateResult
from paceline.records.run import Run
from paceline.records.stack import Source
from paceline.spec.document import map_texts
from paceline.spec.model import Spec
from paceline.stacks.images.tools import run as run_tool
from paceline.stacks.sources.paths import map_paths
from paceline.store.folder import RunFolder


def bundle_run(folder: RunFolder, path: Path, *, include: Sequence[Path] = (), say: Say) -> Bundle:
    """Write a bundle of a run or a suite to `path`, and return its index. `include` adds files to those found."""
    runs, notes = _started_runs(folder)
    if (kind := runs[0].manifest.kind) == "profile":
        raise InputError(f"{folder.path} holds a profile. Bundle a gate or a run of its spec.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is never overwritten. Give --out a new name.")
    specs = [Spec.model_validate(run.manifest.spec) for run in runs]
    # A suite's workloads share their arms.
    owner, sources = _first_sources(folder)
    scripts = WorkloadFiles(specs[0].folder.resolve() if sources else specs[0].folder)
    for extra in include:
        scripts.include(extra)
    plain = [_with_named_python(spec) for spec in specs]
    for spec in plain:
        scripts.search(spec)
    own = SourceFiles(owner, specs[0], sources, scripts) if sources else None
    with _scratch_beside(path) as scratch:
        if own:
            own.gather(Path(scratch).absolute())
        root = Path(os.path.commonpath([own.root if own else scripts.folder, *scripts.named, *scripts.files]))
        files = {str("files" / file.relative_to(root)): file for file in scripts.files}
        relocate = _relocator(scripts, root, next(iter(sources.values()), None))
        pins = Pins(scripts.folder, Path(scratch), say)
        pinned = [_pin_run(run, spec, pins, relocate) for run, spec in zip(runs, plain, strict=True)]
        files |= pins.files
        notes += [*scripts.notes, *pins.notes, *_changed_files(files, runs[0])]
        if own:
            files |= own.files
            notes += own.notes
        bundle = Bundle(
            paceline=__version__,
            kind=kind,
            suite=bool(folder.members()),
            started=runs[0].manifest.started,
            runs=tuple(pinned),
            images={runtime: f"images/{runtime}.tar" for runtime in ("docker", "podman") if runtime in pins.images},
            sources=own.describe(str("files" / own.root.relative_to(root))) if own else {},
            notes=tuple(sorted(set(notes))),
        )
        _refuse_secrets(specs[0], bundle, files)
        for runtime, name in bundle.images.items():
            files[name] = _save_images(runtime, sorted(pins.images[runtime]), Path(scratch), say)
        return write_bundle(path, bundle, files)


def _scratch_beside(path: Path) -> TemporaryDirectory[str]:
    """Make a temporary folder beside the bundle, where there must be room for the images anyway."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return TemporaryDirectory(dir=path.parent, prefix=".bundling-")
    except OSError as error:
        raise InputError(f"Cannot write in {path.parent}: {error.strerror}. Give --out another place.") from None


def _started_runs(folder: RunFolder) -> tuple[list[Run], list[str]]:
    """The runs that got their nodes, and a note for each that did not."""
    runs = [member.load() for member in folder.members() or [folder]]
    # Settings are decided once the nodes are known.
    if not (started := [run for run in runs if run.manifest.nodes]):
        raise InputError(f"{folder.path} never got its nodes, so there is nothing to pin. Run its spec again.")
    left_out = [_name(run) for run in runs if not run.manifest.nodes]
    sources = {tuple(stack.source and stack.source.digest for stack in run.manifest.stacks.values()) for run in started}
    if "point" in started[0].manifest.spec and len(sources) > 1:
        raise InputError(f"The points of {folder.path} ran different sources. Bundle one's folder, under workloads/.")
    return started, [f"{workload} never started, and is left out." for workload in left_out]


def _name(run: Run) -> str:
    return point_name(run.result.point) if run.result and run.result.point else run.manifest.workload


def _first_sources(folder: RunFolder) -> tuple[RunFolder, dict[Arm, Source]]:
    """Return the folder of the first workload that had private folders, and its arms' sources, if any had."""
    for member in folder.members() or [folder]:
        if sources := {arm: stack.source for arm, stack in member.manifest().stacks.items() if stack.source}:
            return member, sources
    return folder, {}


def _with_named_python(spec: Spec) -> Spec:
    """Move an interpreter's path from the start of the command to each stack's `python`, which says the same."""
    first, *rest = spec.workload.command or ("",)
    stacks = {arm: spec.stack(arm) for arm in ARMS}
    if not re.fullmatch(r".*/python[\d.]*", first) or any(s.image or s.python or s.packages for s in stacks.values()):
        return spec
    python = str(spec.folder / first)
    changes: dict[str, object] = {arm: stack.model_copy(update={"python": python}) for arm, stack in stacks.items()}
    changes["workload"] = spec.workload.model_copy(update={"command": ("python", *rest)})
    return spec.model_copy(update=changes)


def _relocator(scripts: WorkloadFiles, root: Path, source: Source | None) -> Callable[[str], str]:
    """Make a function that points the absolute paths of what is bundled into the bundle."""
    named = sorted(map(str, scripts.named | scripts.files), key=len, reverse=True)
    paths = "|".join([*map(re.escape, named), f"{re.escape(str(scripts.folder))}(?!/)"])
    pattern = re.compile(rf"(?<![\w./>-])(?:{paths})(?![\w.-])")

    def bundled(path: str) -> str:
        return str(Path(BUNDLE_ROOT, "files", Path(path).relative_to(root)))

    def in_source(path: str) -> str:
        assert source
        inside = in_project(path, str(source.root), tuple(map(str, source.excluded)))
        return bundled(inside) if inside else path

    def relocate(text: str) -> str:
        # Every path into the project led to a private copy, and in a replay must not lead to the user's tree.
        if source and BUNDLE_ROOT not in text:
            text = map_paths(text, source.root, in_source)
        return pattern.sub(lambda found: bundled(found[0]), text)

    return relocate


def _pin_run(run: Run, spec: Spec, pins: Pins, relocate: Callable[[str], str]) -> PinnedRun:
    manifest = run.manifest
    changes: dict[str, object] = {"workload": spec.workload.on(manifest.nodes[0].gpus), "notify": ()}
    # An old night would otherwise become its series' latest verdict.
    changes["history"] = False
    environments = {}
    for arm, prepared in manifest.stacks.items():
        stack = spec.stack(arm)
        if stack.python and not (stack.image or stack.packages or prepared.swaps) and Path(stack.python).is_file():
            prepared = prepared.model_copy(update={"python": stack.python})
        evidence = [each for launch in run.launches if launch.arm == arm for each in launch.evidence]
        stack, environment = pins.pin_arm(stack, prepared, evidence)
        mounts = parse_mounts(stack.mounts if prepared.image else (), spec.folder)
        env = _with_import_roots(stack.env, run)
        changes[arm] = stack.model_copy(update={"mounts": tuple(map(_mount_text, mounts)), "env": env})
        if environment:
            environments[arm] = environment
        if prepared.image and prepared.in_container:
            changes["cluster"] = spec.cluster.model_copy(update={"runtime": prepared.image.runtime})
    changes.setdefault("candidate", changes["baseline"])
    data = spec.model_copy(update=changes | {"folder": pins.folder}).model_dump(mode="json")
    return PinnedRun(spec=map_texts(data, relocate), environments=environments, headline=_headline(run))


def _with_import_roots(env: dict[str, str | None], run: Run) -> dict[str, str | None]:
    """Put on PYTHONPATH what an editable install or the shell imported from the project, as a replay has neither."""
    sources = (stack.source for stack in run.manifest.stacks.values() if stack.source)
    if not (roots := [str(root) for source in sources for root in source.import_roots]):
        return env
    return env | {"PYTHONPATH": ":".join(dict.fromkeys(filter(None, [env.get("PYTHONPATH"), *roots])))}


def _mount_text(mount: Mount) -> str:
    text = str(mount.source)
    if mount.target != mount.source:
        text += f":{mount.target}"
    return f"{text}:ro" if mount.read_only else text


def _headline(run: Run) -> str:
    nodes, result = run.manifest.nodes, run.result
    if isinstance(result, GateResult):
        found = result.headline
    elif result and result.ok:
        found = "Finished"
    else:
        found = "No result"
    devices = f"{len(nodes[0].gpus)} {nodes[0].gpus[0].name}" if nodes[0].gpus else f"{nodes[0].cores} cores"
    return f"{run.manifest.workload} on {len(nodes)} x {devices}. {found}"


def _changed_files(files: dict[str, Path], run: Run) -> Iterator[str]:
    """Yield a note for each file that changed since the run. A run keeps no hashes of these, so dates have to tell."""
    for file in files.values():
        if file.stat().st_mtime > run.manifest.started.timestamp():
            yield f"{file} was changed after the run started, and is bundled as it is now."


def _refuse_secrets(spec: Spec, bundle: Bundle, files: dict[str, Path]) -> None:
    """Refuse a bundle whose index or own files hold one of the spec's secrets, or a URL with a login."""
    mask = Masker([*spec.baseline.secrets, *spec.candidate.secrets, *(target.variable for target in spec.notify)])
    own = [file for name, file in files.items() if name.startswith(("files/", "packages/", "sources/"))]
    for source in (None, *(file for file in own if file.stat().st_size <= MAX_BYTES)):
        text = source.read_text(errors="replace") if source else bundle.model_dump_json()
        if (masked := mask(text)) != text:
            marks = re.findall(r"<(\w+)>", masked)
            name = next(name for name in marks if masked.count(f"<{name}>") > text.count(f"<{name}>"))
            secret = "a URL with a login" if f"<{name}>" == HIDDEN else f"the value of {name}"
            raise InputError(
                f"{source or 'The spec'} holds {secret}, and a bundle is made to be passed on. "
                "Read it from the environment instead."
            )


def _save_images(runtime: str, ids: Sequence[str], scratch: Path, say: Say) -> Path:
    """Save images to one archive, which holds the layers that they share once."""
    say(f"Saving what has no digest from {runtime}'s store.")
    file = scratch / f"{runtime}.tar"
    several = ["--multi-image-archive"] if runtime == "podman" else []
    run_tool([runtime, "save", *several, f"--output={file}", *ids], "Cannot save the images")
    return file
