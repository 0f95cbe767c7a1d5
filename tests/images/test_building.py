"""Package layers, and `paceline stack build`."""

import json
import os
import subprocess
import sys
import threading
import time
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from containers import derive, free_port, podman_env, push, sh
from support import paceline, paceline_json

from paceline.containers import capture
from paceline.records.errors import InputError
from paceline.stacks.cache import cache_folder
from paceline.stacks.images.layers import add_layer
from paceline.stacks.images.prepare import ImageLookups
from paceline.stacks.images.root import image_root

pytestmark = pytest.mark.full

TRAIN = """
import subject, time
for step in range(12):
    start = time.monotonic()
    time.sleep(subject.seconds)
    seconds = time.monotonic() - start
    print(f"completed step: {step}, seconds: {seconds}, Tokens/s/device: {100 / seconds}, loss: 5.0", flush=True)
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
# A build backend that needs nothing from an index.
BACKEND = """
import pathlib, shutil

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    (wheel,) = pathlib.Path().glob("*.whl")
    pathlib.Path("left-by-the-build").touch()
    return pathlib.Path(shutil.copy(wheel, wheel_directory)).name
"""


@pytest.fixture
def base(base_image, tmp_path):
    """New each time, so that nothing built on it is left from an earlier run."""
    return derive("localhost/paceline-test-fresh", f"ENV UNIQUE={uuid.uuid4()}", "USER 65534", context=tmp_path)


@pytest.fixture
def index(wheel, tmp_path, monkeypatch):
    """The address of a server with the test's wheels, which is then the only source of packages."""
    (tmp_path / "wheels").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "wheels")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("UV_FIND_LINKS", f"http://{address}/")
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:index-password@{address}/simple")
        yield address
        server.shutdown()


def layers(image):
    return json.loads(sh("podman", "image", "inspect", image))[0]["RootFS"]["Layers"]


def versions(image, *modules):
    code = f"print(*(__import__(name).version for name in {modules}))"
    done = capture(image, ["python3", "-c", code])
    return done.stdout.split() or done.stderr


def test_the_candidate_is_the_baseline_plus_one_layer(prepare, base, index, wheel):
    for made in (("launcher", "1"), ("shared", "1"), ("subject", "2")):
        wheel(*made)
    wheel("subject", "1", needs=["shared"])
    run = ImageLookups()
    baseline = prepare(base, packages=["subject==1"], requires=["launcher"], resolved=run)
    wheel("shared", "2")
    wheel("launcher", "2")
    candidate = prepare(base, packages=["subject==2"], requires=["launcher"], resolved=run)
    assert versions(baseline.image, "subject", "shared", "launcher") == ["1", "1", "1"]
    assert versions(candidate.image, "subject", "shared", "launcher") == ["2", "1", "1"]
    assert layers(baseline.image.id)[:-1] == layers(base)
    assert layers(candidate.image.id)[:-1] == layers(baseline.image.id)
    assert "Added launcher" in baseline.notes[-1]
    assert prepare(base, packages=["subject==1"], requires=["launcher"], say=pytest.fail).image == baseline.image
    assert sh("podman", "image", "inspect", "--format={{.Config.User}}", baseline.image.id) == "65534"


def test_a_swap_keeps_the_common_payload_and_never_reaches_the_baseline(prepare, base, wheel, tmp_path):
    packages = [str(wheel("launcher", "1"))]
    baseline = prepare(base, packages=packages).image
    (tmp_path / "tree/opt").mkdir(parents=True)
    (tmp_path / "tree/opt/librccl.so.1").write_text("new")
    candidate = add_layer(baseline, tmp_path / "tree", say=print)
    assert layers(candidate.id)[:-1] == layers(baseline.id)
    assert versions(candidate, "launcher") == ["1"]
    rebuilt = prepare(base, packages=packages).image
    assert rebuilt == baseline
    assert capture(rebuilt, ["test", "-e", "/opt/librccl.so.1"]).returncode == 1
    wheel("launcher", "1", "version = 'rebuilt'")
    assert versions(prepare(base, packages=packages).image, "launcher") == ["rebuilt"]


def test_a_git_ref_becomes_a_commit(prepare, base, wheel, tmp_path):
    project = tmp_path / "project"
    git = partial(sh, "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost")
    project.mkdir()
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text(PROJECT)
    git("init", "-b", "main")
    entry = f"subject @ git+file://{project}@main"
    for name in ("first", "second"):
        made = wheel("subject", "1", f"version = '{name}'")
        made.rename(project / made.name)
        git("add", ".")
        git("commit", "-m", name)
        prepared = prepare(base, packages=[entry])
        assert versions(prepared.image, "subject") == [name]
        assert git("rev-parse", "HEAD") in prepared.notes[-1]
    assert versions(prepare(base, packages=["./project"]).image, "subject") == ["second"]
    assert git("status", "--short") == ""
    with pytest.raises(InputError, match="has no branch or tag 'absent'"):
        prepare(base, packages=[entry.replace("@main", "@absent")])


def test_tokens_and_tools_stay_out_of_the_image(prepare, base, index, wheel, monkeypatch):
    monkeypatch.setenv("WHEELS", "the-wheels-password")
    wheel("other", "1")
    url = f"http://me:${{WHEELS}}@{index}/{wheel('subject', '1').name}"
    prepared = prepare(base, packages=[f"subject @ {url}", "other"])
    assert versions(prepared.image, "subject", "other") == ["1", "1"]
    assert prepared.notes[-1].startswith("Not pinned: other.")
    script = "grep -rlE '(wheels|index)-password' /usr/local /etc /root; find /mnt /media -size +0 -type f"
    assert capture(prepared.image, ["sh", "-c", script]).stdout == ""
    details = sh("podman", "image", "inspect", prepared.image.id)
    assert "-password" not in f"{details} {prepared} {prepared.inherited}"
    with image_root(prepared.image) as root:
        assert list(root.glob("usr/local/lib/*/*/__pycache__/subject.*.pyc"))


