"""Asking a registry what a tag stands for, by the OCI distribution API.

The runtimes can only tell by pulling, and then disagree on whether to name the index or the image in it.
"""

import hashlib
import json
import platform
import ssl
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import parse_http_list, parse_keqv_list

from paceline.records.errors import InputError, PacelineError
from paceline.stacks.images.logins import LOGIN_COMMANDS, stored_login
from paceline.stacks.images.reference import DOCKER_HUB, Reference

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
TIMEOUT = 20
MAX_BYTES = 4 << 20
AUTHORITY_FOLDERS = ("/etc/docker/certs.d", "/etc/containers/certs.d")

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def resolve_digest(reference: Reference, runtime: str) -> str:
    """Ask for the digest that the tag points to now. For a multi-arch image that is the index's."""
    version = reference.digest or reference.tag
    shown = f"{reference.name}{'@' if reference.digest else ':'}{version}"
    try:
        body = _get_with_login(reference, f"manifests/{version}", runtime)
        offered = _platforms(json.loads(body))
    except HTTPError as error:
        raise _status_error(error, reference, shown, runtime) from None
    except (OSError, HTTPException) as error:
        raise PacelineError(
            f"Cannot reach the registry {reference.registry} for {shown}: {error}. "
            "Check that it is up and the name is right. If it has no TLS, start the name with http://."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{reference.registry} does not answer as a registry. Check {shown}.") from None
    if offered and f"linux/{ARCHITECTURE}" not in offered:
        raise InputError(
            f"{shown} is built for {', '.join(offered)}, but this machine is linux/{ARCHITECTURE}. "
            "Choose a tag that has it."
        )
    return "sha256:" + hashlib.sha256(body).hexdigest()


def _platforms(manifest: dict[str, Any]) -> list[str]:
    """List the platforms of an index, or none for a single image. BuildKit's attestations are unknown/unknown."""
    platforms = [entry["platform"] for entry in manifest.get("manifests", ()) if "platform" in entry]
    return sorted({f"{entry['os']}/{entry['architecture']}" for entry in platforms} - {"unknown/unknown"})


def _status_error(error: HTTPError, reference: Reference, shown: str, runtime: str) -> PacelineError:
    if error.code == 404:
        return InputError(f"The registry has no {shown}. Check the name and the tag.")
    if error.code not in (401, 403):
        return PacelineError(f"The registry answered {error.code} {error.reason} for {shown}. Try again later.")
    # Most registries answer the same for a name that does not exist.
    tried = stored_login(reference.registry, runtime)
    problem = "refused the stored login" if tried else "wants a login"
    remedy = LOGIN_COMMANDS[runtime].format(reference.registry)
    return InputError(f"{reference.registry} {problem} for {shown}. {remedy}, or check the image's name.")


def _get_with_login(reference: Reference, path: str, runtime: str) -> bytes:
    """GET anonymously and, if the registry asks, again with the stored login or a token obtained with it."""
    host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
    url = f"{'http' if reference.plain_http else 'https'}://{host}/v2/{reference.repository}/{path}"
    try:
        return _read(url, reference, None)
    except HTTPError as error:
        scheme, _, challenge = error.headers.get("WWW-Authenticate", "").partition(" ")
        if error.code != 401:
            raise
    login = stored_login(reference.registry, runtime)
    authorization = f"Basic {login}" if login else None
    if scheme.lower() == "bearer":
        fields = parse_keqv_list(parse_http_list(challenge))
        query = {"service": fields.get("service", ""), "scope": f"repository:{reference.repository}:pull"}
        realm = fields["realm"]
        if not realm.startswith(("https://", "http://") if reference.plain_http else "https://"):
            raise ValueError(realm)
        answer = json.loads(_read(f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}", reference, authorization))
        authorization = f"Bearer {answer.get('token') or answer['access_token']}"
    return _read(url, reference, authorization)


def _read(url: str, reference: Reference, authorization: str | None) -> bytes:
    """GET a small document, also trusting the authorities that Docker and Podman have for this registry."""
    from paceline.stacks.http_client import get

    headers = {"Accept": ", ".join((*_MANIFESTS, "application/json"))}
    if authorization:
        headers["Authorization"] = authorization
    tls = ssl.create_default_context()
    for folder in AUTHORITY_FOLDERS:
        for authority in Path(folder, reference.registry).glob("*.crt"):
            tls.load_verify_locations(authority)
    # No retries: without an answer, a copy of the image on this machine runs instead.
    with get(url, headers=headers, timeout=TIMEOUT, tls=tls) as response:
        return response.read(MAX_BYTES)
