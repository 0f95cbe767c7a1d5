"""The files that a node has been sent, kept by their content from one run to the next."""

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..protocol import StoreFile

_BLOCK_BYTES = 1 << 20
_DAY_SECONDS = 86400
_KEPT_DAYS = 14


class FileStore:
    """A folder of files named NAME-DATE. One that no longer has that date was written to through a hard link."""

    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / f"paceline-files-{os.getuid()}"
        self._folder.mkdir(0o700, exist_ok=True)
        status = self._folder.lstat()
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
            raise OSError(0, "It is not a folder of this user's", str(self._folder))
        self._dates: dict[str, int] = {}
        self.error: str | None = None
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):  # Another run removed it.
                name, _, date = entry.name.partition("-")
                # Using a file moves its ctime, and so does writing it.
                if entry.stat().st_ctime < time.time() - _KEPT_DAYS * _DAY_SECONDS:
                    Path(entry.path).unlink()
                elif name != "partial" and date.lstrip("-").isdigit():
                    self._dates[name] = int(date)

    def path(self, name: str) -> str:
        return f"{self._folder}/{name}-{self._dates[name]}"

    def has(self, name: str, size: int | None = None) -> bool:
        """Tell whether a file is stored and unchanged, and keep it for longer if so. A crash can cut one short."""
        if name not in self._dates:
            return False
        path = Path(self.path(name))
        with suppress(FileNotFoundError):
            status = path.stat()
            if status.st_mtime_ns != self._dates[name] or size not in (None, status.st_size):
                path.unlink()
                return False
            if status.st_ctime < time.time() - _DAY_SECONDS:
                path.chmod(stat.S_IMODE(status.st_mode))
            return True
        return False

    def check_room(self, size: int) -> None:
        """Raise OSError unless so many bytes fit. What arrived of them would leave the disk full for everyone."""
        if size > (free := shutil.disk_usage(self._folder).free):
            raise OSError(
                0,
                f"it takes {size / 1e6:,.0f} MB, and {self._folder.parent} has {free / 1e6:,.0f} MB free. "
                f"Give it a larger scratch folder, or delete what earlier runs sent, in {self._folder}",
            )

    def receive(self, header: StoreFile, stream: IO[bytes], on_block: Callable[[], None]) -> None:
        """Store the file that follows its header. Its bytes are read even if they cannot be written."""
        left, verdict, partial = header["size"], b"", None
        try:
            descriptor, partial = tempfile.mkstemp(prefix="partial-", dir=self._folder)
            with os.fdopen(descriptor, "wb") as file:
                while left and (block := stream.read(min(left, _BLOCK_BYTES))):
                    left -= len(block)
                    on_block()
                    file.write(block)
            if (verdict := stream.read(1)) == b"1":
                self._keep(Path(partial), header)
        except OSError as error:
            self.error = f"{error.strerror}: {self._folder}"
            while left and (block := stream.read(min(left, _BLOCK_BYTES))):
                left -= len(block)
                on_block()
            if not verdict:
                stream.read(1)
        finally:
            if partial:
                Path(partial).unlink(missing_ok=True)

    def _keep(self, partial: Path, header: StoreFile) -> None:
        partial.chmod(header["mode"] & 0o777 | stat.S_IRUSR)
        os.utime(partial, ns=(header["modified_ns"], header["modified_ns"]))
        # Some file systems keep coarser dates.
        date = partial.stat().st_mtime_ns
        partial.replace(self._folder / f"{header['name']}-{date}")
        self._dates[header["name"]] = date
