"""Finds an image in Docker's or Podman's store by its content, as each kind of store gives it another ID.

Its arguments are the engine, the image's ID elsewhere and its `content_of`. It prints the ID here, if there is one.
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def content_of(details: Mapping[str, Any]) -> str:
    """Identify an inspected image by its layers and settings. Engines differ in how they show an empty setting."""
    config = details.get("Config") or {}
    settings = [config.get(key) or None for key in ("Env", "Entrypoint", "Cmd", "User", "WorkingDir", "Volumes")]
    layers = (details.get("RootFS") or {}).get("Layers")
    return hashlib.sha256(
        json.dumps([details.get("Architecture"), layers, settings], sort_keys=True).encode()
    ).hexdigest()


def _output(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True, errors="replace").stdout.strip()


def _find(engine: str, ids: Sequence[str], content: str) -> str:
    # One that is missing fails the command, which still shows the others.
    for details in json.loads(_output(engine, "image", "inspect", *ids) or "[]") or ():
        # A run that was prepared by an older release has only the ID.
        if content_of(details) == content or not content:
            return "sha256:" + str(details["Id"]).removeprefix("sha256:")
    return ""


def _search(engine: str, id: str, content: str) -> str:
    if (found := _find(engine, [id], content)) or not content:
        return found
    return _find(engine, sorted(set(_output(engine, "images", "--all", "--quiet", "--no-trunc").split())), content)


if __name__ == "__main__":
    sys.stdout.write(_search(*sys.argv[1:]))
