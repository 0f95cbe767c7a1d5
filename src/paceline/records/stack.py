"""A stack that is ready to run."""

from collections.abc import Callable
from pathlib import Path
from subprocess import CompletedProcess
from typing import Literal

from pydantic import Field, JsonValue
from pydantic.json_schema import SkipJsonSchema

from paceline.records.base import Record
from paceline.records.image import Image
from paceline.records.swap import Swap


class Setting(Record, frozen=True):
    """An environment variable or an XLA flag, and who asked for it. A value of None unsets it."""

    kind: Literal["env", "xla_flag"]
    name: str
    value: str | None
    # "spec", "workload", "profile NAME", "packages", "shell", "node" or "image"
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
    # Whether it runs on nodes that share no files, whose environment its processes inherit in place of the shell's.
    remote: bool = False
    # Whether its Python exists only on the nodes, in a pod's image or on a host.
    on_nodes: bool = False
    # Whether it cannot run until `finish_stacks` has seen the nodes. Its packages and swaps are not in it yet.
    unfinished: bool = False
    # Of one that is on the nodes: a key of what they had installed, and the folder of the packages that go before it.
    installed: str | None = None
    added_packages: Path | None = None
    # Of an unfinished one: the SHA-256 of what each artifact's URL served, so that it is not fetched again.
    downloads: dict[str, str] = {}
    # What nodes that share no files need of this machine, besides its Python's environment and its image.
    sent: tuple[Path, ...] = ()
    # What processes get besides the settings: the image's environment, or the shell's. Never stored.
    inherited: dict[str, str] = Field(default={}, exclude=True, repr=False)
    # Variables that make the stack work, such as PATH for a Python environment. Never stored.
    activation: dict[str, str] = Field(default={}, exclude=True, repr=False)
    # Runs a command on the first node, with more variables, while that is leased. Never stored.
    run_on_node: SkipJsonSchema[Callable[..., CompletedProcess[str]] | None] = Field(
        default=None, exclude=True, repr=False
    )

    @property
    def in_container(self) -> bool:
        """Whether Paceline starts a container for each rank."""
        return bool(self.image) and not self.on_nodes

    @property
    def identity(self) -> str | None:
        """What must stay the same for a run to be resumed, in words. None while that cannot be known."""
        if self.unfinished:
            return None
        parts = [self.image.id if self.image else self.python]
        if self.installed and not self.image:
            parts.append(f"installed packages {self.installed}")
        if self.added_packages:
            parts.append(f"added packages {self.added_packages.name}")
        return " with ".join([*parts, *(f"{swap.soname} {swap.origin.sha256}" for swap in self.swaps)])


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
