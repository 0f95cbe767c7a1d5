"""Fetching an artifact. Messages name the URL as the spec has it, so they hold no secret."""

import hashlib
import os
import re
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from paceline.records.base import Say
from paceline.records.errors import InputError
from paceline.spec.stack import Artifact
from paceline.stacks.cache import cache_folder, make_once, scratch_folder

MAX_BYTES = 32 << 30
_TIMEOUT_SECONDS = 60
_RETRIES = 2


def download(artifact: Artifact, *, say: Say) -> Path:
    """Fetch a URL into the cache. What it serves may change, so only an artifact with a hash is ever reused."""
    url = artifact.source
    # A library that declares no soname goes by its file's name.
    name = re.sub(r"[^\w.+-]|^\.*$", "_", re.split(r"[?#]", url)[0].rpartition("/")[2])[-100:]
    downloads = cache_folder("swap/downloads")
    if artifact.sha256 and (known := downloads / artifact.sha256 / name).exists():
        return known
    say(f"Downloading {url}")
    with scratch_folder(downloads) as scratch:
        try:
            digest = _fetch(url, partial := scratch / name)
        except HTTPError as error:
            hint = "Check the URL, and that the artifact has not expired."
            if error.code in (401, 403):
                hint = "It wants a login: put one for this host in ~/.netrc."
            raise InputError(f"{url} answered with HTTP {error.code}. {hint}") from None
        except OSError as error:
            raise InputError(f"Cannot download {url}: {error}. Check the URL, or give a file's path.") from None
        except (HTTPException, ValueError):
            raise InputError(f"Cannot download {url}: the URL or the answer is malformed.") from None
        (downloads / digest).mkdir(exist_ok=True)
        return make_once(downloads / digest / name, partial.rename)


def _fetch(url: str, path: Path) -> str:
    """Write the body to `path`, and return its SHA-256."""
    from paceline.stacks.http_client import get

    digest = hashlib.sha256()
    with (
        get(_expand_variables(url), timeout=_TIMEOUT_SECONDS, retries=_RETRIES, log_in=True) as response,
        path.open("wb") as file,
    ):
        size = int(response.headers.get("Content-Length", 0))
        while chunk := response.read(1 << 20):
            if max(size, file.tell()) > MAX_BYTES:
                raise InputError(f"{url} is larger than 32 GiB, the limit. Give the library alone.")
            digest.update(chunk)
            file.write(chunk)
        if file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {size:,} bytes")
    return digest.hexdigest()


def _expand_variables(url: str) -> str:
    def value(name: re.Match[str]) -> str:
        if name[1] not in os.environ:
            raise InputError(f"{url} uses ${{{name[1]}}}, which is not set. Export it.")
        return os.environ[name[1]]

    return re.sub(r"\$\{(\w+)\}", value, url)
