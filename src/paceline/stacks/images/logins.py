"""The registry logins that `docker login` and its kin have stored."""

import json
import netrc
import os
import shutil
import subprocess
from base64 import b64encode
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


def stored_login(registry: str, runtime: str) -> str | None:
    """Find USER:PASSWORD, in base64, where this runtime will look when it pulls."""
    home, env = Path.home(), os.environ.get
    config = Path(env("XDG_CONFIG_HOME") or home / ".config")
    if runtime == "enroot":
        return _from_netrc(Path(env("ENROOT_CONFIG_PATH") or config / "enroot") / ".credentials", registry)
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
            return _basic(login["Username"], login["Secret"])
    for key, entry in config.get("auths", {}).items():
        if key == server or urlsplit(key if "://" in key else f"//{key}").netloc == registry:
            return str(entry.get("auth", "")) or None
    return None


def _from_netrc(path: Path, registry: str) -> str | None:
    host = "registry-1.docker.io" if registry == DOCKER_HUB else registry.partition(":")[0]
    try:
        login = netrc.netrc(path).authenticators(host)
    except (OSError, netrc.NetrcParseError):
        return None
    return _basic(login[0], os.path.expandvars(login[2])) if login else None


def _basic(user: str, password: str) -> str:
    return b64encode(f"{user}:{password}".encode()).decode()
