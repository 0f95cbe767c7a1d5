"""A rank's output, written to a log that stays small however much the rank prints."""

import os
import re
import threading
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

MAX_LINE = 16_384
# Lines that differ only in their numbers are written this often, and then counted.
MAX_REPEATS = 100
MAX_SHAPES = 20_000
# Past this size only step lines and the last lines are kept.
MAX_BYTES = 32 << 20
TAIL_LINES = 1000

_NUMBERS = re.compile(r"\d[\da-fx]*")
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def read_lines(descriptor: int) -> Iterator[str]:
    """Yield lines as they arrive, without colour codes. Only the start of an endless one is held."""
    pending = b""
    while block := os.read(descriptor, 1 << 16):
        *lines, pending = (pending + block.replace(b"\r", b"\n")).split(b"\n")
        pending = pending[: 2 * MAX_LINE]
        yield from (_text(line) for line in lines if line)
    if pending:
        yield _text(pending)


def _text(line: bytes) -> str:
    text = line.decode(errors="replace")
    return _COLOURS.sub("", text) if "\x1b" in text else text


class RankLog:
    """A rank's log file, in which repeated lines are counted and whose size is bounded."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._lock = threading.Lock()
        self._seen: Counter[str] = Counter()
        self._held_back: dict[str, str] = {}
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._size = self._overflow = 0
        # A full disk must not stop the reading, or the rank would block and look hung.
        self.error: OSError | None = None

    def write(self, line: str, *, always: bool = False) -> None:
        with self._lock:
            if always:
                self._put(line)
                return
            shape = _NUMBERS.sub("0", line[:400])
            self._seen[shape] += 1
            if self._seen[shape] > MAX_REPEATS:
                self._held_back[shape] = line[:1000]
            elif self._size < MAX_BYTES:
                self._put(line)
            else:
                self._tail.append(line)
                self._overflow += 1
            if len(self._seen) > MAX_SHAPES:
                self._flush_repeats(keep=MAX_SHAPES // 10)

    def close(self, last_line: str) -> None:
        with self._lock:
            if self._overflow > TAIL_LINES:
                self._put(f"paceline: left out {self._overflow - TAIL_LINES} lines to keep this log small")
            for line in self._tail:
                self._put(line)
            self._flush_repeats(keep=0)
            self._put(last_line)
            self._file.close()

    def _flush_repeats(self, *, keep: int) -> None:
        """Write how often lines were repeated, and forget all but the `keep` most frequent shapes."""
        kept = Counter(dict(self._seen.most_common(keep)))
        for shape in [shape for shape in self._held_back if shape not in kept]:
            self._put(f"paceline: repeated {self._seen[shape] - MAX_REPEATS} more times: {self._held_back.pop(shape)}")
        self._seen = kept

    def _put(self, line: str) -> None:
        if self._file.closed:
            return
        try:
            self._size += self._file.write(line.encode(errors="replace") + b"\n")
        except OSError as error:
            self.error = error
