"""Reads the user's repository, and checks its commits out elsewhere. No command here writes to it."""

import os
import re
import shutil
import signal
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from paceline.agent import tree
from paceline.agent.masking import hide_logins
from paceline.records.errors import InputError, suggest

# Inside a git hook, these point every command at the user's own index and work tree.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")

# No refresh of the index and no download. LFS's filters would write to .git/lfs, so its files are found there by hand.
_READ_ONLY = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
_SETTINGS = (
    *("core.fsmonitor=false", "core.hooksPath=/dev/null", "submodule.recurse=false"),
    *("filter.lfs.process=", "filter.lfs.clean=", "filter.lfs.smudge=", "filter.lfs.required=false"),
)
_SUBMODULE_MODE = "160000"
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\n")
LFS_POINTER_BYTES = 1024


class GitError(InputError):
    """A git command failed. The message has what git said."""


def git(folder: Path, *arguments: str | Path, failure: str = "", read_only: bool = True) -> str:
    """Run git in a folder, and return its output without the last newline. An error starts with `failure`.

    Only a clone of our own is not `read_only`. Git then downloads and runs its filters, as it does for the user.
    """
    if not shutil.which("git"):
        raise GitError("git is not on PATH.")
    env = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    env |= {"GIT_TERMINAL_PROMPT": "0", tree.MARKER: uuid.uuid4().hex}
    if read_only:
        env |= _READ_ONLY
        arguments = (*(word for setting in _SETTINGS for word in ("-c", setting)), *arguments)
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True)
    except BaseException:
        # Git itself has been killed, but not what fetches submodules for it.
        tree.signal_all(tree.members(-1, env[tree.MARKER]), signal.SIGKILL)
        raise
    if done.returncode:
        said = hide_logins(" ".join(done.stderr.decode(errors="replace").split()))[:400]
        raise GitError(f"{failure}. git said: {said}" if failure else said)
    return os.fsdecode(done.stdout).removesuffix("\n")


def _fields(folder: Path, *arguments: str) -> list[str]:
    return git(folder, *arguments, "-z").split("\0")[:-1]


