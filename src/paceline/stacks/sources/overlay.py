"""A script that mounts overlays in a mount namespace of its own, and then becomes a command.

Its first argument maps a scratch folder to the folder that is seen, copied on write, at `view` in it. The mounts end
with the command's last process.
"""

import ctypes
import json
import os
import signal
import sys

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
# Later mounts of the node, such as an automounter's, still arrive, and none of these leaves.
_RECURSIVE_SLAVE = 0x4000 | 0x80000


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(mounts: dict[str, str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    user, group = os.geteuid(), os.getegid()
    _check(libc.unshare(_NEW_MOUNTS | _NEW_USERS if user else _NEW_MOUNTS))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:  # noqa: PTH123 - this runs before every launch.
                file.write(text)
    _check(libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE_SLAVE), None))
    for scratch, folder in mounts.items():
        layers = {"lowerdir": folder, "upperdir": f"{scratch}/upper", "workdir": f"{scratch}/work"}
        for name in ("upper", "work", "view"):
            os.makedirs(f"{scratch}/{name}", exist_ok=True)  # noqa: PTH103
        # By descriptor, as a path may have commas and colons.
        options = ",".join(f"{key}=/proc/self/fd/{os.open(path, os.O_PATH)}" for key, path in layers.items())
        _check(libc.mount(b"overlay", os.fsencode(f"{scratch}/view"), b"overlay", ctypes.c_ulong(0), options.encode()))


if __name__ == "__main__":
    try:
        _mount(json.loads(sys.argv[1]))
    except OSError as error:
        sys.exit(f"paceline: could not mount the overlay for large files: {error.strerror}")
    # Python ignores these, which the command would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.stderr.write(f"paceline: could not start {sys.argv[2]}: {error.strerror}\n")
        sys.exit(127)
