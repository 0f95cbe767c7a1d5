"""Writes a spec for each of madengine's models, and a suite for each of its tags."""

import math
import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from paceline.agent.masking import Masker
from paceline.records.base import Record
from paceline.records.errors import InputError
from paceline.records.phrases import first_few
from paceline.spec.document import MAX_VALUES, parse_document
from paceline.spec.load import load_given
from paceline.spec.madengine.cards import SkippedModel, read_cards
from paceline.spec.madengine.convert import RUNNER, ConvertedCard, convert
from paceline.spec.model import Gate
from paceline.spec.suite import MAX_WORKLOADS

JUDGED = (
    "A gate judges the steps that a script logs, or its jitted calls. Failing both, it judges the wall time and the "
    "rates and times that the script reports. An error in the output, or a missing result, is a crash."
)


class ImportNote(Record, frozen=True):
    """Something that is not carried over."""

    field: str
    text: str


class ImportedModel(Record, frozen=True):
    name: str
    spec: Path
    notes: tuple[ImportNote, ...]


class ImportedSuite(Record, frozen=True):
    tag: str
    spec: Path
    models: tuple[str, ...]
    notes: tuple[ImportNote, ...]


class ModelsImport(Record, frozen=True):
    folder: Path
    models: tuple[ImportedModel, ...]
    suites: tuple[ImportedSuite, ...]
    skipped: tuple[SkippedModel, ...]


def import_models(path: Path, out: Path) -> ModelsImport:
    """Write the specs to `out`. Raises InputError, with nothing written, if there are none or a file is in the way."""
    root, cards, skipped = read_cards(path)
    folder = _SpecFolder(out)
    models, tagged = [], defaultdict(list)
    for card in cards:
        name = folder.free_name(card.name)
        try:
            converted = convert(card, name, root=root, out=out.resolve())
            models.append(folder.add_model(converted))
        except InputError as error:
            skipped.append(SkippedModel(name=card.name, reason=str(error)))
            continue
        for tag in dict.fromkeys(filter(None, card.tags)):
            tagged[tag].append(converted)
    skipped = [SkippedModel(name=folder.shown(each.name), reason=folder.shown(each.reason)) for each in skipped]
    if not models:
        reasons = (f"  {each.name}: {each.reason}" for each in skipped[:10])
        raise InputError("\n".join([f"{path} has no model that can be imported.", *reasons]))
    suites = [suite for tag, members in tagged.items() for suite in folder.add_suites(tag, members)]
    folder.write()
    return ModelsImport(folder=out, models=tuple(models), suites=tuple(suites), skipped=tuple(skipped))


