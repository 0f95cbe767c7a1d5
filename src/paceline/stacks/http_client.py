"""GET and HEAD requests for artifacts and registries. Import this only to make one, as requests is slow to load."""

import logging
import ssl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from email.message import Message
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth
from requests.utils import get_netrc_auth

_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_LOGGERS_OF_URLS = ("urllib3.connection", "urllib3.connectionpool", "urllib3.util.retry")


@contextmanager
def get(
    url: str,
    *,
    timeout: float,
    headers: Mapping[str, str] = {},
    retries: int = 0,
    log_in: bool = False,
    tls: ssl.SSLContext | None = None,
    method: str = "GET",
) -> Iterator[urllib3.HTTPResponse]:
    """Give the response to a GET. Its body reads as it was served, not decompressed, and may end early.

    A failure raises the standard library's HTTPError, OSError, HTTPException or ValueError.
    The URL may hold a token, so neither those nor the log repeat it.
    """
    retry = urllib3.Retry(
        retries,
        other=0,
        backoff_factor=0.5,
        status_forcelist=_TRANSIENT_STATUSES,
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    try:
        with _Session(_Adapter(tls or ssl.create_default_context(), retry)) as session, _muted_logs():
            request = requests.Request(method, url, headers=dict(headers), auth=_login(url) if log_in else None)
            with session.send(request.prepare(), stream=True, timeout=timeout) as response:
                if not 200 <= response.status_code < 300:
                    raise _status_error(response)
                response.raw.enforce_content_length = False
                yield response.raw
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _root_cause(error) from None


def _login(url: str) -> HTTPBasicAuth | None:
    """Return the login in the URL, which may be a token alone, or else the one in ~/.netrc."""
    parts = urlsplit(url)
    in_url = unquote(parts.username or ""), unquote(parts.password or "")
    login = in_url if any(in_url) else get_netrc_auth(url)
    return HTTPBasicAuth(login[0].encode(), login[1].encode()) if login else None


class _Session(requests.Session):
    def __init__(self, adapter: HTTPAdapter) -> None:
        super().__init__()
        self.trust_env, self.max_redirects = False, 10
        self.mount("http://", adapter)
        self.mount("https://", adapter)

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """Drop the login at every redirect: servers redirect to storage, which must not see it."""
        prepared_request.headers.pop("Authorization", None)


class _Adapter(HTTPAdapter):
    """Trusts the authorities of an SSL context in place of certifi's, and picks the proxy anew after a redirect."""

    def __init__(self, tls: ssl.SSLContext, retry: urllib3.Retry) -> None:
        super().__init__(max_retries=retry)
        self._tls = tls

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        url = urlsplit(request.url or "")
        proxy = getproxies().get(url.scheme)
        options["proxies"] = {url.scheme: proxy} if proxy and not proxy_bypass(url.netloc) else {}
        return super().send(request, *args, **options)

    def build_connection_pool_key_attributes(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        host, pool = super().build_connection_pool_key_attributes(*args, **options)
        return host, {**pool, "ssl_context": self._tls}

    def cert_verify(self, *args: Any, **options: Any) -> None:
        """Leave verification to the context, to which the base class would add certifi's authorities."""


@contextmanager
def _muted_logs() -> Iterator[None]:
    def drop(record: logging.LogRecord) -> bool:
        return False

    with ExitStack() as filters:
        for logger in map(logging.getLogger, _LOGGERS_OF_URLS):
            logger.addFilter(drop)
            filters.callback(logger.removeFilter, drop)
        yield


def _status_error(response: requests.Response) -> HTTPError:
    headers = Message()
    for name, value in response.raw.headers.iteritems():
        headers[name] = value
    return HTTPError("", response.status_code, response.reason, headers, None)


def _root_cause(error: BaseException) -> BaseException:
    """Unwrap the error of the socket or of http.client. The wrappers' own texts quote the URL."""
    if isinstance(error, requests.TooManyRedirects) and error.response is not None:
        return _status_error(error.response)
    if isinstance(error, requests.RequestException | urllib3.exceptions.HTTPError):
        for inner in (error.__cause__, *error.args):
            if isinstance(inner, BaseException):
                return _root_cause(inner)
    elif isinstance(error, OSError | HTTPException):
        return error
    return ValueError("The URL or the answer is malformed.")
