"""Swaps in real images, under Podman and Apptainer."""

import json

import libraries as parts
import pytest
from containers import base_image, derive, podman, sh  # noqa: F401
from libraries import DEVEL, RUNNING, Swapped, artifact, cc, gate, library, rccl, training

from paceline.containers import capture
from paceline.records.errors import InputError

pytestmark = pytest.mark.full

SITE = "usr/local/lib/python3.11/dist-packages"
NEW = {"version": 2, "smi": 26, "kernels": "new"}


@pytest.fixture(scope="module")
def image(base_image, tmp_path_factory):  # noqa: F811
    """ROCm's wheels, and a system copy that /opt/rocm and ld.so.cache lead to."""
    root = tmp_path_factory.mktemp("root")
    parts.rocm_wheels(root / SITE)
    uses = parts.smi(root / "opt/rocm-7/lib", 26)
    system = rccl(root / "opt/rocm-7/lib/librccl.so.1.0", 1, uses=uses)
    (root / "opt/rocm").symlink_to("/opt/rocm-7")
    (root / "opt/rocm-7/.kpack").symlink_to(f"/{SITE}/_rocm_sdk_libraries/.kpack")
    parts.write(root / "etc/ld.so.conf.d/rocm.conf", "/opt/rocm/lib\n")
    cc(root / "usr/bin/perf", parts.PROGRAM, system, f"-Wl,-rpath-link,{uses.parent}")
    name = derive("localhost/paceline-test-rocm:1", "COPY . /", "RUN ldconfig", context=root)
    yield name
    sh("podman", "untag", name)


@pytest.fixture(scope="module")
def slower(tmp_path_factory):
    return artifact(tmp_path_factory.mktemp("slower") / "build", smi_major=27, step_ms=25)


def swapped(folder, image, file):
    return Swapped(folder, [file], baseline={"image": image}, cluster={"runtime": "podman"})


def layers(stack):
    return json.loads(sh("podman", "image", "inspect", stack.image.id))[0]["RootFS"]["Layers"]


def test_the_candidate_is_the_baselines_layers_and_one_with_every_copy(tmp_path, image, slower):
    arms = swapped(tmp_path, image, slower)
    assert layers(arms.candidate)[:-1] == layers(arms.baseline)
    copies = {copy.path for copy in arms.candidate.swaps[0].copies}
    assert copies == {f"/{SITE}/{RUNNING}", f"/{SITE}/{DEVEL}", "/opt/rocm-7/lib/librccl.so.1.0"}
    assert len(arms.candidate.swaps[0].bridges[0].folders) == 3
    # The program finds libamd_smi only through ld.so.cache, which knows no new link.
    for command in (["python3", "-c", parts.REPORT], ["perf"]):
        assert json.loads(capture(arms.candidate.image, command, env={}).stdout) == NEW
        assert json.loads(capture(arms.baseline.image, command, env={}).stdout)["version"] == 1
    assert swapped(tmp_path, image, slower).candidate.image == arms.candidate.image


def test_new_breakage_leaves_no_image(tmp_path, image):
    new = artifact(tmp_path / "build", library(tmp_path / "host/libonly_here.so.1", "libonly_here.so.1"))
    with pytest.raises(InputError, match=r"needs libonly_here\.so\.1"):
        Swapped(tmp_path, [new], baseline={"image": image}, cluster={"runtime": "podman"}, said=(said := []))
    assert not [line for line in said if "layer" in line]


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_a_slower_library_is_a_regression(tmp_path, image, slower, runtime):
    if runtime == "apptainer":
        sh("podman", "save", "-o", tmp_path / "image.tar", image)
        sh("apptainer", "build", image := tmp_path / "image.sif", f"docker-archive:{tmp_path}/image.tar")
    options = {"baseline": {"image": image}, "cluster": {"runtime": runtime, "nodes": 2}}
    code, result = gate(tmp_path, [slower], command=training(), **options)
    assert (code, result["ratio"]) == (1, pytest.approx(0.8)), result["reasons"]
    assert "on 2/2 nodes; baseline" in str(result)
