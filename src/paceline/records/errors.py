"""Errors whose message is meant for the user: the values, the rule and the next step."""

import errno

# The trainer needs it too, and travels to the nodes without this package.
from paceline.train.errors import suggest as suggest

_ROOM = "Free some room or use another disk: --out chooses the place of a run, and PACELINE_CACHE that of environments."
_PLACE = "Use a place that you can write to."
_ACCESS = "Check its owner and permissions, or use another place."
_CAUSE_AND_REMEDY = {
    errno.ENOSPC: ("the disk is full", _ROOM),
    errno.EDQUOT: ("your disk quota is used up", _ROOM),
    errno.EFBIG: ("the file is larger than is allowed", "Raise `ulimit -f`, or use another disk."),
    errno.EROFS: ("the file system is read-only", _PLACE),
    errno.EACCES: ("permission is denied", _ACCESS),
    errno.EPERM: ("permission is denied", _ACCESS),
}


class PacelineError(Exception):
    """The job could not be done. The command line exits with 3."""


class InputError(PacelineError):
    """What the user gave cannot be used. The command line exits with 2."""


def cause_of(error: OSError) -> str:
    """Say in a few words what the operating system refused, such as `the disk is full`."""
    if error.errno in _CAUSE_AND_REMEDY:
        return _CAUSE_AND_REMEDY[error.errno][0]
    return error.strerror or str(error)


def remedy_of(error: OSError) -> str | None:
    return _CAUSE_AND_REMEDY[error.errno][1] if error.errno in _CAUSE_AND_REMEDY else None


def describe_error(error: PacelineError | OSError) -> str:
    """Word an error for the user. One from the operating system gets its file, its cause and any known remedy."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    cause = cause_of(error)
    problem = f"Cannot use {error.filename}: {cause}." if error.filename else f"{cause[0].upper()}{cause[1:]}."
    return " ".join(filter(None, (problem, remedy_of(error))))
