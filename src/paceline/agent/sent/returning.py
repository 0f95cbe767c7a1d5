"""How files get from a node to the controller: growing ones line by line, and finished ones on request."""

import base64
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..masking import Masker, overwrite_secrets
from ..protocol import Appended, Event, FromRank, RankPlan

_BATCH_BYTES = 1 << 16


class Follower:
    """Passes on the whole lines that have been added to a rank's followed files."""

    def __init__(self, plan: RankPlan, node: int, send: Callable[[Event], None]) -> None:
        self._paths, self._send = plan["followed"], send
        self._sender = FromRank(node=node, launch=plan["launch"], rank=plan["rank"])
        self._mask = Masker(plan["secrets"])
        self._offsets = [0] * len(self._paths)
        self._lock = threading.Lock()

    def pass_on(self) -> None:
        with self._lock:
            for index, path in enumerate(self._paths):
                with suppress(OSError), Path(path).open("rb") as file:  # It is not there yet.
                    file.seek(self._offsets[index])
                    while lines := b"".join(line for line in file.readlines(_BATCH_BYTES) if line.endswith(b"\n")):
                        self._offsets[index] += len(lines)
                        file.seek(self._offsets[index])
                        text = self._mask(lines.decode(errors="replace"))
                        self._send(Appended(**self._sender, event="appended", file=index, text=text))


def list_files(paths: Sequence[str], secrets: Sequence[str] | None) -> Iterator[tuple[int, str, int, int]]:
    """Yield each file at or under these paths: the number of its path, what follows that, its size and its date."""
    for index, top in enumerate(paths):
        inside = (f"{parent}/{name}" for parent, _, names in os.walk(top) for name in names)
        for path in (top, *inside):
            if os.access(path, os.R_OK) and Path(path).is_file():
                if secrets is not None:
                    overwrite_secrets(Path(path), secrets)
                status = Path(path).stat()
                yield index, path.removeprefix(top), status.st_size, status.st_mtime_ns


def read_part(path: str, offset: int, length: int) -> str:
    with Path(path).open("rb") as file:
        file.seek(offset)
        return base64.b64encode(zlib.compress(file.read(length), 1)).decode()
