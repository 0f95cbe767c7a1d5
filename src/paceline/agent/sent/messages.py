"""The requests that only a node without the controller's files gets, each followed by its reply.

Paths are the controller's. `mirror.py` says where they lead on the node.
"""

from typing import Literal, NamedTuple, TypedDict

# How a tree's files are made of the stored ones. Nothing writes to `fixed` ones, so they are hard links. Of `plain`
# ones the large are. A `private` tree is a copy, and is put back as it was whenever it is placed again.
TreeKind = Literal["fixed", "plain", "private"]


class ListedFile(NamedTuple):
    """One row of a tree's listing, which is sent as a file of compressed JSON."""

    # What follows the top's path.
    path: str
    kind: Literal["file", "link", "folder"]
    # The name of the stored file, or the link's target.
    origin: str
    size: int
    modified_ns: int
    mode: int


class OpenRequest(TypedDict):
    """Make the run's folder in `scratch`. It is the first request."""

    kind: Literal["open"]
    scratch: str
    run: str
    # Whether the folder outlasts this agent, for the next one in the same pod.
    keep: bool
    # The controller's work folder, and the trees that earlier agents have placed.
    work: str
    placed: dict[str, TreeKind]
    # Joins the agent's environment.
    secrets: dict[str, str]


class OpenReply(TypedDict):
    env: dict[str, str]


class PlaceRequest(TypedDict):
    """Make a tree from its stored listing, unless some of its files are not stored yet.

    The reply has a character for each row, `1` if its file is needed. It is empty once the tree is in place.
    """

    kind: Literal["place"]
    top: str
    listing: str
    tree: TreeKind


class CompareRequest(TypedDict):
    """Fingerprint the node's own folders at these paths. The reply is the fingerprint."""

    kind: Literal["compare"]
    folders: list[str]


class BorrowRequest(TypedDict):
    """Let the node's own folder stand in for the copy of it. It has no reply."""

    kind: Literal["borrow"]
    folder: str


class PythonRequest(TypedDict):
    """Base a sent environment on the first interpreter that has this ABI. The reply is whether there was one."""

    kind: Literal["python"]
    environment: str
    abi: str
    # Paths, or names on the node's PATH.
    candidates: list[str]


class ListRequest(TypedDict):
    """List the files at or under these paths. The reply has each one's number of its path, rest, size and date."""

    kind: Literal["list"]
    paths: list[str]
    # If given, the environment's secrets are first overwritten in those files.
    secrets: list[str] | None


class ReadRequest(TypedDict):
    """Read parts of files, each a path, an offset and a length. The reply has them compressed, in Base64."""

    kind: Literal["read"]
    parts: list[tuple[str, int, int]]


FileRequest = OpenRequest | PlaceRequest | CompareRequest | BorrowRequest | PythonRequest | ListRequest | ReadRequest