def test_a_failed_install_leaves_nothing(prepare, base, index, tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WHEELS", "the-wheels-password")
    with pytest.raises(InputError, match=r"(?s)no image was made.*404") as raised:
        prepare(base, packages=[f"absent @ http://{index}/absent-1-py3-none-any.whl?t=${{WHEELS}}"])
    assert "-password" not in str(raised.value)
    assert {path.suffix for path in cache_folder("images").iterdir()} <= {"", ".hash"}
    assert not list(cache_folder("images").glob("making-*"))
    assert sh("podman", "ps", "--external", "--quiet", f"--filter=ancestor={base}") == ""


def test_build_push_and_pull_elsewhere(base, wheel, registry, tmp_path):
    note = "a \"b\" $PATH \\ 'c' $(id)"
    stack = {"image": base, "packages": [str(wheel("subject", "1"))], "tuning": "cpu", "secrets": ["HF_TOKEN"]}
    spec = {"workload": {"command": ["true"]}, "baseline": stack, "candidate": {"env": {"NOTE": note}}}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    build = partial(
        paceline_json, "stack", "build", "spec.yaml", "--arm=candidate", cwd=tmp_path, env={"HF_TOKEN": "hf_secret"}
    )
    code, planned = build("--dry-run", "--push", f"{registry}/built")
    assert (code, planned["image"], planned["env"]["NOTE"]) == (0, None, note)
    code, built = build("--push", f"{registry}/built")
    assert code == 0
    assert built["image"].startswith(f"{registry}/built:{built['id'][7:23]}@sha256:")
    assert build()[1]["id"] == built["id"]
    elsewhere = partial(sh, "podman", env=os.environ | podman_env(tmp_path / "store"))
    assert elsewhere("pull", "--quiet", "--tls-verify=false", built["image"]) == built["id"][7:]
    code = "import os, subject; print(os.environ['NOTE'], os.environ['MALLOC_ARENA_MAX'])"
    assert elsewhere("run", "--rm", "--network=host", built["id"], "python3", "-c", code) == f"{note} 1"
    assert "hf_secret" not in elsewhere("image", "inspect", built["id"])


def test_an_interrupted_build_leaves_nothing(base, tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/pyproject.toml").write_text(PROJECT)
    mark = f"{uuid.uuid4().int % 10**9}"
    (tmp_path / "slow/backend.py").write_text(f"import os; os.system('sleep 60.{mark}')")
    (tmp_path / "spec.yaml").write_text(
        f"workload: {{command: ['true']}}\nbaseline: {{image: {base}, packages: ./slow}}"
    )

    def sleeping():
        return f"60.{mark}" in sh("sh", "-c", "cat /proc/[0-9]*/cmdline 2>&1; true", errors="replace")

    with subprocess.Popen([sys.executable, "-m", "paceline", "stack", "build", "spec.yaml"], cwd=tmp_path) as build:
        while not sleeping():
            assert build.poll() is None
            time.sleep(0.2)
        build.terminate()
    assert build.returncode == 143
    assert sh("podman", "ps", "--external", "--quiet", f"--filter=ancestor={base}") == ""
    deadline = time.monotonic() + 20
    while sleeping():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_a_gate_records_the_image_that_ran(base, wheel, registry, tmp_path):
    stock = push(base, f"{registry}/stock:v1")
    (tmp_path / "train.py").write_text(TRAIN)
    spec = {
        "workload": {"command": ["python3", "train.py"]},
        "baseline": {"image": stock, "packages": [f"subject @ {wheel('subject', '1', 'seconds = 0.02')}"]},
        "candidate": {"packages": [f"subject @ {wheel('subject', '2', 'seconds = 0.06')}"]},
        "cluster": {"runtime": "podman"},
        "gate": {"tolerance": "20%"},
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    code, result = paceline_json("gate", "spec.yaml", "--out", "run", cwd=tmp_path)
    assert (code, result["verdict"]) == (1, "regression")
    arms = json.loads((tmp_path / "run/run.json").read_text())["stacks"]
    baseline, candidate = (arms[arm]["image"] for arm in ("baseline", "candidate"))
    assert layers(candidate["id"])[:-1] == layers(baseline["id"])
    assert baseline["digest"] is candidate["digest"] is None
    assert baseline["base_digest"] == candidate["base_digest"]
    assert baseline["base_digest"] in sh("podman", "image", "inspect", base)
    assert candidate["id"] in (tmp_path / "run/report.html").read_text()


def test_what_build_refuses(base, tmp_path):
    (tmp_path / "spec.yaml").write_text(f"workload: {{command: ['true']}}\nbaseline: {{image: {base}}}")
    for arguments, code, cause in [
        (["--set", "baseline.image=null"], 2, "has no image to build on"),
        (["--set", "cluster.runtime=apptainer"], 2, "built with Docker or Podman"),
        (["--push", "team/image"], 2, "must name its registry"),
        (["--push", f"127.0.0.1:{free_port()}/image"], 3, "The image is kept here"),
    ]:
        done = paceline("stack", "build", "spec.yaml", *arguments, cwd=tmp_path)
        assert (done.returncode, cause in done.stderr) == (code, True), done.stderr
