"""References, and the token exchange of public registries against a server on loopback."""

import hashlib
import json
import os
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import pytest

from paceline.records.errors import InputError, PacelineError
from paceline.stacks.images.build import load_source, recipes
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.images.registry import ARCHITECTURE, check_platform, resolve_digest
from paceline.stacks.images.resolve import resolve_image
from paceline.stacks.tuning import builtin_profiles

DIGEST = "sha256:" + "a" * 64
LOGIN = b64encode(b"me:open sesame").decode()


@pytest.mark.parametrize(
    ("text", "name", "tag", "plain_http"),
    [
        ("ubuntu", "docker.io/library/ubuntu", "latest", False),
        ("rocm/jax-training:maxtext-v26.2", "docker.io/rocm/jax-training", "maxtext-v26.2", False),
        ("docker://ghcr.io/nvidia/jax:maxtext ", "ghcr.io/nvidia/jax", "maxtext", False),
        ("nvcr.io#nvidia/jax:25.04-py3", "nvcr.io/nvidia/jax", "25.04-py3", False),
        (f"localhost:5000/a/b:1@{DIGEST}", "localhost:5000/a/b", "1", True),
        ("https://127.0.0.1:5000/a", "127.0.0.1:5000/a", "latest", False),
        ("http://head:5000/a__b--c", "head:5000/a__b--c", "latest", True),
    ],
)
def test_references(text, name, tag, plain_http):
    reference = parse_reference(text)
    assert (reference.name, reference.tag, reference.plain_http) == (name, tag, plain_http)
    assert reference.digest == (DIGEST if "@" in text else None)


@pytest.mark.parametrize("text", ["", "ROCm/jax", "a b", "--privileged", "a:", "a@sha256:12", "a" * 5000 + "!"])
def test_bad_references(text):
    with pytest.raises(InputError, match="is not an image"):
        parse_reference(text)


def index(*architectures):
    platforms = [{"platform": {"os": "linux", "architecture": each}} for each in architectures]
    return json.dumps({"manifests": platforms}).encode()


MULTI = "sha256:" + hashlib.sha256(index("s390x", ARCHITECTURE)).hexdigest()


class TokenRegistry(BaseHTTPRequestHandler):
    # The method of each authorised request for a manifest.
    asked: ClassVar = []

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        given = self.headers.get("Authorization")
        if self.path.startswith("/token"):
            granted = "public" in self.path or given == f"Basic {LOGIN}"
            return self.answer(200, json.dumps({"token": "yes" if granted else "no"}).encode())
        if given != "Bearer yes":
            return self.answer(401)
        answers = {"multi": index("s390x", ARCHITECTURE), "other": index("s390x"), "page": b"<html>", "list": b"[]"}
        tag = self.path.rpartition("/")[2]
        self.asked.append(self.command)
        if tag in ("stated", "busy"):
            return self.answer(429 if tag == "busy" and len(self.asked) < 3 else 200, digest=MULTI)
        return self.answer(200, answers[tag]) if tag in answers else self.answer(int(tag) if tag.isdigit() else 404)

    def answer(self, code, body=b"", digest=""):
        self.send_response(code)
        self.send_header("Retry-After", "0")
        self.send_header("Docker-Content-Digest", digest)
        realm = f"http://127.0.0.1:{self.server.server_port}/token"
        self.send_header("WWW-Authenticate", f'Bearer realm="{realm}",service="test",scope="a:b:pull,push"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def address(tmp_path, monkeypatch):
    TokenRegistry.asked.clear()
    for name in ("DOCKER_CONFIG", "ENROOT_CONFIG_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenRegistry) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("tag", "asked"), [("stated", "HEAD"), ("multi", "HEAD GET"), ("busy", "HEAD HEAD HEAD")])
def test_a_look_up_spends_no_pull_if_it_can_and_waits_for_a_busy_registry(address, tag, asked):
    assert resolve_digest(parse_reference(f"{address}/public:{tag}"), "docker") == MULTI
    assert TokenRegistry.asked == asked.split()


def test_an_index_without_this_machines_platform(address):
    check_platform(parse_reference(f"{address}/public:multi"), "docker")
    with pytest.raises(InputError, match="is built for linux/s390x, but this machine is"):
        check_platform(parse_reference(f"{address}/public:other"), "docker")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("public:404", "has no .*public:404"),
        ("public:429", "answered 429 Too Many Requests"),
        ("public:page", "does not answer as a registry"),
        ("public:list", "does not answer as a registry"),
        ("private:multi", "wants a login .* 'docker login 127.0.0.1"),
    ],
)
def test_refusals_name_their_cause(address, name, cause):
    with pytest.raises(PacelineError, match=cause):
        resolve_digest(parse_reference(f"{address}/{name}"), "docker")


@pytest.mark.parametrize("place", ["config", "helper", "variable", "command"])
def test_stored_logins_are_used(address, place, tmp_path, monkeypatch):
    config = {"auths": {f"https://{address}": {"auth": LOGIN}}} if place == "config" else {"credsStore": "test"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    helper = tmp_path / "docker-credential-test"
    helper.write_text("""#!/bin/sh\necho '{"Username": "me", "Secret": "open sesame"}'""")
    helper.chmod(0o755)
    (tmp_path / ".credentials").write_text(
        "machine ecr.invalid login AWS password $(touch ran --region eu-west-2)\n"
        f"machine 127.0.0.1 login me password {'$PASS' if place == 'variable' else '$(echo open sesame | tr -d x)'}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PASS", "open sesame")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    assert resolve_digest(
        parse_reference(f"{address}/private:multi"), "docker" if place in ("config", "helper") else "enroot"
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stored", "is_local"),
    [({}, True), ({"Identity": {"Build": [{}]}}, True), ({"Identity": {"Pull": [{}]}}, False)],
    ids=["unknown-to-the-registry", "built", "pulled"],
)
def test_what_docker_29_built_is_local_although_it_has_a_digest(address, tmp_path, monkeypatch, stored, is_local):
    name = f"{address}/public:stated"
    details = {"Id": DIGEST, "RepoTags": [name], "RepoDigests": [f"{address}/public@{DIGEST}"]} | stored
    shown = json.dumps([details | {"Architecture": ARCHITECTURE}])
    (tmp_path / "docker").write_text(f"#!/bin/sh\ncase $* in *{MULTI}) exit 1;; esac\necho '{shown}'")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    image = resolve_image(name, runtime="docker", folder=tmp_path, say=print, dry_run=True).image
    assert (image.id, image.digest) == ((DIGEST, None) if is_local else (MULTI, MULTI))


@pytest.mark.parametrize("name", ["maxtext-rocm", "maxtext-cuda", "maxtext-cpu"])
def test_recipes_are_pinned_stacks(name):
    stack = load_source(name, ()).baseline
    assert name in recipes()
    assert parse_reference(stack.image).tag != "latest"
    assert "maxtext==0.2.7 --no-deps" in stack.packages
    assert all("==" in package for package in stack.packages)
    assert stack.tuning in builtin_profiles()


def test_a_misspelt_recipe():
    with pytest.raises(InputError, match="Did you mean 'maxtext-rocm'"):
        load_source("maxtext-rcom", ())
