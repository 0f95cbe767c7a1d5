"""Python environments on a node: whether it has the controller's very own, and what a sent one runs on."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# Prints what decides whether an interpreter can load an environment's compiled packages, and then its own path.
ASK_ABI = "import os, sys, sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'), os.path.realpath(sys.executable))"
_CHANGING = ("__pycache__", ".git", "paceline-runs")


def fingerprint_folders(folders: Sequence[str]) -> str:
    """Identify the files in these folders, so that two machines agree only if they see the very same ones."""
    digest = hashlib.sha256()
    for folder in folders:
        for parent, children, names in os.walk(folder):
            children[:] = sorted(set(children).difference(_CHANGING))
            for name in sorted(names):
                with suppress(OSError):
                    status = os.lstat(path := f"{parent}/{name}")
                    digest.update(ascii((path, status.st_ino, status.st_size, status.st_mtime_ns)).encode())
        # The interpreter that it links to is elsewhere.
        digest.update(b"%d" % os.access(f"{folder}/bin/python", os.X_OK))
    return digest.hexdigest()


def base_environment(environment: Path, abi: str, candidates: Sequence[str]) -> bool:
    """Point a virtual environment at the first of these interpreters that has this ABI. Returns whether one does."""
    for candidate in filter(None, map(shutil.which, candidates)):
        with suppress(OSError, subprocess.SubprocessError):
            argv = [candidate, "-I", "-S", "-c", ASK_ABI]
            answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=60).stdout
            found, _, python = os.fsdecode(answer).rstrip("\n").partition(" ")
            if found == abi:
                _point_at(environment, Path(python))
                return True
    return False


def _point_at(environment: Path, python: Path) -> None:
    # Files are replaced and never written to, as they may be hard links to stored ones.
    settings = environment / "pyvenv.cfg"
    settings.unlink()
    settings.write_text(f"home = {python.parent}\ninclude-system-site-packages = false\n")
    for program in (environment / "bin").iterdir():
        if re.fullmatch(r"python(3(\.\d+t?)?)?", program.name):
            program.unlink()
            program.symlink_to(python)
