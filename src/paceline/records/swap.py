"""A library that was put in place of another. Paths are as the workload saw them before the swap."""

from typing import Literal

from paceline.records.base import Record


class Origin(Record, frozen=True):
    """Where a swapped library came from."""

    # A path or a URL, as the spec gives it.
    source: str
    # Of the file that `source` names; for a folder, of the library in it.
    sha256: str
    # The library's place in a folder, tarball or wheel.
    member: str | None = None
    commit: str | None = None
    ci_run: str | None = None


class SearchPath(Record, frozen=True):
    tag: Literal["RPATH", "RUNPATH"]
    text: str


class Bridge(Record, frozen=True):
    """A library that the new one needs, and the other version that stands in for it."""

    needed: str
    provided: str
    # Those that get a link from the one name to the other.
    folders: tuple[str, ...] = ()


class Copy(Record, frozen=True):
    """One file that is replaced. An id is a build-id, or the SHA-256 of a file that has none."""

    path: str
    old_id: str
    # None in a dry run, if it is the hash of a file that is yet to be made.
    new_id: str | None = None
    search_path: SearchPath | None = None
    # Bridged libraries that it asks for by the stack's name, as it would find no link.
    renamed: dict[str, str] = {}
    # Libraries from the artifact that it needs and the stack lacks. They are put beside it.
    carried: tuple[str, ...] = ()
    # What the loader could not find for the old file either.
    already_missing: tuple[str, ...] = ()


class Swap(Record, frozen=True):
    soname: str
    origin: Origin
    build_id: str | None = None
    copies: tuple[Copy, ...] = ()
    bridges: tuple[Bridge, ...] = ()
    # GPU kernel files that go in ../.kpack, as seen from each copy's folder.
    kpack: tuple[str, ...] = ()
