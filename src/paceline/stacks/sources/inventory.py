"""What a run keeps of its sources, so that a bundle can have them as they ran: hashes, and uncommitted changes."""

import re
import shutil
from pathlib import Path

from paceline.agent.masking import Masker, looks_secret
from paceline.records.base import Arm, Record
from paceline.stacks.sources.freeze import FrozenSources
from paceline.stacks.sources.scan import printable

_MAX_KEPT_BYTES = 1 << 20
_CREDENTIALS = re.compile(
    r"^\.(env|netrc|pypirc|npmrc|pgpass)|^id_(rsa|dsa|ecdsa|ed25519)|\.(pem|key|env|p12|pfx)$"
    r"|(^|[._-])(secrets?|token|credentials?|creds|passwords?|api[._-]?keys?|service[._-]account)([._-]|$)"
    r"(?!(.*\.)?(py|sh)$)",
    re.I,
)
_CREDENTIAL_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".docker", ".secrets", "secrets", "credentials"}
_ASSIGNMENT = re.compile(r"""(?<!\w)(\w+)["']?[ \t]*[:=][ \t]*["']?([\w+/-]+)(?![\w+/.(\[-])""")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\\n|\s)+[\w+/]")


class Inventory(Record, frozen=True):
    """All paths start at the project's root."""

    # For each arm, the SHA-256 of each file of its source, or `link:` and a link's target.
    sources: dict[Arm, dict[str, str]]
    # What git neither tracks nor ignores, and both arms got.
    untracked_data: tuple[str, ...] = ()
    # Files whose names suggest a secret. Not even their hashes are kept.
    secret: tuple[str, ...] = ()
    # The source files that git does not track.
    untracked: tuple[str, ...] = ()


def may_hold_credentials(file: Path) -> bool:
    return bool(_CREDENTIALS.search(file.name))


def is_secret_path(path: str) -> bool:
    """Tell by its name and its folders whether a file of a project may hold credentials."""
    file = Path(path)
    in_secret_folder = not _CREDENTIAL_FOLDERS.isdisjoint(file.parts[:-1]) and file.suffix not in (".py", ".sh")
    return in_secret_folder or may_hold_credentials(file)


def holds_secret(file: Path, mask: Masker) -> bool:
    """Tell whether a file has a private key in it, a URL with a login, or a secret of the environment."""
    text = file.read_text(errors="replace")
    return mask(text) != text or bool(_PRIVATE_KEY.search(text))


def take_inventory(frozen: FrozenSources, kept: Path, mask: Masker) -> Inventory:
    """List the arms' sources, and copy to `kept` the small files that no commit has, each under its hash."""
    secret = {path for files in frozen.files.values() for path in files.source if is_secret_path(path)}
    sources = {}
    for arm, files in frozen.files.items():
        source = frozen.sources[arm]
        # A bundle cannot hold a name that is not UTF-8.
        listed = (each for each in files.source.items() if tuple(map(printable, each)) == each)
        sources[arm] = {path: identity for path, identity in listed if path not in secret}
        for path, identity in sources[arm].items():
            entry = files.entries[absolute := str(source.root / path)]
            is_new = source.ref is None and absolute in frozen.uncommitted and entry.kind == "file"
            if is_new and entry.size <= _MAX_KEPT_BYTES and not may_hold_secret(Path(entry.origin), mask):
                kept.mkdir(exist_ok=True)
                shutil.copyfile(entry.origin, kept / identity)
                (kept / identity).chmod(entry.mode & 0o755 | 0o600)
    secret |= set(filter(is_secret_path, frozen.untracked_data))
    data = tuple(path for path in map(printable, frozen.untracked_data) if path not in secret)
    return Inventory(
        sources=sources,
        untracked_data=data,
        secret=tuple(sorted(map(printable, secret))),
        untracked=tuple(map(printable, frozen.untracked_source)),
    )


def may_hold_secret(file: Path, mask: Masker) -> bool:
    """Tell whether a file holds a secret, or whatever looks like one, such as `api_key: VALUE`."""
    assigned = _ASSIGNMENT.findall(file.read_text(errors="replace"))
    return holds_secret(file, mask) or any(looks_secret(name, value) for name, value in assigned)
