"""Reading what a spec names. The library is a real one, from NumPy's wheel."""

import base64
import hashlib
import io
import random
import shutil
import tarfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from containers import free_port

from paceline.records.errors import InputError
from paceline.spec.load import load_spec
from paceline.spec.stack import Artifact
from paceline.stacks.swap.artifacts import open_artifact
from paceline.stacks.swap.scan import quick_soname

LIBRARY = min((Path(np.__file__).parents[1] / "numpy.libs").iterdir(), key=lambda file: file.stat().st_size)
DATA = LIBRARY.read_bytes()
DIGEST = hashlib.sha256(DATA).hexdigest()
TOKEN = "s3cr3t-value"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


def opened(source, **fields):
    return open_artifact(Artifact(source=source, **fields), say=lambda _: None)


def libraries(text, tmp_path):
    (tmp_path / "spec.yaml").write_text(f"workload: {{command: x}}\ncandidate:\n  libraries: {text}\n")
    return load_spec(tmp_path / "spec.yaml").spec.candidate.libraries


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        login = "Basic " + base64.b64encode(f"ci:{TOKEN}".encode()).decode()
        status = {"/gone": 404, "/private": 302 if self.headers["Authorization"] == login else 401}
        self.send_response(status.get(self.path.partition("?")[0], 200))
        self.send_header("Location", "/storage")
        self.send_header("Content-Length", str(len(DATA) + (self.path == "/cut")))
        self.end_headers()
        with suppress(ConnectionError):  # The client reads no body after a refusal or a redirect.
            self.wfile.write(DATA)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_spec_takes_paths_urls_and_mappings(tmp_path):
    text = f"[lib/a.so, 'https://h/a.tgz?token=${{T}}', {{source: ~/b, ci_run: 12, sha256: 'sha256:{DIGEST.upper()}'}}]"
    path, url, mapping = libraries(text, tmp_path)
    assert (path.source, url.source) == (str(tmp_path / "lib/a.so"), "https://h/a.tgz?token=${T}")
    assert (mapping.source, mapping.ci_run, mapping.sha256) == (str(tmp_path / "b"), "12", DIGEST)
    assert libraries("lib/a.so", tmp_path) == (path,)
    assert libraries("null", tmp_path) == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{path: a.so}]", "needs 'source'"),
        ("[{source: a.so, comit: abc}]", "Did you mean 'commit'"),
        ("[{source: a.so, sha256: abc}]", "not a SHA-256"),
        ("['']", "needs the path or URL"),
        ("[s3://bucket/a.tgz]", "only http and https"),
        (f"['https://h/a.tgz?X-Amz-Signature={TOKEN}']", "holds a secret in 'X-Amz-Signature'"),
        (f"['https://ci:{TOKEN}@h/a.tgz']", "holds a login"),
    ],
)
def test_a_bad_entry_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"spec\.yaml:3.*{message}") as error:
        libraries(text, tmp_path)
    assert TOKEN not in str(error.value)


def test_a_commit_is_never_taken_from_a_number():
    with pytest.raises(InputError, match="Put it in quotes"):
        load_spec({"workload": {"command": "x"}, "candidate": {"libraries": {"source": "a", "commit": 0o123456}}})


