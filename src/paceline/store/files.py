"""Files that appear whole or not at all, and folders that go whatever was done to them."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Write a file. If that fails, what it held before is kept, and the error names it."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):  # It was renamed, or never made.
            partial.unlink()


def remove_tree(path: Path) -> None:
    """Remove a folder as far as can be done, even if parts of it were made read-only. Links are not followed."""
    shutil.rmtree(path, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        with suppress(OSError):
            path.chmod(0o700)
            for child in path.iterdir():
                remove_tree(child)
        shutil.rmtree(path, ignore_errors=True)
