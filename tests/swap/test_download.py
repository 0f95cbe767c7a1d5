"""What users rely on when Paceline speaks HTTP, against servers on loopback."""

import gzip
import hashlib
import logging
import shutil
import ssl
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from paceline.records.errors import InputError, PacelineError
from paceline.spec.stack import Artifact
from paceline.stacks.images import registry
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.swap.download import download

TOKEN = "s3cr3t-value"
BODY = b'{"layers": []}'
DIGEST = "sha256:" + hashlib.sha256(BODY).hexdigest()


def answer(status=200, body=BODY, **headers):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in ({"Content_Length": len(body)} | headers).items()]
    return "\r\n".join([f"HTTP/1.0 {status} Status", *lines, "", ""]).encode() + body


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's answers in turn, and then repeats the last."""

    def do_GET(self):
        asked, answers = self.server.asked, self.server.answers
        asked.append(self)
        with suppress(ConnectionError):
            self.wfile.write(answers[min(len(asked), len(answers)) - 1])


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name in ("PACELINE_CACHE", "HOME", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("CI_TOKEN", TOKEN)


@pytest.fixture
def serve():
    def start(*answers, tls=None):
        server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Scripted))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.asked, server.answers, server.address = [], answers, f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if tls else 'http'}://{server.address}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.callback(server.shutdown)
        return server

    with ExitStack() as servers:
        yield start


