"""Published images by name: Paceline's own list, and the user's."""

import os
import re
from contextlib import suppress
from datetime import date
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from paceline.records.errors import InputError
from paceline.spec.values import Env
from paceline.stacks.datafiles import DATA, read_data, validate


def _version(version: object) -> object:
    if isinstance(version, float):
        raise ValueError("put this version in quotes, as YAML reads 3.10 as the number 3.1.")
    return str(version) if isinstance(version, int) else version


def _digest(digest: object) -> str:
    if not re.fullmatch(r"(sha256:)?[0-9a-f]{64}", str(digest)):
        raise ValueError(f"a digest is sha256: and 64 hexadecimal digits, not '{digest}'.")
    return "sha256:" + str(digest).removeprefix("sha256:")


class Release(BaseModel, frozen=True, extra="forbid"):
    """One entry of the catalog: a published image and what it is known to hold."""

    image: str
    digest: Annotated[str, BeforeValidator(_digest)] | None = None
    description: str = ""
    components: dict[str, Annotated[str, BeforeValidator(_version)]] = {}
    env: Env = {}
    note: str | None = None
    source: str | None = None
    # For an image that is also tagged TAG-YYYY-MM-DD: the first date on each base image.
    nightlies: dict[date, str] = {}

    @property
    def pinned(self) -> str:
        return f"{self.image.partition('@')[0]}@{self.digest}" if self.digest else self.image


def catalog() -> dict[str, Release]:
    """Read all releases by name. The user's entries replace Paceline's of the same name."""
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "paceline" / "stacks.yaml"
    named = [Path(name).expanduser() for name in os.environ.get("PACELINE_CATALOG", "").split(os.pathsep) if name]
    releases = dict(_builtin())
    for path in ([home] if home.exists() else []) + named:
        releases |= _read(path)
    return releases


def find_release(text: str) -> Release | None:
    """Look a release up by its name or its image, with or without a nightly's date."""
    releases = catalog()
    known = dict(releases)
    for entry in releases.values():
        references = [entry.image, entry.pinned]
        if entry.digest:
            references.append(f"{repository_of(entry.image)}@{entry.digest}")
        known |= {reference.removeprefix("docker.io/"): entry for reference in references if reference}
    text = text.strip().removeprefix("docker.io/")
    if release := releases.get(text.lower()) or known.get(text):
        return release
    dated = re.fullmatch(r"(.+)-(\d{4}-\d\d?-\d\d?)", text)
    if not (dated and (release := known.get(dated[1])) and release.nightlies):
        return None
    with suppress(ValueError):
        return _nightly(release, date.fromisoformat(dated[2]))
    raise InputError(f"{text}: '{dated[2]}' is not a date. Write a nightly as {dated[1]}-YYYY-MM-DD.")


def pinned_reference(image: str) -> str:
    """What to run for `image`: the catalog's digest if it has one, and anything unknown as it is."""
    release = find_release(image)
    return release.pinned if release else image


def nearest_name(text: str) -> str:
    """A sentence that offers a similar catalog name, or nothing."""
    near = get_close_matches(text.lower(), catalog(), n=1, cutoff=0.7)
    return f" Did you mean '{near[0]}' from the catalog?" if near else ""


def repository_of(image: str) -> str:
    """Strip an image's tag and digest."""
    return re.sub(r"(:[^:/]*)?(@.*)?$", "", image)


def _nightly(release: Release, day: date) -> Release:
    components = dict(release.components)
    if earlier := [first for first in release.nightlies if first <= day]:
        components["base"] = release.nightlies[max(earlier)]
        if cuda := re.search(r"cuda:?(\d+(?:\.\d+)+)", components["base"]):
            components["cuda"] = cuda[1]
    changes = {"image": f"{release.image}-{day}", "digest": None, "components": components, "nightlies": {}}
    return release.model_copy(update=changes)


@cache
def _builtin() -> dict[str, Release]:
    files = sorted((DATA / "catalog").glob("*.yaml"))
    return {name: release for file in files for name, release in _read(file).items()}


def _read(path: Path) -> dict[str, Release]:
    document = read_data(path, example="NAME: {image: REGISTRY/IMAGE:TAG}")
    releases = {}
    for name, entry in document.data.items():
        release = validate(Release, {"image": entry} if isinstance(entry, str) else entry, document, (name,))
        if release.image.startswith((".", "~")) or release.image.endswith((".sif", ".sqsh", ".tar")):
            file = path.absolute().parent / Path(release.image).expanduser()
            release = release.model_copy(update={"image": str(file), "digest": None})
        releases[name.lower()] = release.model_copy(update={"source": release.source or str(path)})
    return releases
