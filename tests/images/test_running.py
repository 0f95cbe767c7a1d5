"""Real containers, in Podman and in Apptainer."""

import json
import os
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from containers import derive, sh

from paceline.containers import capture, container_command
from paceline.records.evidence import Gpu
from paceline.stacks.images.layers import add_layer
from paceline.stacks.images.root import image_root

pytestmark = pytest.mark.full

AWKWARD = ["a b", "a,b=c", 'it\'s "so"', "$(echo ran) `echo ran` $HOME", "", "two\nlines", "back\\slash", "ü*"]
REPORT = "import json, os, sys; print(json.dumps([dict(os.environ), sys.argv[1:], os.getcwd()]))"


@pytest.fixture(scope="module")
def archive(base_image, tmp_path_factory):
    """An image with all that gets in the way: an entrypoint, another user, an environment."""
    folder = tmp_path_factory.mktemp("image")
    steps = 'ENTRYPOINT ["/bin/false"]', "ENV OWN=image REPLACED=image DROPPED=image", "USER 65534"
    sh("podman", "save", "-o", folder / "image.tar", derive("localhost/paceline-test-entry", *steps, context=folder))
    return folder / "image.tar"


@pytest.fixture(params=["podman", "apptainer"])
def image(request, prepare, archive):
    prepared = prepare(archive, runtime=request.param)
    assert (prepared.python, prepared.inherited["OWN"]) == ("/usr/bin/python3", "image")
    assert "no digest to pin" in prepared.notes[0]
    return prepared.image


def start(image, argv, workdir, **given):
    keys = {"env": {}, "secrets": (), "mounts": [str(workdir)], "gpus": (), "limits": {}} | given
    contained = container_command(image, argv, workdir=workdir, name=f"paceline-test-{uuid.uuid4().hex}", **keys)
    env = {name: value for name, value in (os.environ | contained.env).items() if value is not None}
    return subprocess.Popen(contained.argv, env=env, stdout=subprocess.PIPE, text=True), contained.cleanup


def test_text_arrives_as_text_and_nothing_else_arrives(image, tmp_path, monkeypatch):
    folder = tmp_path / 'a b,c "d" $(e):f'
    folder.mkdir()
    for name in ("LEAK", "APPTAINERENV_LEAK", "https_proxy", "OWN"):
        monkeypatch.setenv(name, "host")
    monkeypatch.setenv("A_TOKEN", "s3 $(echo ran),'\"")
    env = {f"V{number}": text for number, text in enumerate(AWKWARD)} | {"REPLACED": "spec", "DROPPED": None}
    process, _ = start(image, ["python3", "-c", REPORT, *AWKWARD], folder, env=env, secrets=["A_TOKEN", "UNSET"])
    seen, argv, cwd = json.loads(process.communicate()[0])
    assert (argv, cwd) == (AWKWARD, str(folder))
    assert {name: seen.get(name) for name in env} == env
    assert (seen["OWN"], seen["A_TOKEN"]) == ("image", os.environ["A_TOKEN"])
    assert not {"LEAK", "https_proxy", "UNSET"} & seen.keys()


def test_slurms_choice_of_gpus_is_passed_on(prepare, base_sif, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    gpus = [Gpu(vendor="rocm", name="MI300X", arch="gfx942")]
    process, _ = start(prepare(base_sif, runtime="auto").image, ["python3", "-c", REPORT], tmp_path, gpus=gpus)
    seen = json.loads(process.communicate()[0])[0]
    assert {name: seen[name] for name in seen if "VISIBLE" in name} == {"ROCR_VISIBLE_DEVICES": "2,3"}


def test_mounts_sockets_and_exit_codes(image, tmp_path):
    (tmp_path / "data").mkdir()
    code = (
        "import os, socket; socket.socket(socket.AF_UNIX).connect('hook'); open('made', 'w');"
        "print(socket.gethostname(), os.access('/data', os.W_OK), os.stat('/dev/shm').st_dev); exit(7)"
    )
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "hook"))
        server.listen()
        process, _ = start(image, ["python3", "-c", code], tmp_path, mounts=[".", "data:/data:ro"])
        said = process.communicate()[0].split()
    assert said == [socket.gethostname(), "False", str(Path("/dev/shm").stat().st_dev)]
    assert process.returncode == 7
    assert (tmp_path / "made").stat().st_uid == os.getuid()


def test_cleanup_ends_what_a_killed_client_leaves(prepare, base_image, tmp_path):
    script = "sleep 60 & echo $$ $! $(ulimit -n); wait"
    image = prepare(base_image).image
    process, cleanup = start(image, ["sh", "-c", script], tmp_path, env={"MARK": "here"}, limits={"nofile": 5000})
    with process:
        *pids, files = process.stdout.readline().split()
        process.kill()
    assert files == "5000"

    def marked():
        paths = (Path(f"/proc/{pid}/environ") for pid in pids)
        return [subprocess.run(["grep", "-qs", "MARK=here", path]).returncode == 0 for path in paths]

    assert marked() == [True, True]
    sh(*cleanup)
    deadline = time.monotonic() + 20
    while any(marked()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert marked() == [False, False]
    assert cleanup[-1] not in sh("podman", "ps", "--all")
    sh(*cleanup)


def test_a_layer_replaces_files_and_links(image, tmp_path):
    files = tmp_path / "tree/usr/bin"
    files.mkdir(parents=True)
    (files / "tac").write_text("over a file")
    (files / "awk").write_text("over a link")
    (files / "cut").symlink_to("tac")
    (tmp_path / "tree/opt/.kpack").mkdir(parents=True)
    (tmp_path / "tree/opt/.kpack/k").write_text("hidden")
    layered = add_layer(image, tmp_path / "tree", say=print)
    script = "cd /usr/bin; cat tac awk /opt/.kpack/k; readlink cut; head -c4 mawk"
    assert capture(layered, ["sh", "-c", script]).stdout == "over a fileover a linkhiddentac\n\x7fELF"
    assert capture(image, ["head", "-c4", "/usr/bin/tac"]).stdout == "\x7fELF"
    with image_root(layered) as new, image_root(image) as old:
        assert (new / "usr/bin/cut").read_text() == "over a file"
        assert (old / "usr/bin/tac").read_bytes()[:4] == b"\x7fELF"
    assert layered.id != image.id
    assert add_layer(image, tmp_path / "tree", say=pytest.fail) == layered
    (files / "tac").write_text("over a fila")
    assert add_layer(image, tmp_path / "tree", say=print).id != layered.id


def test_files_are_read_without_root(prepare, base_image, monkeypatch):
    image = prepare(base_image).image
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    with image_root(image) as root:
        assert root.is_relative_to(os.environ["PACELINE_CACHE"])
        assert "bookworm" in (root / "etc/os-release").read_text()
