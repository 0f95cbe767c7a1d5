"""Reading tuning profiles and catalogs, Paceline's or the user's, with the same care as a spec."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from paceline.records.errors import InputError, suggest
from paceline.spec.document import MAX_BYTES, Document, KeyPath, parse_document

DATA = Path(__file__).with_name("data")

Model = TypeVar("Model", bound=BaseModel)


def read_data(path: Path, *, example: str) -> Document:
    """Parse a YAML file. `example` is a valid line for its errors to show."""
    try:
        with path.open("rb") as file:
            return parse_document(file.read(MAX_BYTES + 1), name=str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a YAML file.") from None
    except InputError as error:
        raise InputError(str(error).replace("workload: llama-tiny", example).replace("spec ", "file ")) from None


def validate(model: type[Model], data: Any, document: Document, path: KeyPath) -> Model:
    """Build a model from the data at `path` in a document. An error names the file, the line and the key."""
    try:
        # A key with nothing after it says nothing.
        given = {key: data[key] for key in data if data[key] is not None} if isinstance(data, dict) else data
        return model.model_validate(given)
    except ValidationError as error:
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        place = tuple(map(str, detail["loc"]))
        message = detail["msg"].removeprefix("Value error, ").replace("Input", "this", 1).rstrip(".") + "."
        if detail["type"] == "missing":
            message = "this key is needed."
        elif detail["type"] in ("model_type", "dict_type"):
            message = f"this needs a mapping of keys to values, not {detail['input']!r}."
        elif detail["type"] == "extra_forbidden":
            schema = model.model_json_schema()
            sections = [schema] if len(place) == 1 else schema["$defs"].values()
            keys = {key for section in sections for key in section.get("properties", ())}
            message = f"unknown key. {suggest(place[-1], keys)}"
        raise document.error((*path, *place), message) from None
