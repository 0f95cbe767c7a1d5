"""Names, registries and files, with a real registry on loopback."""

import io
import json
import tarfile
import urllib.request
import uuid
from base64 import b64encode

import pytest
from containers import derive, free_port, push, serve_registry, sh

from paceline.containers import capture
from paceline.records.errors import InputError, PacelineError
from paceline.stacks.images.prepare import ImageLookups
from paceline.stacks.images.registry import ARCHITECTURE

pytestmark = pytest.mark.full

# The bcrypt hash of "open-sesame".
HTPASSWD = "$2y$04$LiGL2qDlz9pg15r.VFVerOG/j8MhLUJCO3Q5Io5KZfU8nETR0xXiO"


@pytest.fixture
def version(base_image, tmp_path):
    """Makes a new image that knows its VERSION."""

    def make(number):
        steps = f"ENV VERSION={number} UNIQUE={uuid.uuid4()}"
        return derive(f"localhost/paceline-test-version:{number}", steps, context=tmp_path)

    return make


def digest_of(name):
    address, repository, tag = name.replace("/", " ", 1).replace(":v", " v").split()
    kinds = ", ".join(f"application/vnd.oci.image.{kind}.v1+json" for kind in ("index", "manifest"))
    request = urllib.request.Request(f"http://{address}/v2/{repository}/manifests/{tag}", headers={"Accept": kinds})
    with urllib.request.urlopen(request) as response:
        return response.headers["Docker-Content-Digest"]


def test_a_tag_is_resolved_once_a_run_and_anew_in_the_next(prepare, version, registry):
    name, run = push(version(1), f"{registry}/moving:v1"), ImageLookups()
    sh("podman", "pull", "--tls-verify=false", name)
    baseline = prepare(name, resolved=run)
    assert (baseline.image.digest, baseline.notes) == (digest_of(name), ())
    push(version(2), name)
    assert prepare(name, resolved=run).image == baseline.image
    rerun = prepare(name)
    assert (rerun.inherited["VERSION"], rerun.image.digest) == ("2", digest_of(name))
    assert "is not used" in rerun.notes[0]
    assert prepare(f"{name}@{baseline.image.digest}").image.id == baseline.image.id


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_an_index_is_pinned_and_this_machines_image_runs(prepare, version, registry, runtime):
    index, name = f"localhost/paceline-test-index:{uuid.uuid4().hex}", f"{registry}/multi:v1"
    sh("podman", "manifest", "create", index)
    for number, architecture in ((1, "s390x"), (2, ARCHITECTURE)):
        sh("podman", "manifest", "add", f"--arch={architecture}", index, f"containers-storage:{version(number)}")
    sh("podman", "manifest", "push", "--all", "--rm", "--tls-verify=false", index, f"docker://{name}")
    planned = prepare(name, runtime=runtime, dry_run=True, say=pytest.fail)
    assert (planned.image.digest, planned.image.present) == (digest_of(name), False)
    image = prepare(name, runtime=runtime).image
    assert image.digest == digest_of(name)
    assert capture(image, ["printenv", "VERSION"]).stdout == "2\n"
    assert prepare(name, runtime=runtime, say=pytest.fail).image == image


def test_a_local_image_has_no_digest_and_is_never_stale(prepare, version):
    first = prepare(version(1))
    assert first.image.digest is None
    assert "is a local image, so it has no digest to pin" in first.notes[0]
    assert prepare(version(1)).image.id != first.image.id
    assert prepare(first.image.id[7:23]).image.id == first.image.id


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_a_missing_tag_and_a_registry_that_is_down(prepare, registry, runtime):
    with pytest.raises(InputError, match=f"The registry has no {registry}/absent:v9"):
        prepare(f"{registry}/absent:v9", runtime=runtime)
    with pytest.raises(PacelineError, match=r"Cannot reach the registry .*Connection refused"):
        prepare(f"127.0.0.1:{free_port()}/a:v1", runtime=runtime)
    assert "Cannot reach" in prepare(f"127.0.0.1:{free_port()}/a:v1", runtime=runtime, dry_run=True).notes[0]


