"""Sends trees of files to the nodes' agents, and fetches files from them."""

import base64
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from paceline.agent.protocol import Request
from paceline.agent.sent.messages import ListRequest, PlaceRequest, ReadRequest, TreeKind
from paceline.clusters.base import SentFile
from paceline.launch.sending.listing import Listing, list_tree
from paceline.records.base import Say
from paceline.records.counts import count
from paceline.records.errors import PacelineError

# A node that is lost shows by its silence, so this only has to outlast a slow link.
TRANSFER_SECONDS = 6 * 3600
_WORTH_SAYING_BYTES = 10**7
_READ_BYTES, _READERS = 1 << 20, 16


class Requester(Protocol):
    def __call__(self, doing: str, requests: Mapping[int, Request], *, seconds: float) -> dict[int, Any]:
        """Return every node's reply, or raise NodeLost for those that failed at `doing` this."""


class _Part(NamedTuple):
    """Some bytes of a node's file, and where they go."""

    path: str
    offset: int
    length: int
    target: Path
    modified_ns: int


class Sender:
    """Moves files over the agents' pipes. A node keeps what it was sent, and is asked before it is sent anything."""

    def __init__(
        self,
        nodes: int,
        request: Requester,
        send_files: Callable[[int, Iterable[SentFile]], None],
        work: Path,
        say: Say,
    ) -> None:
        self._all, self._request, self._send_files, self._say = range(nodes), request, send_files, say
        self._listings = work / "listings"
        self._listings.mkdir(exist_ok=True)
        self._has_listing: set[tuple[int, str]] = set()
        self.placed: dict[str, TreeKind] = {}

    def send_tree(self, top: Path, nodes: Sequence[int] | None = None, kind: TreeKind = "fixed") -> None:
        """Give these nodes, or all, a copy of a file or a folder."""
        self.place(list_tree(top), kind, nodes)

    def place(self, listing: Listing, kind: TreeKind, nodes: Sequence[int] | None = None) -> None:
        """Give these nodes, or all, a copy of what is listed."""
        waiting = self._all if nodes is None else nodes
        self._send_listing(listing, waiting)
        lacking = self._ask_to_place(listing, kind, waiting)
        sizes = [sum(file.size for file in _missing(listing, reply)) for reply in lacking.values()]
        if max(sizes, default=0) >= _WORTH_SAYING_BYTES:
            self._say(f"Sending {max(sizes) / 1e6:,.0f} MB of {listing.top} to {count(len(lacking), 'node')}.")
        for node, reply in lacking.items():
            self._send_files(node, _missing(listing, reply))
        for reply in self._ask_to_place(listing, kind, list(lacking)).values():
            changed = next(_missing(listing, reply)).path
            raise PacelineError(f"{changed} changed while it was sent. Stop what writes to it, and run this again.")
        self.placed[str(listing.top)] = kind

    def _send_listing(self, listing: Listing, nodes: Iterable[int]) -> None:
        file = self._listings / listing.name
        if not file.exists():
            file.write_bytes(listing.packed)
        status = file.stat()
        for node in nodes:
            if (node, file.name) not in self._has_listing:
                self._has_listing.add((node, file.name))
                self._send_files(node, [SentFile(file.name, str(file), status.st_size, status.st_mtime_ns, 0o600)])

    def _ask_to_place(self, listing: Listing, kind: TreeKind, nodes: Sequence[int]) -> dict[int, str]:
        """Return the replies of the nodes that lack files."""
        request = PlaceRequest(kind="place", top=str(listing.top), listing=listing.name, tree=kind)
        replies = self._request(
            f"make its copy of {listing.top}", dict.fromkeys(nodes, request), seconds=TRANSFER_SECONDS
        )
        return {node: reply for node, reply in replies.items() if reply}

    def fetch(
        self, paths: Mapping[int, Sequence[str]], *, into: Path = Path("/"), secrets: Sequence[str] | None = None
    ) -> bool:
        """Copy these files and folders of each node to the same paths under `into`. Returns whether any was new.

        Given `secrets`, the nodes first overwrite those and their own in the files.
        """
        hidden = None if secrets is None else list(secrets)
        lists = {node: ListRequest(kind="list", paths=list(each), secrets=hidden) for node, each in paths.items()}
        found = self._request("list its files", lists, seconds=TRANSFER_SECONDS)
        queues = {node: deque(_parts(paths[node], files, into)) for node, files in found.items()}
        is_new = any(queues.values())
        while busy := [node for node, queue in queues.items() if queue][:_READERS]:
            batches = {node: _next_batch(queues[node]) for node in busy}
            reads = {node: ReadRequest(kind="read", parts=[part[:3] for part in batches[node]]) for node in busy}
            for node, texts in self._request("read its files", reads, seconds=TRANSFER_SECONDS).items():
                for part, text in zip(batches[node], texts, strict=True):
                    _write(part, zlib.decompress(base64.b64decode(text)))
        return is_new


def _missing(listing: Listing, reply: str) -> Iterator[SentFile]:
    """Yield the files that a node lacks, each content once."""
    seen = set()
    for file, mark in zip(listing.files, reply, strict=True):
        if file and mark == "1" and file.name not in seen:
            seen.add(file.name)
            yield file


def _parts(tops: Sequence[str], files: Iterable[tuple[int, str, int, int]], into: Path) -> Iterator[_Part]:
    """Cut up the listed files, but for those that have been fetched already."""
    for index, rest, size, modified_ns in files:
        target = into / (tops[index] + rest).lstrip("/")
        # A node does not choose where its files go.
        if ".." in Path(rest).parts or rest[:1] not in ("", "/"):
            continue
        if target.is_file() and (target.stat().st_size, target.stat().st_mtime_ns) == (size, modified_ns):
            continue
        for offset in range(0, size or 1, _READ_BYTES):
            yield _Part(tops[index] + rest, offset, min(size - offset, _READ_BYTES), target, modified_ns)


def _next_batch(queue: deque[_Part]) -> list[_Part]:
    batch = [queue.popleft()]
    room = _READ_BYTES - batch[0].length
    while queue and queue[0].length <= room:
        room -= queue[0].length
        batch.append(queue.popleft())
    return batch


def _write(part: _Part, content: bytes) -> None:
    if not part.offset:
        part.target.parent.mkdir(parents=True, exist_ok=True)
        part.target.unlink(missing_ok=True)
    with part.target.open("ab") as file:
        file.write(content)
    os.utime(part.target, ns=(part.modified_ns, part.modified_ns))
