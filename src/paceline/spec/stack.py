"""What one arm runs on."""

import os
import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, JsonValue, ValidationInfo, field_validator, model_validator

from paceline.spec.values import Command, Env, Names, Program, XlaFlags, as_list, from_spec_folder

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.I)
_SIGNED = re.compile(r"[?&]([\w-]*(?:token|signature|sig|secret|password|key|jwt))=(?!\$\{\w+\}(?:&|$))", re.I)


class Artifact(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True):
    """A library to swap in, or a folder, tarball, zip file or wheel that holds some."""

    # An absolute path, or an http(s) URL in which ${NAME} stands for a variable of the shell.
    source: str
    # What the file must hash to.
    sha256: str | None = None
    # These two are only recorded.
    commit: str | None = None
    ci_run: str | None = None

    @property
    def is_url(self) -> bool:
        return bool(_URL.match(self.source))

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: object) -> object:
        if isinstance(given, dict) and "source" not in given:
            raise ValueError("this needs 'source', a path or a URL. It may add sha256, commit and ci_run.")
        if isinstance(given, dict) and isinstance(given["source"], os.PathLike):
            return given | {"source": os.fspath(given["source"])}
        return {"source": os.fspath(given)} if isinstance(given, str | os.PathLike) else given

    @field_validator("source")
    @classmethod
    def _locate(cls, source: str, info: ValidationInfo) -> str:
        if not source or "\0" in source:
            raise ValueError("this needs the path or URL of a library, folder, tarball or wheel.")
        if not _URL.match(source):
            return str(from_spec_folder(source, info))
        if not source.lower().startswith(("http://", "https://")):
            raise ValueError("only http and https URLs can be fetched. Download it, and give its path.")
        if signed := _SIGNED.search(source):
            raise ValueError(
                f"this URL holds a secret in '{signed[1]}', and the spec is stored with the run. "
                f"Export the value in your shell and write {signed[1]}=${{NAME}}."
            )
        return source

    @field_validator("commit", mode="before")
    @classmethod
    def _not_a_number(cls, commit: object) -> object:
        if isinstance(commit, int | float):
            raise ValueError("YAML read this as a number, which may have changed it. Put it in quotes.")
        return commit

    @field_validator("sha256")
    @classmethod
    def _digest(cls, digest: str | None) -> str | None:
        if digest is None:
            return None
        if not (found := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", digest.lower())):
            raise ValueError(f"'{digest}' is not a SHA-256. Give the 64 digits that sha256sum prints.")
        return found[1]


def _profile_name(value: object) -> object:
    return "none" if value is None or value is False else value


class Stack(BaseModel, frozen=True, extra="forbid"):
    image: str | None = None
    python: Program | None = None
    packages: Names = ()
    # True makes `python` the one on PATH by default, and puts `packages` over a copy of its environment.
    keep_packages: bool = False
    # A git ref of the repository that holds the spec. None is the working tree, and the candidate never inherits it.
    ref: str | None = None
    # In place of the workload's.
    command: Command = ()
    tuning: Annotated[str, BeforeValidator(_profile_name)] = "auto"
    env: Env = {}
    xla_flags: XlaFlags = {}
    options: dict[str, JsonValue] = {}
    mounts: Names = ()
    secrets: Names = ()
    libraries: Annotated[tuple[Artifact, ...], BeforeValidator(as_list)] = ()
