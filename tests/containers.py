"""Real container parts for tests: a small base image, Podman's settings and a registry on loopback.

    from containers import base_image, podman, registry  # noqa: F401

Always give images a registry (localhost/NAME for Podman's store): a short name means Docker Hub.
"""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from paceline.stacks.cache import cache_folder, make_once
from paceline.stacks.images.tools import cache_path

BASE = "localhost/paceline-test-base:bookworm"

# What Podman needs where there is no systemd and the limits cannot be raised.
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


def sh(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def podman_env(store=None):
    """Variables that make Podman work here. Given a folder, it keeps a store of its own there."""
    folder = cache_folder("test-containers")
    env = {
        "CONTAINERS_CONF": make_once(cache_path("test-containers.conf"), lambda made: made.write_text(CONTAINERS_CONF)),
        "CONTAINERS_REGISTRIES_CONF": os.devnull,
        "REGISTRY_AUTH_FILE": make_once(cache_path("test-no-logins.json"), lambda made: made.write_text("{}")),
        "DOCKER_CONFIG": folder,
        "DOCKER_HOST": f"unix://{folder}/no-engine.sock",
        # Compressing a SIF file takes most of the time of making it.
        "APPTAINER_MKSQUASHFS_ARGS": "-noD -noF",
    }
    if store:
        Path(store).mkdir(parents=True, exist_ok=True)
        # Podman refuses a runroot of more than 50 characters.
        runroot = sh("mktemp", "-d")
        env["CONTAINERS_STORAGE_CONF"] = Path(store) / "storage.conf"
        env["CONTAINERS_STORAGE_CONF"].write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{store}/graph"\nrunroot = "{runroot}"\n'
        )
    return {name: str(value) for name, value in env.items()}


def base_files():
    """Debian 12 with Python 3.11 and libstdc++, as a tar of its root."""
    include = "--include=python3-minimal,libpython3-stdlib,libstdc++6"
    sources = Path("/etc/apt/sources.list.d/debian.sources")
    mirror = [sources] if sources.exists() else []
    return make_once(
        cache_path("test-base.tar"),
        lambda made: sh("mmdebstrap", "--variant=essential", include, "bookworm", made, *mirror),
    )


def derive(name, *steps, context, base=BASE):
    """Build an image on the base from Containerfile steps. COPY reads from `context`."""
    text = "\n".join([f"FROM {base}", *steps])
    sh(
        "podman",
        "build",
        "--pull-never",
        "--network=host",
        "--layers=false",
        "-t",
        name,
        "-f",
        "-",
        context,
        input=text,
    )
    return name


def push(image, name):
    """Returns the name that it now has in the registry."""
    sh("podman", "push", "--tls-verify=false", image, f"docker://{name}")
    return name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serve_registry(folder, *, host="127.0.0.1", config="", enter=()):
    """Gives HOST:PORT. `enter` runs a command in its network.

    It speaks plain HTTP: off loopback, start names with http://.
    """
    port, file = free_port(), Path(folder) / "registry.yml"
    file.write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}/data}}}}\n"
        f"http: {{addr: '{host}:{port}'}}\n{config}"
    )
    quiet = subprocess.DEVNULL
    # It would read Podman's REGISTRY_AUTH_FILE as a setting of its own.
    env = {"PATH": os.environ["PATH"]}
    with subprocess.Popen([*enter, "docker-registry", "serve", file], env=env, stdout=quiet, stderr=quiet) as server:
        try:
            while True:
                assert server.poll() is None, "the registry did not start"
                if f":{port:04X} " in Path(f"/proc/{server.pid}/net/tcp").read_text():
                    break
                time.sleep(0.05)
            yield f"{host}:{port}"
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def podman(private_cache):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in podman_env().items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def base_image(podman):
    """The base's name in Podman's store."""
    if subprocess.run(["podman", "image", "exists", BASE]).returncode:
        sh(
            "podman",
            "import",
            "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            base_files(),
            BASE,
        )
    return BASE


@pytest.fixture(scope="session")
def base_sif(base_image):
    """The base as a file for Apptainer."""

    def convert(made):
        sh("podman", "save", "-o", made.with_suffix(".tar"), base_image)
        sh("apptainer", "build", made, f"docker-archive:{made.with_suffix('.tar')}")

    return make_once(cache_path("test-base.sif"), convert)


@pytest.fixture(scope="session")
def registry(podman, tmp_path_factory):
    with serve_registry(tmp_path_factory.mktemp("registry")) as address:
        yield address
