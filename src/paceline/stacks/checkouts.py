"""Commits of the user's repository, built in clones. The repository itself is only read."""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paceline.agent.masking import Masker
from paceline.records.errors import InputError, PacelineError
from paceline.stacks.images.tools import run


def _git(folder: Path, *arguments: str | Path, failure: str) -> str:
    # Inside a hook, these would point every command at the user's own index and work tree.
    unset = [f"--unset={name}" for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")]
    argv = ["env", *unset, "GIT_TERMINAL_PROMPT=0", "git", "-C", folder, *arguments]
    return run(argv, failure, error=InputError).strip()


def git_dir(folder: Path) -> Path:
    """Find the .git folder of the repository that holds `folder`."""
    return Path(_git(folder, "rev-parse", "--absolute-git-dir", failure=f"{folder} is no git repository. Give --repo"))


def commits_between(repository: Path, good: str, bad: str) -> list[str]:
    """List the commits to bisect: both ends, and between them the first parents that descend from `good`."""
    verify = ("rev-parse", "--verify", "--end-of-options")
    first, last = (_git(repository, *verify, f"{end}^{{commit}}", failure=f"No commit '{end}'") for end in (good, bad))
    listing = ("rev-list", "--reverse", "--ancestry-path", f"{first}..{last}")
    descendants = set(_git(repository, *listing, failure="Cannot list the commits").split())
    if first != last and not descendants:
        raise InputError(f"{bad} does not descend from {good}. If the ends are reversed, write {bad}..{good}.")
    line = _git(repository, "rev-list", "--reverse", "--first-parent", f"{first}..{last}", failure="Cannot list them")
    return [first, *(commit for commit in line.split() if commit in descendants)]


def build_commit(
    repository: Path, commit: str, folder: Path, *, command: str | None, log: Path, secrets: Sequence[str]
) -> None:
    """Check a commit out in `folder` and run the build command there, unless that has been done."""
    if (done := folder / ".git" / "paceline-built").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    failure = f"Cannot check out {commit[:12]}"
    _git(folder.parent, "clone", "--quiet", "--shared", "--no-checkout", "--", repository, folder, failure=failure)
    _git(folder, "checkout", "--quiet", "--detach", commit, failure=failure)
    if (folder / ".gitmodules").exists():
        # Submodules' relative URLs start from the repository's own origin.
        with suppress(InputError):
            origin = _git(repository, "remote", "get-url", "origin", failure=failure)
            _git(folder, "remote", "set-url", "origin", origin, failure=failure)
        try:
            _git(folder, "submodule", "update", "--init", "--recursive", failure=failure)
        finally:  # Its URL may hold a login.
            _git(folder, "remote", "remove", "origin", failure=failure)
    if command and (code := _build(command, folder, log, Masker(secrets))):
        raise PacelineError(f"The build of {commit[:12]} ended with {code}. Its output is in {log}.")
    done.touch()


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
