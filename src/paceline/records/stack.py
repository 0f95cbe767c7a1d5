"""A stack that is ready to run."""

from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue

from paceline.records.base import Record
from paceline.records.image import Image
from paceline.records.swap import Swap


class Setting(Record, frozen=True):
    """An environment variable or an XLA flag, and who asked for it. A value of None unsets it."""

    kind: Literal["env", "xla_flag"]
    name: str
    value: str | None
    # "spec", "workload", "profile NAME", "shell" or "image"
    source: str
    reason: str | None = None


class Source(Record, frozen=True):
    """The code that an arm runs, and the private copy in which its launches work."""

    # The user's repository or, without one, the spec's folder.
    root: Path
    git_folder: Path | None = None
    # None for the working tree.
    ref: str | None = None
    commit: str | None = None
    # How many of the working tree's source files differ from that commit's.
    uncommitted: int = 0
    # Of all its source files. None in a dry run, like `private`.
    digest: str | None = None
    # What the user has at /a/b is at a/b in this folder.
    private: Path | None = None
    # What is under the root and is not copied, such as runs, and which of those are Python environments.
    excluded: tuple[Path, ...] = ()
    environments: tuple[Path, ...] = ()
    # The folders whose large files are seen through overlay mounts, and not copied.
    overlays: tuple[Path, ...] = ()
    # The folders of the project that the shell's PYTHONPATH or an editable install imports from.
    import_roots: tuple[Path, ...] = ()
    # The variables that lead into the copy, besides the search paths: they name files in which the arms differ.
    path_variables: tuple[str, ...] = ()


class PreparedStack(Record, frozen=True):
    # The interpreter, as the workload sees it.
    python: str
    image: Image | None = None
    swaps: tuple[Swap, ...] = ()
    # None unless the spec has private folders.
    source: Source | None = None
    # Filled in once the nodes' GPUs are known.
    settings: tuple[Setting, ...] = ()
    # The workload options that its tuning profile set.
    options: dict[str, JsonValue] = {}
    notes: tuple[str, ...] = ()
    # Whether its Python exists only on the nodes, in a pod's image or on a host.
    on_nodes: bool = False
    # What nodes that share no files need of this machine, besides its Python's environment and its image.
    sent: tuple[Path, ...] = ()
    # What processes get besides the settings: the image's environment, or the shell's. Never stored.
    inherited: dict[str, str] = Field(default={}, exclude=True, repr=False)
    # Variables that make the stack work, such as PATH for a Python environment. Never stored.
    activation: dict[str, str] = Field(default={}, exclude=True, repr=False)


class Contents(Record, frozen=True):
    """What an image or a Python environment holds."""

    name: str
    image: str | None = None
    digest: str | None = None
    # False if all of this is only what the catalog says.
    inspected: bool
    components: dict[str, str] = {}
    # Each copy of NCCL or RCCL, and the version that it reports.
    libraries: dict[str, str] = {}
    # The repositories and commits in JAX Toolbox's manifest.
    sources: dict[str, str] = {}
    env: dict[str, str] = {}
    xla_flags: dict[str, str] = {}
    packages: dict[str, str] = {}
    # Sentences on where it is not what the catalog says.
    disagreements: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class ContentsDifference(Record, frozen=True):
    """One value that two stacks' contents do not share."""

    # A field of Contents.
    section: str
    name: str
    left: str | None
    right: str | None