class Repository:
    """The working tree at `root`, which may be a linked one or a submodule's."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def holding(cls, folder: Path) -> "Repository":
        """Find the repository that holds a folder. Raises GitError if there is none."""
        return cls(Path(git(folder, "rev-parse", "--show-toplevel")).resolve())

    @cached_property
    def store(self) -> Path:
        """The .git folder that has its objects."""
        return (self.root / git(self.root, "rev-parse", "--git-common-dir")).resolve()

    @cached_property
    def head(self) -> str | None:
        """The commit that is checked out, or None before the first."""
        return self._commit("HEAD")

    def _commit(self, ref: str) -> str | None:
        try:
            named = git(self.root, "rev-parse", "--verify", "--quiet", "--end-of-options", ref)
            return git(self.root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{named}^{{commit}}")
        except (GitError, ValueError):
            return None

    def resolve(self, ref: str) -> str:
        """Return the commit that a ref names. Raises InputError, with what would help, if there is none."""
        if (commit := self._commit(ref)) and commit.isalnum():
            return commit
        names = git(self.root, "for-each-ref", "--format=%(refname:short)", "refs/heads", "refs/remotes", "refs/tags")
        if remote := next((name for name in names.split() if ref and name.partition("/")[2] == ref), None):
            remedy = f"Write {remote}."
        elif not (names or self.head):
            remedy = "It has no commit yet. Commit what the baseline is to run."
        elif (self.store / "shallow").exists():
            remedy = (
                "This clone is shallow. Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, or "
                f"give actions/checkout `fetch-depth: 0`. A branch is then origin/{ref.removeprefix('origin/')}."
            )
        else:
            remedy = f"{suggest(ref, names.split()[:200]) if names else ''} If it is a remote's, run `git fetch` first."
        raise InputError(f"The ref '{ref}' is no branch, tag or commit of {self.root}. {remedy.strip()}")

    def ignores(self, folder: Path) -> bool:
        try:
            return bool(git(folder, "check-ignore", "--", "."))
        except GitError:
            return False

    def submodules(self) -> dict[str, str]:
        """Map the path of each submodule in the index to its commit."""
        rows = (row.split("\t", 1) for row in _fields(self.root, "ls-files", "--stage"))
        return {path: about.split()[1] for about, path in rows if about.startswith(_SUBMODULE_MODE)}

    def with_submodules(self) -> Iterator["Repository"]:
        """Yield this repository, and then each submodule that is checked out, at any depth."""
        yield self
        for path in self.submodules():
            if (self.root / path / ".git").exists():
                yield from Repository(self.root / path).with_submodules()

    def tracked(self) -> set[str]:
        """List the absolute paths in the index."""
        return {str(self.root / path) for path in _fields(self.root, "ls-files", "--cached")}

    def untracked(self) -> set[str]:
        """List the absolute paths of the files that git neither tracks nor ignores."""
        found = set()
        for path in _fields(self.root, "ls-files", "--others", "--exclude-standard"):
            if not path.endswith("/"):
                found.add(str(self.root / path))
                continue
            # Another repository in this one's tree.
            with suppress(GitError):
                inner = Repository(self.root / path)
                found |= inner.tracked() | inner.untracked()
        return found

    def modified(self) -> set[str]:
        """List the absolute paths of the tracked files that differ from HEAD's, deleted ones included."""
        options = ("--porcelain", "--untracked-files=no", "--no-renames", "--ignore-submodules=dirty")
        return {str(self.root / row[3:]) for row in _fields(self.root, "status", *options)}

    def lend(self, target: Path, commit: str | None = None) -> None:
        """Make `target` a repository that reads this one's objects and has a copy of its refs, at a commit or HEAD."""
        head = commit or self.head
        branch = None
        if not commit:
            with suppress(GitError):  # HEAD is detached.
                branch = git(self.root, "symbolic-ref", "--quiet", "HEAD")
        write_git_folder(target, f"ref: {branch}" if branch else str(head))
        folder = target / ".git"
        if git(self.root, "rev-parse", "--show-object-format") == "sha256":
            (folder / "config").write_text("[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n")
        (folder / "objects/info/alternates").write_bytes(os.fsencode(self.store / "objects") + b"\n")
        refs = git(self.root, "for-each-ref", "--format=%(objectname) %(refname)")
        (folder / "packed-refs").write_bytes(os.fsencode(f"{refs}\n") if refs else b"")
        if (self.store / "shallow").exists():
            shutil.copyfile(self.store / "shallow", folder / "shallow")
        if head:
            git(target, "read-tree", head)

    def check_out(self, commit: str, target: Path) -> Iterator[tuple[Path, "Repository | None"]]:
        """Write a commit's files and submodules to `target`.

        Yields each folder that it fills with the repository that it came from, and None for a submodule that the
        working tree has not checked out either.
        """
        try:
            self.lend(target, commit)
            git(target, "checkout-index", "--all", "--force", "--index")
        except GitError as error:
            remedy = "Fetch it there. In a partial clone, checking it out once downloads its files."
            raise InputError(f"Cannot check out {commit[:12]} of {self.root}. {remedy} git said: {error}") from None
        yield target, self
        for path, own_commit in Repository(target).submodules().items():
            # The second is where git keeps one that the working tree has removed.
            places = ((self.root / path, ".git"), (self.store / "modules" / path, "HEAD"))
            if not (root := next((place for place, mark in places if (place / mark).exists()), None)):
                yield target / path, None
            else:
                yield from Repository(root).check_out(own_commit, target / path)

    def lfs_file(self, content: bytes) -> Path | None:
        """Return where LFS keeps the file that a pointer stands for, or None if this is no pointer."""
        if not (pointer := _LFS_POINTER.match(content)):
            return None
        name = pointer[1].decode()
        return self.store / "lfs/objects" / name[:2] / name[2:4] / name


def write_git_folder(target: Path, head: str) -> None:
    """Make the least that git takes for a repository, which is enough for `git rev-parse HEAD`."""
    for name in ("objects/info", "refs"):
        (target / ".git" / name).mkdir(parents=True)
    (target / ".git/HEAD").write_bytes(os.fsencode(f"{head}\n"))
    (target / ".git/config").write_text("[core]\nrepositoryformatversion = 0\n")
