"""Asking a registry what a tag stands for, by the OCI distribution API.

The runtimes can only tell by pulling, and then disagree on whether to name the index or the image in it.
"""

import hashlib
import json
import platform
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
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
# Between tries while a registry answers 429, unless it names a pause of its own.
PAUSES = (1, 4, 10)
LONGEST_PAUSE = 60
AUTHORITY_FOLDERS = ("/etc/docker/certs.d", "/etc/containers/certs.d")

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class RegistryUnavailable(PacelineError):
    """A registry gave no answer, or asks to be tried later."""


def resolve_digest(reference: Reference, runtime: str) -> str:
    """Ask for the digest that the tag points to now. For a multi-arch image that is the index's."""
    with _named_errors(reference, runtime):
        # Docker Hub counts each GET of a manifest against the user's pulls, and no HEAD.
        try:
            digest, _ = _ask_with_login("HEAD", reference, runtime)
        except HTTPError as error:
            if error.code not in (400, 405, 501):
                raise
            digest = ""
        if re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            return digest
        _, body = _ask_with_login("GET", reference, runtime)
        _platforms(json.loads(body))  # Fails for what is no manifest.
    return "sha256:" + hashlib.sha256(body).hexdigest()


def check_platform(reference: Reference, runtime: str) -> None:
    """Raise InputError if a multi-arch image has none for this machine."""
    with _named_errors(reference, runtime):
        offered = _platforms(json.loads(_ask_with_login("GET", reference, runtime)[1]))
    if offered and f"linux/{ARCHITECTURE}" not in offered:
        raise InputError(
            f"{reference.local_name} is built for {', '.join(offered)}, but this machine is linux/{ARCHITECTURE}. "
            "Choose a tag that has it."
        )


@contextmanager
def _named_errors(reference: Reference, runtime: str) -> Iterator[None]:
    shown = f"{reference.name}@{reference.digest}" if reference.digest else f"{reference.name}:{reference.tag}"
    try:
        yield
    except HTTPError as error:
        raise _status_error(error, reference, shown, runtime) from None
    except (OSError, HTTPException) as error:
        raise RegistryUnavailable(
            f"Cannot reach the registry {reference.registry} for {shown}: {error}. "
            "Check that it is up and the name is right. If it has no TLS, start the name with http://."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{reference.registry} does not answer as a registry. Check {shown}.") from None


def _platforms(manifest: dict[str, Any]) -> list[str]:
    """List the platforms of an index, or none for a single image. BuildKit's attestations are unknown/unknown."""
    platforms = [entry["platform"] for entry in manifest.get("manifests", ()) if "platform" in entry]
    return sorted({f"{entry['os']}/{entry['architecture']}" for entry in platforms} - {"unknown/unknown"})


def _status_error(error: HTTPError, reference: Reference, shown: str, runtime: str) -> PacelineError:
    if error.code == 404:
        return InputError(f"The registry has no {shown}. Check the name and the tag.")
    remedy = LOGIN_COMMANDS[runtime].format(reference.registry)
    if error.code not in (401, 403):
        more = f" A login may have a higher limit. {remedy}." if error.code == 429 else ""
        answer = f"The registry answered {error.code} {error.reason} for {shown}."
        return RegistryUnavailable(f"{answer} Try again later.{more}")
    # Most registries answer the same for a name that does not exist.
    tried = stored_login(reference.registry, runtime)
    problem = "refused the stored login" if tried else "wants a login"
    return InputError(f"{reference.registry} {problem} for {shown}. {remedy}, or check the image's name.")


def _ask_with_login(method: str, reference: Reference, runtime: str) -> tuple[str, bytes]:
    """Ask for a manifest anonymously and, if need be, again with the stored login or a token obtained with it."""
    path = f"manifests/{reference.digest or reference.tag}"
    host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
    url = f"{'http' if reference.plain_http else 'https'}://{host}/v2/{reference.repository}/{path}"
    try:
        return _read(method, url, reference, None)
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
        _, body = _read("GET", f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}", reference, authorization)
        answer = json.loads(body)
        authorization = f"Bearer {answer.get('token') or answer['access_token']}"
    return _read(method, url, reference, authorization)


def _read(method: str, url: str, reference: Reference, authorization: str | None) -> tuple[str, bytes]:
    """Return a small document's stated digest and its body. Docker's and Podman's authorities are trusted too."""
    from paceline.stacks.http_client import get

    headers = {"Accept": ", ".join((*_MANIFESTS, "application/json"))}
    if authorization:
        headers["Authorization"] = authorization
    tls = ssl.create_default_context()
    for folder in AUTHORITY_FOLDERS:
        for authority in Path(folder, reference.registry).glob("*.crt"):
            tls.load_verify_locations(authority)
    # No other failure is tried again: without an answer, a copy of the image on this machine runs instead.
    pauses = list(PAUSES)
    while True:
        try:
            with get(url, method=method, headers=headers, timeout=TIMEOUT, tls=tls) as response:
                return response.headers.get("Docker-Content-Digest", ""), response.read(MAX_BYTES)
        except HTTPError as error:
            if error.code != 429 or not pauses:
                raise
            pause, asked = pauses.pop(0), error.headers.get("Retry-After", "")
            if asked.isdecimal() and (pause := int(asked)) > LONGEST_PAUSE:
                raise
        time.sleep(pause)