@pytest.mark.parametrize("form", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_is_known_by_its_content_and_recorded_with_its_hash(tmp_path, form):
    (tmp_path / "dist/lib").mkdir(parents=True)
    shutil.copy(LIBRARY, tmp_path / "dist/lib/libx.so.1")
    (tmp_path / "dist/lib/libscript.so").write_text("INPUT(libx.so.1)")
    archive = Path(shutil.make_archive(tmp_path / "a", form, tmp_path / "dist")).rename(tmp_path / "download")
    [build] = opened(archive)
    assert build.elf.soname == quick_soname(LIBRARY) == LIBRARY.name
    assert build.origin().member == "lib/libx.so.1"
    assert build.origin().sha256 == hashlib.sha256(archive.read_bytes()).hexdigest()
    archive.write_bytes(archive.read_bytes()[:20_000])
    with pytest.raises(InputError, match="Cannot unpack"):
        opened(archive)


@pytest.mark.parametrize(
    ("name", "kind", "target"),
    [
        ("../libx.so", tarfile.REGTYPE, ""),
        ("lib/../../libx.so", "zip", ""),
        ("{}/libx.so", tarfile.REGTYPE, ""),
        ("lib/out", tarfile.SYMTYPE, "../.."),
        ("lib/out", tarfile.SYMTYPE, "{}"),
        ("lib/libx.so", tarfile.LNKTYPE, "../libx.so"),
    ],
)
def test_an_archive_with_a_path_that_escapes_is_refused_and_leaves_nothing(tmp_path, cache, name, kind, target):
    if kind == "zip":
        with zipfile.ZipFile(tmp_path / "a", "w") as archive:
            archive.writestr(name, DATA)
    else:
        entry = tarfile.TarInfo(name.format(tmp_path))
        entry.type, entry.linkname = kind, target.format(tmp_path)
        with tarfile.open(tmp_path / "a", "w") as archive:
            archive.add(LIBRARY, "lib/libgood.so")
            archive.addfile(entry, io.BytesIO())
    with pytest.raises(InputError, match="holds a path that escapes it"):
        opened(tmp_path / "a")
    assert not [*tmp_path.rglob("*.so"), *cache.glob("swap/unpacked/*")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "does not exist"),
        (b"", "is not an ELF file"),
        (b"<html>Sign in</html>", "is not an ELF file"),
        (DATA[:5000], "damaged or truncated"),
        (Path(shutil.which("sh")).read_bytes(), "is a program"),
    ],
    ids=["missing", "empty", "page", "cut", "program"],
)
def test_what_is_no_library_is_refused(tmp_path, data, message):
    if data is not None:
        (tmp_path / "libx.so").write_bytes(data)
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "libx.so")


def test_an_empty_folder_and_a_wrong_hash_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no shared library"):
        opened(tmp_path)
    with pytest.raises(InputError, match=f"has sha256 {DIGEST}, but the spec expects 0000"):
        opened(LIBRARY, sha256="0" * 64)


@pytest.mark.parametrize("seed", range(60))
def test_a_damaged_library_is_read_or_refused(tmp_path, seed):
    data, chance = bytearray(DATA), random.Random(seed)
    for _ in range(20):
        data[chance.randrange(-2500, 700)] = chance.randrange(256)
    (tmp_path / "libx.so").write_bytes(data)
    quick_soname(tmp_path / "libx.so")
    try:
        assert len(opened(tmp_path / "libx.so")) == 1
    except InputError as error:
        assert "libx.so" in str(error)


def test_only_a_url_with_a_hash_is_taken_from_the_cache(server):
    for fields in ({}, {}, {"sha256": DIGEST}):
        [build] = opened(f"{server.url}/libx.so", **fields)
        assert (build.origin().source, build.origin().sha256) == (f"{server.url}/libx.so", DIGEST)
    assert len(server.asked) == 2


@pytest.mark.parametrize("kept_in", ["netrc", "variable"])
def test_a_login_is_sent_only_to_the_url_itself_and_never_recorded(tmp_path, server, monkeypatch, kept_in):
    url = f"{server.url}/private"
    if kept_in == "netrc":
        (tmp_path / ".netrc").touch(0o600)
        (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login ci password {TOKEN}")
    else:
        monkeypatch.setenv("CI_TOKEN", TOKEN)
        url = url.replace("//", "//ci:${CI_TOKEN}@")
    [build] = opened(url)
    assert server.asked[-1] == ("/storage", None)
    assert TOKEN not in build.origin().model_dump_json()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/gone?token=${CI_TOKEN}", "HTTP 404"),
        ("/private", "wants a login"),
        ("/cut", "closed after"),
        ("/a?token=${UNSET_TOKEN}", "which is not set"),
        (None, "Connection refused"),
    ],
)
def test_a_failed_download_gives_its_cause_and_leaves_nothing(server, cache, monkeypatch, path, message):
    monkeypatch.setenv("CI_TOKEN", TOKEN)
    with pytest.raises(InputError, match=message) as error:
        opened(server.url + path if path else f"http://127.0.0.1:{free_port()}/libx.so")
    assert TOKEN not in str(error.value)
    assert not list(cache.glob("swap/downloads/*"))