def test_without_its_registry_a_copy_here_runs_and_says_so(prepare, version):
    name = f"127.0.0.1:{free_port()}/offline:v1"
    sh("podman", "tag", version(1), name)
    prepared = prepare(name)
    sh("podman", "untag", name, name)
    assert prepared.image.digest is None
    assert "may be out of date" in prepared.notes[1]


def test_a_registry_that_wants_a_login(prepare, version, tmp_path, monkeypatch):
    (tmp_path / "users").write_text(f"me:{HTPASSWD}\n")
    logins = tmp_path / "logins.json"
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(logins))
    with serve_registry(tmp_path, config=f"auth: {{htpasswd: {{realm: r, path: {tmp_path}/users}}}}") as address:
        name = f"{address}/private:v1"
        sh("podman", "login", "--tls-verify=false", "-u", "me", "--password-stdin", address, input="open-sesame")
        push(version(1), name)
        assert prepare(name).inherited["VERSION"] == "1"
        logins.write_text(json.dumps({"auths": {address: {"auth": b64encode(b"me:wrong").decode()}}}))
        with pytest.raises(InputError, match="refused the stored login"):
            prepare(name)
        logins.write_text("{}")
        with pytest.raises(InputError, match=f"wants a login .* 'podman login {address}'"):
            prepare(name)


def test_another_architecture(prepare, tmp_path):
    with tarfile.open(tmp_path / "files.tar", "w") as files:
        files.addfile(tarfile.TarInfo("empty"))
    sh("podman", "import", "--arch=s390x", tmp_path / "files.tar", "localhost/paceline-test-s390x")
    with pytest.raises(InputError, match="is built for s390x"):
        prepare("localhost/paceline-test-s390x")


def test_an_image_without_python_runs_plain_programs(prepare, base_image, tmp_path):
    name = derive("localhost/paceline-test-plain", "RUN rm /usr/bin/python3*", context=tmp_path)
    assert capture(prepare(name).image, ["echo", "ran"]).stdout == "ran\n"
    with pytest.raises(InputError, match="has no python3 or python"):
        prepare(name, packages=["six==1.17.0"])


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
@pytest.mark.parametrize(
    ("name", "link", "cause"),
    [
        ("../outside", "", "leads outside the archive"),
        ("/outside", "", "leads outside the archive"),
        ("a/link", "../../outside", "leads outside the archive"),
        ("etc/hosts", "", "holds files but no image"),
        ("manifest.json", "", "Cannot (load|convert)"),
    ],
)
def test_bad_archives_leave_nothing(prepare, podman, tmp_path, runtime, name, link, cause, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    member = tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE if link else tarfile.REGTYPE, link
    with tarfile.open(tmp_path / "image.tar", "w") as archive:
        archive.addfile(member, io.BytesIO())
    with pytest.raises(InputError, match=cause):
        prepare("image.tar", runtime=runtime)
    assert {path.suffix for path in tmp_path.glob("cache/*/*") if path.parent.name != "locks"} == {".hash"}


def test_other_mistakes(prepare, base_image, base_sif, tmp_path):
    (tmp_path / "page.sif").write_text("<html>Please sign in</html>")
    for image, keys, cause in [
        ("page.sif", {"runtime": "apptainer"}, "neither a SIF file"),
        ("absent.sqsh", {}, "does not exist"),
        (tmp_path, {}, "is a folder"),
        (base_sif, {}, "Set cluster.runtime to apptainer"),
        ("localhost/absent:1", {}, "podman has no image"),
        (base_image, {"runtime": "apptainer"}, "Push it, or 'podman save'"),
        (base_image, {"mounts": ["absent:/data"]}, "absent does not exist"),
        (base_image, {"python": "/opt/venv/bin/python"}, "has no /opt/venv/bin/python"),
    ]:
        with pytest.raises(InputError, match=cause):
            prepare(image, **keys)
