"""Commits of the user's repository, built in clones. The repository itself is only read."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from paceline.agent.masking import Masker
from paceline.records.errors import InputError, PacelineError
from paceline.stacks.sources.git import git

_BUILT_MARK = ".git/paceline-built"


def git_dir(folder: Path) -> Path:
    """Find the .git folder of the repository that holds `folder`."""
    return Path(git(folder, "rev-parse", "--absolute-git-dir", failure=f"{folder} is no git repository. Give --repo"))


def commits_between(repository: Path, good: str, bad: str) -> list[str]:
    """List the commits to bisect: both ends, and between them the first parents that descend from `good`."""
    verify = ("rev-parse", "--verify", "--end-of-options")
    first, last = (git(repository, *verify, f"{end}^{{commit}}", failure=f"No commit '{end}'") for end in (good, bad))
    listing = ("rev-list", "--reverse", "--ancestry-path", f"{first}..{last}")
    descendants = set(git(repository, *listing, failure="Cannot list the commits").split())
    if first != last and not descendants:
        raise InputError(f"{bad} does not descend from {good}. If the ends are reversed, write {bad}..{good}.")
    line = git(repository, "rev-list", "--reverse", "--first-parent", f"{first}..{last}", failure="Cannot list them")
    return [first, *(commit for commit in line.split() if commit in descendants)]


def build_commit(
    repository: Path, commit: str, folder: Path, *, command: str | None, log: Path, secrets: Sequence[str]
) -> None:
    """Check a commit out in `folder` and run the build command there, unless that has been done."""
    if (done := folder / _BUILT_MARK).exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    in_clone = partial(git, folder, failure=f"Cannot check out {commit[:12]}", read_only=False)
    in_clone("clone", "--quiet", "--shared", "--no-checkout", "--", repository, ".")
    in_clone("checkout", "--quiet", "--detach", commit)
    if (folder / ".gitmodules").exists():
        # Submodules' relative URLs start from the repository's own origin.
        with suppress(InputError):
            in_clone("remote", "set-url", "origin", git(repository, "remote", "get-url", "origin"))
        try:
            in_clone("submodule", "--quiet", "update", "--init", "--recursive")
        finally:  # Its URL may hold a login.
            in_clone("remote", "remove", "origin")
    if command and (code := _build(command, folder, log, Masker(secrets))):
        raise PacelineError(f"The build of {commit[:12]} ended with {code}. Its output is in {log}.")
    done.touch()


def checkouts_in(text: str) -> Iterator[Path]:
    """Yield the built checkouts whose paths are in a text, such as a variable's value or a shell command."""
    for name in re.finditer(r"/checkouts/[0-9a-f]{12}", text):
        # A path may hold any character, so it may begin at any slash.
        paths = (text[slash.start() : name.end()] for slash in re.finditer("/", text[: name.end()]))
        yield from (Path(path) for path in paths if os.path.exists(f"{path}/{_BUILT_MARK}"))  # noqa: PTH110


def _build(command: str, folder: Path, log: Path, mask: Masker) -> int:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    argv = ["/bin/sh", "-c", command]
    with (
        log.open("w") as file,
        subprocess.Popen(argv, cwd=folder, text=True, errors="replace", start_new_session=True, **streams) as build,  # type: ignore[call-overload]
    ):
        try:
            file.writelines(map(mask, build.stdout))
        except BaseException:
            os.killpg(build.pid, signal.SIGKILL)
            raise
    return int(build.returncode)
