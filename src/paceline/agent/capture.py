"""A rank's output, written to a log that stays small however much the rank prints."""

import fcntl
import os
import re
import select
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

MAX_LINE = 16_384
# Lines that differ only in their numbers are written this often, and then counted.
MAX_REPEATS = 100
MAX_SHAPES = 20_000
# Past this size only step lines and the last lines are kept.
MAX_BYTES = 32 << 20
TAIL_LINES = 1000
REST_SECONDS = 0.25
PIPE_BYTES = 1 << 20

_NUMBERS = re.compile(r"\d[\da-fx]*")
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


class Pipes:
    """A rank's stdout and stderr, read as lines in the order of their arrival."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        # The unfinished line of each open pipe.
        self._pending = dict.fromkeys(descriptors, b"")
        self._may_rest = {descriptor for descriptor in descriptors if _enlarge(descriptor)}
        self._resting: int | None = None
        self._current = -1
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)

    def rest(self) -> None:
        """Leave the pipe of the last line alone for a moment, or until the other has something.

        Waking up for each step's line would take more time from the workload than all else.
        """
        if self._current in self._may_rest:
            self._resting = self._current

    def __iter__(self) -> Iterator[str]:
        """Yield lines without colour codes. Only the start of an endless one is held."""
        while self._pending:
            resting, self._resting = self._resting, None
            poll = select.poll()
            for descriptor in self._pending.keys() - {resting}:
                poll.register(descriptor, select.POLLIN)
            ready = [descriptor for descriptor, _ in poll.poll(None if resting is None else 1000 * REST_SECONDS)]
            for descriptor in ready if resting is None else (resting, *ready):
                if descriptor in self._pending:
                    yield from self._read(descriptor)

    def _read(self, descriptor: int) -> Iterator[str]:
        try:
            block = os.read(descriptor, PIPE_BYTES)
        except BlockingIOError:
            return
        self._current = descriptor
        *lines, pending = (self._pending.pop(descriptor) + (block or b"\n").replace(b"\r", b"\n")).split(b"\n")
        if block:
            self._pending[descriptor] = pending[: 2 * MAX_LINE]
        yield from (_text(line[: 2 * MAX_LINE]) for line in lines if line)
        # A rank that prints this much could fill its pipe, and would then wait.
        if len(block) > PIPE_BYTES // 16:
            self._may_rest.discard(descriptor)
            self._resting = None


def _enlarge(pipe: int) -> bool:
    try:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    except OSError:  # The user's share of pipe memory is used up.
        return False
    return True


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
