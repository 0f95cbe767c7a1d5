"""The name of an image in a registry."""

import re
from typing import NamedTuple

from paceline.records.errors import InputError

DOCKER_HUB = "docker.io"

_REFERENCE = re.compile(
    r"(?:(?P<scheme>docker|https?)://)?"
    r"(?:(?P<registry>localhost|[\w-]+(?:\.[\w-]+)+|[\w.-]+:\d+)[/#])?"
    r"(?P<repository>[a-z0-9]+(?:(?:[._/]|__|-+)[a-z0-9]+)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?"
    r"(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


class Reference(NamedTuple):
    registry: str
    repository: str
    tag: str
    digest: str | None
    plain_http: bool
    # Without a scheme or a default registry: what the runtime's own store may know it by.
    local_name: str

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"


def parse_reference(text: str) -> Reference:
    """Parse an image's name as Docker does: with no registry it is Docker Hub's. enroot's REGISTRY#IMAGE works too."""
    found = _REFERENCE.fullmatch(text.strip())
    if not found:
        raise InputError(
            f"'{text}' is not an image. Write [REGISTRY/]NAME[:TAG][@sha256:DIGEST] with NAME in lower case, "
            "or the path of a .sif, .sqsh or .tar file."
        )
    registry, repository = found["registry"] or DOCKER_HUB, found["repository"]
    if registry in (DOCKER_HUB, "index.docker.io", "registry-1.docker.io"):
        registry, repository = DOCKER_HUB, repository if "/" in repository else f"library/{repository}"
    loopback = registry.partition(":")[0] in ("localhost", "127.0.0.1")
    plain_http = found["scheme"] == "http" or (loopback and found["scheme"] != "https")
    local_name = found[0].rpartition("://")[2].replace("#", "/")
    return Reference(registry, repository, found["tag"] or "latest", found["digest"], plain_http, local_name)
