"""The registry logins that `docker login` and its kin have stored."""

import json
import os
import re
import shutil
import subprocess
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from paceline.records.errors import InputError
from paceline.stacks.images.reference import DOCKER_HUB

LOGIN_COMMANDS = {
    "docker": "Run 'docker login {}'",
    "podman": "Run 'podman login {}'",
    "apptainer": "Run 'apptainer registry login --username NAME docker://{}'",
    "enroot": "Add {} to enroot's .credentials file",
}
# Azure's registries take the token that `az acr login` stores as this user's password.
_TOKEN_USER = "00000000-0000-0000-0000-000000000000"
_PASSWORD_SECONDS = 60


def stored_login(registry: str, runtime: str) -> str | None:
    """Find USER:PASSWORD, in base64, where this runtime will look when it pulls."""
    home, env = Path.home(), os.environ.get
    config = Path(env("XDG_CONFIG_HOME") or home / ".config")
    if runtime == "enroot":
        return _from_enroot(Path(env("ENROOT_CONFIG_PATH") or config / "enroot") / ".credentials", registry)
    session = env("XDG_RUNTIME_DIR")
    podman = f"{session}/containers/auth.json" if session else f"/run/containers/{os.getuid()}/auth.json"
    own = {
        "podman": [Path(env("REGISTRY_AUTH_FILE") or podman), config / "containers/auth.json"],
        "apptainer": [Path(env("APPTAINER_CONFIGDIR") or home / ".apptainer") / "docker-config.json"],
    }
    for path in (*own.get(runtime, ()), Path(env("DOCKER_CONFIG") or home / ".docker") / "config.json"):
        if os.access(path, os.R_OK) and (login := _from_config(path, registry)):
            return login
    return None


def _from_config(path: Path, registry: str) -> str | None:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Remove it and log in again.") from None
    server = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry
    helper = f"docker-credential-{config.get('credHelpers', {}).get(server) or config.get('credsStore')}"
    if shutil.which(helper):
        done = subprocess.run([helper, "get"], input=server.encode(), capture_output=True)
        if done.returncode == 0:
            login = json.loads(done.stdout)
            return _basic(login["Username"].replace("<token>", _TOKEN_USER), login["Secret"])
    for key, entry in config.get("auths", {}).items():
        if key == server or urlsplit(key if "://" in key else f"//{key}").netloc == registry:
            if token := entry.get("identitytoken"):
                return _basic(_TOKEN_USER, token)
            return str(entry.get("auth", "")) or None
    return None


def _from_enroot(path: Path, registry: str) -> str | None:
    """Read enroot's .credentials as enroot does: a line for each registry, whose password may need a shell."""
    host = "registry-1.docker.io" if registry == DOCKER_HUB else registry.partition(":")[0]
    text = path.read_text("utf-8-sig", errors="replace") if os.access(path, os.R_OK) else ""
    if not (line := re.search(rf"^\s*machine\s+{re.escape(host)}\s+login\s+(\S+)\s+password\s+(\S.*)", text, re.M)):
        return None
    if not line[2].startswith("$"):
        return _basic(line[1], line[2].split()[0].strip('"'))
    password = ""
    with suppress(subprocess.TimeoutExpired):
        argv = ["/bin/sh", "-c", f'set -f; set -- {line[2]}\nprintf %s "$*"']
        password = os.fsdecode(subprocess.run(argv, input=b"", capture_output=True, timeout=_PASSWORD_SECONDS).stdout)
    if not password:
        raise InputError(f"The password for {host} in {path} came out empty. Try its command or variable in a shell.")
    return _basic(line[1], password)


def _basic(user: str, password: str) -> str:
    return b64encode(f"{user}:{password}".encode()).decode()
