"""A script that enters a mount namespace with overlays, which a launch's ranks share, and then becomes a command.

Its arguments are a scratch folder, a JSON list of folders, and the command. Folder N is seen at N/view in the scratch
folder, and what is written there goes to N/upper. The mounts end with the last process that sees them.
"""

# This runs before every launch, and pathlib is slow to import.
# ruff: noqa: PTH103, PTH109, PTH115, PTH123

import ctypes
import fcntl
import json
import os
import signal
import sys

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
# Later mounts of the node, such as an automounter's, still arrive, and none of these leaves.
_RECURSIVE_SLAVE = 0x4000 | 0x80000
_LIBC = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(scratch: str, folders: list[str]) -> None:
    user, group = os.geteuid(), os.getegid()
    _check(_LIBC.unshare(_NEW_MOUNTS | _NEW_USERS if user else _NEW_MOUNTS))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _check(_LIBC.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE_SLAVE), None))
    for number, folder in enumerate(folders):
        upper, work, view = (f"{scratch}/{number}/{name}" for name in ("upper", "work", "view"))
        for path in (upper, work, view):
            os.makedirs(path, exist_ok=True)
        # By descriptor, as a path may have commas and colons.
        layers = {"lowerdir": folder, "upperdir": upper, "workdir": work}
        options = ",".join(f"{key}=/proc/self/fd/{os.open(path, os.O_PATH)}" for key, path in layers.items())
        _check(_LIBC.mount(b"overlay", os.fsencode(view), b"overlay", ctypes.c_ulong(0), options.encode()))


def _join(pid: str, namespace: str) -> bool:
    """Enter another rank's namespace, unless that rank has ended."""
    try:
        users, mounts = (os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt"))
    except OSError:
        return False
    if os.readlink(f"/proc/self/fd/{mounts}") != namespace:
        return False
    folder = os.getcwd()
    if os.geteuid():
        _check(_LIBC.setns(users, _NEW_USERS))
    _check(_LIBC.setns(mounts, _NEW_MOUNTS))
    os.chdir(folder)
    return True


def _enter(scratch: str, folders: list[str]) -> None:
    os.makedirs(scratch, exist_ok=True)
    with open(f"{scratch}/ranks", "a+") as ranks:
        fcntl.flock(ranks, fcntl.LOCK_EX)
        ranks.seek(0)
        if not any(_join(*line.split()) for line in ranks.readlines()):
            _mount(scratch, folders)
        ranks.write(f"{os.getpid()} {os.readlink('/proc/self/ns/mnt')}\n")


if __name__ == "__main__":
    try:
        _enter(sys.argv[1], json.loads(sys.argv[2]))
    except OSError as error:
        sys.exit(f"paceline: could not mount the overlay for large files: {error.strerror}")
    # Python ignores these, which the command would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[3], sys.argv[3:])
    except OSError as error:
        sys.stderr.write(f"paceline: could not start {sys.argv[3]}: {error.strerror}\n")
        sys.exit(127)
