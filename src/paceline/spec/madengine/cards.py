"""Reads madengine's model cards from a `models.json`, and from those in the folders under its `scripts`."""

import json
import posixpath
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError, model_validator

from paceline.records.base import Record
from paceline.records.errors import InputError

MAX_BYTES = 8 << 20
MAX_CARDS = 5000

_SHAPE = 'a list of models, such as [{"name": "dummy", "scripts": "scripts/dummy/run.sh"}]'


def _split_tags(tags: object) -> object:
    return tags.split(",") if isinstance(tags, str) else tags


def _flag_as_text(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


class _CardPart(BaseModel, frozen=True, extra="allow", str_strip_whitespace=True):
    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: object) -> object:
        """Take a field that is null or empty for one that is left out."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, "", [], {})}


class CardLauncher(_CardPart, frozen=True):
    launcher: str = ""
    nnodes: PositiveInt | None = None
    nproc_per_node: PositiveInt | None = None


class CardSlurm(_CardPart, frozen=True):
    nodes: PositiveInt | None = None
    gpus_per_node: PositiveInt | None = None


class ModelCard(_CardPart, frozen=True):
    """One entry of `models.json`. Fields that are not listed here are in `model_extra`."""

    name: str = Field(min_length=1, max_length=200)
    # A file that ends in .sh, .slurm or .py, or else a folder with a run.sh.
    scripts: str = Field(min_length=1, max_length=1000)
    # Words for a shell.
    args: str = Field(default="", max_length=20_000)
    tags: Annotated[list[str], BeforeValidator(_split_tags), Field(max_length=100)] = []
    # -1 is all of a node's.
    n_gpus: int = Field(default=-1, ge=-1, le=1024)
    nnodes: PositiveInt | None = None
    # Seconds for one run. Zero or less is madengine's default.
    timeout: float = Field(default=0, lt=1e8, allow_inf_nan=False)
    env_vars: dict[str, Annotated[str | None, BeforeValidator(_flag_as_text)]] = {}
    distributed: CardLauncher = CardLauncher()
    slurm: CardSlurm = CardSlurm()
    # What the names of its Dockerfiles start with.
    dockerfile: str = ""
    dockercontext: str = "docker"
    url: str = ""
    data: str = ""
    cred: str = ""
    multiple_results: str = ""
    skip_gpu_arch: str = ""
    additional_docker_run_options: str = ""
    owner: str = ""
    training_precision: str = ""
    log_error_pattern_scan: bool = True
    log_error_patterns: list[str] = []
    log_error_benign_patterns: list[str] = []

    @property
    def nodes(self) -> int:
        return self.distributed.nnodes or self.slurm.nodes or self.nnodes or 1

    @property
    def gpus(self) -> int | None:
        """How many GPUs of each node it uses. None is all."""
        given = self.slurm.gpus_per_node or self.distributed.nproc_per_node or self.n_gpus
        return None if given < 0 else given


class SkippedModel(Record, frozen=True):
    name: str
    reason: str


class CardFiles(NamedTuple):
    # Where the cards' paths start.
    root: Path
    cards: list[ModelCard]
    skipped: list[SkippedModel]


def read_cards(path: Path) -> CardFiles:
    """Read a file's cards, and those that madengine would find beside it. Raises InputError if a file is unusable."""
    entries = [("", entry) for entry in _entries(path)]
    root = path.absolute().parent.resolve() if path.is_file() and path.parts[:2] != ("/", "dev") else Path.cwd()
    skipped = []
    if root.parent.name == "scripts" and (root.parents[1] / "models.json").is_file():
        entries, root = [(root.name, entry) for _, entry in entries], root.parents[1]
    else:
        for file in sorted(root.glob("scripts/*/models.json")):
            entries += [(file.parent.name, entry) for entry in _entries(file)]
        for file in sorted(root.glob("scripts/*/get_models_json.py")):
            reason = "get_models_json.py makes its models, and is not run. Save them as a models.json in its folder."
            skipped.append(SkippedModel(name=f"{file.parent.name}/*", reason=reason))
    if len(entries) > MAX_CARDS:
        raise InputError(f"{path} has {len(entries):,} models, and {MAX_CARDS:,} is the limit. Split the file.")
    cards = []
    for place, (scope, entry) in enumerate(entries, 1):
        try:
            cards.append(_in_scope(ModelCard.model_validate(entry), scope))
        except ValidationError as error:
            name = entry.get("name") if isinstance(entry, dict) else None
            name = name[:200] if isinstance(name, str) and name.strip() else f"entry {place}"
            skipped.append(SkippedModel(name=posixpath.join(scope, name), reason=_explain(error)))
    return CardFiles(root, cards, skipped)


def _entries(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of madengine's models.json.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for models. Is it the right file?")
    try:
        # Numbers stay as they were typed, so "8" and 8 are alike and 1.10 is not 1.1.
        entries = json.loads(content, parse_int=str, parse_float=str, parse_constant=str)
    except json.JSONDecodeError as error:
        hint = f"It must hold {_SHAPE}, with no comments and no comma after a last item."
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. {hint}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. It must hold {_SHAPE}.") from None
    if not isinstance(entries, list):
        raise InputError(f"{path} must hold {_SHAPE}.")
    return entries


def _in_scope(card: ModelCard, scope: str) -> ModelCard:
    """Give a card from scripts/SCOPE/models.json its full name, and paths that start at the root."""
    if not scope:
        return card
    paths = {"scripts": card.scripts, "dockerfile": card.dockerfile}
    moved = {key: posixpath.normpath(posixpath.join("scripts", scope, path)) for key, path in paths.items() if path}
    return card.model_copy(update={"name": f"{scope}/{card.name}", **moved})


def _explain(error: ValidationError) -> str:
    """Say what is wrong with a card, without the values, which may be secrets."""
    problems = []
    for detail in error.errors()[:5]:
        field = ".".join(map(str, detail["loc"]))[:100]
        if detail["type"] == "missing":
            problems.append(f"It has no '{field}'.")
        elif detail["type"] == "model_type":
            problems.append(f"{field or 'It'} is not an object of fields and values.")
        else:
            problems.append(f"{field}: {detail['msg'].replace('Input', 'this', 1)}.")
    return " ".join([*problems, "Correct that, and import again."])