class _SpecFolder:
    """Gathers the files, so that all are written or none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.texts = {RUNNER: files(__package__).joinpath(RUNNER).read_text(encoding="utf-8")}
        self._mask = Masker()

    def shown(self, text: str) -> str:
        """Make a text one printable line without secrets, for a comment or a terminal."""
        return "".join(each if each.isprintable() else " " for each in self._mask(text))

    def free_name(self, wanted: str) -> str:
        """Make a name that is safe for a file, and that no other spec has."""
        plain = unicodedata.normalize("NFKD", self._mask(wanted)).encode("ascii", "ignore").decode()
        name = base = re.sub(r"[^a-z0-9_.-]+", "-", plain.lower())[:100].strip(".-") or "model"
        number = 1
        while f"{name}.yaml" in self.texts:
            number += 1
            name = f"{base}-{number}"
        return name

    def add_model(self, model: ConvertedCard) -> ImportedModel:
        """Add a model's spec. Raises InputError if a gate would refuse it."""
        notes, name = self._notes(model.notes), self.shown(model.card.name)
        text = _render(f"madengine's model {name}.", notes, _spec(model.workload, [model]))
        data = parse_document(text.encode(), name="Its spec").data
        # The secrets need not be exported yet.
        load_given(data | {"baseline": None}, self.path)
        self.texts[file := f"{model.workload['name']}.yaml"] = text
        return ImportedModel(name=name, spec=self.path / file, notes=notes)

    def add_suites(self, tag: str, members: Sequence[ConvertedCard]) -> Iterator[ImportedSuite]:
        """Add a tag's suite, or several where its models cannot be in one."""
        parts = list(_split(members))
        for part in parts:
            nodes = part[0].card.nodes
            name = self.free_name(f"tag-{tag}-{nodes}-nodes" if nodes > 1 and len(parts) > 1 else f"tag-{tag}")
            notes = self._notes(dict(_suite_notes(part, len(parts))))
            # One lease serves them all. The runner still shows each script only its own number of GPUs.
            gpus = max(each.workload.get("gpus", 0) for each in part)
            workloads = [each.workload | ({"gpus": gpus} if gpus else {}) for each in part]
            title = f"madengine's tag {self.shown(tag)}. Each model's own spec says what it lacks."
            self.texts[f"{name}.yaml"] = _render(title, notes, _spec(workloads, part))
            models = tuple(self.shown(each.card.name) for each in part)
            yield ImportedSuite(tag=self.shown(tag), spec=self.path / f"{name}.yaml", models=models, notes=notes)

    def write(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give a folder with --out.")
        paths = [self.path / name for name in self.texts]
        if taken := [path.name for path in paths if path.exists() or path.is_symlink()]:
            remedy = "Nothing was written. Give another folder with --out."
            raise InputError(f"{self.path} already has {first_few(taken, 3)}. {remedy}")
        self.path.mkdir(parents=True, exist_ok=True)
        for path in paths:
            with path.open("x", encoding="utf-8") as file:
                file.write(self.texts[path.name])

    def _notes(self, notes: dict[str, str]) -> tuple[ImportNote, ...]:
        return tuple(ImportNote(field=self.shown(field), text=self.shown(text)) for field, text in notes.items())


def _split(members: Sequence[ConvertedCard]) -> Iterator[list[ConvertedCard]]:
    """Group models by their nodes, as a suite runs each on all of them, and keep each group within a spec's limits."""
    for nodes in sorted({each.card.nodes for each in members}):
        part: list[ConvertedCard] = []
        characters = 0
        for member in (each for each in members if each.card.nodes == nodes):
            # A value takes at least four characters here, with its quotes and its comma.
            size = len(str(member.workload))
            if part and (len(part) == MAX_WORKLOADS or characters + size > 3 * MAX_VALUES):
                yield part
                part, characters = [], 0
            part.append(member)
            characters += size
        yield part


def _suite_notes(members: Sequence[ConvertedCard], parts: int) -> Iterator[tuple[str, str]]:
    if parts > 1:
        rule = f"A suite has one number of nodes and at most {MAX_WORKLOADS} models"
        yield "tags", f"{rule}, so this tag has {parts} suites. Gate or run each."
    if len(images := {each.card.dockerfile for each in members}) > 1:
        remedy = "Use an image that suits all, or use the models' own specs."
        yield "dockerfile", f"Its models have {len(images)} different images, and a suite has one. {remedy}"


def _spec(workload: object, models: Sequence[ConvertedCard]) -> dict[str, Any]:
    """Put the sections around one model's workload, or around a suite's list of them."""
    spec: dict[str, Any] = {"workload": workload}
    if secrets := list(dict.fromkeys(name for model in models for name in model.secrets)):
        spec["baseline"] = {"secrets": secrets}
    if (nodes := models[0].card.nodes) > 1:
        spec["cluster"] = {"nodes": nodes}
    # madengine's timeout is for one run, and a gate makes several.
    timeouts, usual = [math.ceil(model.card.timeout) for model in models], Gate().budget
    spec["gate"] = {"budget": f"{math.ceil(sum(max(usual, each) for each in timeouts) / 60)}m"}
    if min(timeouts) > 0:
        spec["gate"]["start_timeout"] = f"{max(timeouts)}s"
    return spec


def _render(title: str, notes: Sequence[ImportNote], spec: dict[str, Any]) -> str:
    lines = [title, *textwrap.wrap(JUDGED, 116)]
    if notes:
        lines += ["", "Not carried over:", *(f"- {note.field}: {note.text}" for note in notes)]
    comments = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    body = yaml.safe_dump(spec, sort_keys=False, default_flow_style=None, width=116)
    return f"{comments}{body}# Say what differs, as in candidate: {{env: {{NCCL_PROTO: Simple}}}}\n"