@pytest.fixture
def tls(tmp_path):
    """A server's context. Its certificate, ca.crt, is for 127.0.0.1 and signed by itself."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out ca.crt -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.crt", tmp_path / "key")
    return context


def fetched(url):
    return download(Artifact(source=url), say=lambda _: None).read_bytes()


def resolved(server):
    return registry.resolve_digest(parse_reference(f"{server.url}/a:1"), "docker")


def test_bytes_are_stored_as_served(serve):
    packed = gzip.compress(BODY)
    server = serve(answer(body=packed, Content_Encoding="gzip"))
    assert fetched(f"{server.url}/a b.tar.gz?name=a%2Fb+c") == packed
    assert server.asked[0].path == "/a%20b.tar.gz?name=a%2Fb+c"
    assert server.asked[0].headers["Accept-Encoding"] == "identity"


def test_a_server_that_fails_for_a_moment_is_asked_again(serve):
    server = serve(answer(503, Retry_After=3600), b"", answer())
    assert fetched(f"{server.url}/a") == BODY


@pytest.mark.parametrize(
    ("given", "message", "requests"),
    [
        (answer(404), "answered with HTTP 404", 1),
        (answer(503), "answered with HTTP 503", 3),
        (answer(302), "answered with HTTP 302", 1),
        (answer(302, Location=f"/a?token={TOKEN}"), "answered with HTTP 302", 11),
        (answer(302, Location=f"http://127.0.0.1:port/?token={TOKEN}"), "the URL or the answer is malformed", 1),
        (answer(Content_Length=99), "the connection closed after 14 of 99 bytes", 1),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n", "the answer is malformed", 1),
        (b"no HTTP\r\n", "the URL or the answer is malformed", 3),
        (b"", "Remote end closed connection without response. Check the URL", 3),
    ],
    ids=["gone", "busy", "nowhere", "loop", "bad-redirect", "cut", "cut-chunks", "garbage", "silent"],
)
def test_a_failure_is_named_and_no_message_or_log_holds_the_token(serve, caplog, tmp_path, given, message, requests):
    caplog.set_level(logging.DEBUG)
    server = serve(given)
    with pytest.raises(InputError, match=message) as error:
        fetched(server.url + "/a?token=${CI_TOKEN}")
    assert [request.path for request in server.asked] == [f"/a?token={TOKEN}"] * requests
    assert TOKEN not in f"{error.value}{caplog.text}"
    assert not list(tmp_path.glob("swap/downloads/*"))


def test_a_server_that_stalls_times_out(monkeypatch):
    monkeypatch.setattr(registry, "TIMEOUT", 0.05)
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(PacelineError, match=r"Cannot reach the registry .*: timed out\. Check"):
            resolved(server)


def test_storage_behind_a_redirect_gets_no_login(serve, tmp_path):
    (tmp_path / ".netrc").touch(0o600)
    (tmp_path / ".netrc").write_text(f"default login ci password {TOKEN}")
    (tmp_path / "config.json").write_text("{}")
    storage = serve(answer())
    artifacts = serve(answer(307, Location=f"{storage.url}/a"))
    assert fetched(f"{artifacts.url}/a") == BODY
    assert artifacts.asked[0].headers["Authorization"] == f"Basic {b64encode(f'ci:{TOKEN}'.encode()).decode()}"

    tokens = serve(answer(body=b'{"token": "yes"}'))
    challenge = answer(401, WWW_Authenticate=f'Bearer realm="{tokens.url}"')
    images = serve(challenge, answer(307, Location=f"{storage.url}/a"))
    assert resolved(images) == DIGEST
    assert [request.headers["Authorization"] for request in images.asked] == [None, "Bearer yes"]
    assert [request.headers["Authorization"] for request in (*storage.asked, *tokens.asked)] == [None] * 3


@pytest.mark.parametrize(("typed", "sent"), [("ci:${CI_TOKEN}", f"ci:{TOKEN}"), ("${CI_TOKEN}", f"{TOKEN}:")])
def test_a_login_in_the_url_wins_over_netrc(serve, tmp_path, typed, sent):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login other password wrong")
    server = serve(answer())
    assert fetched(f"http://{typed}@{server.address}/a") == BODY
    assert server.asked[0].headers["Authorization"] == f"Basic {b64encode(sent.encode()).decode()}"


def test_the_proxy_variables_are_applied_to_each_address(serve, monkeypatch):
    storage, origin = serve(answer()), serve(answer(404))
    proxy = serve(answer(302, Location=f"{storage.url}/a"))
    monkeypatch.setenv("http_proxy", f"http://me:word@{proxy.address}")
    monkeypatch.setenv("no_proxy", storage.address)
    assert fetched(f"{origin.url}/a") == BODY
    assert resolved(origin) == DIGEST
    assert [request.path for request in proxy.asked] == [f"{origin.url}/a", f"{origin.url}/v2/a/manifests/1"]
    assert proxy.asked[0].headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:word').decode()}"
    assert [request.headers["Proxy-Authorization"] for request in storage.asked] == [None, None]


def test_ssl_cert_file_decides_whom_to_trust(serve, tls, tmp_path, monkeypatch):
    server = serve(answer(), tls=tls)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.crt"))
    monkeypatch.setattr("requests.adapters.DEFAULT_CA_BUNDLE_PATH", str(tmp_path / "ca.crt"))
    with pytest.raises(InputError, match=r"/a: \[SSL: CERTIFICATE_VERIFY_FAILED\]"):
        fetched(f"{server.url}/a")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    assert (fetched(f"{server.url}/a"), resolved(server)) == (BODY, DIGEST)
    with pytest.raises(InputError, match="Hostname mismatch"):
        fetched(f"https://localhost:{server.server_port}/a")


def test_a_registry_is_also_trusted_through_the_runtimes_own_authorities(serve, tls, tmp_path, monkeypatch):
    server = serve(answer(), tls=tls)
    monkeypatch.setattr(registry, "AUTHORITY_FOLDERS", [tmp_path])
    with pytest.raises(PacelineError, match=r"Cannot reach the registry .*CERTIFICATE_VERIFY_FAILED"):
        resolved(server)
    (tmp_path / server.address).mkdir()
    shutil.copy(tmp_path / "ca.crt", tmp_path / server.address)
    assert resolved(server) == DIGEST


@pytest.mark.parametrize("words", [["--help"], ["gate", "--dry-run"]])
def test_a_command_that_fetches_nothing_loads_no_http_library(tmp_path, words):
    argv = [sys.executable, "-X", "importtime", "-m", "paceline", *words]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "paceline.cli" in loaded
    assert loaded.isdisjoint({"requests", "urllib3"})
