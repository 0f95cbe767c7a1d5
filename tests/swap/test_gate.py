"""Whole gates, with no container."""

import hashlib
import shutil
import venv
import zipfile
from pathlib import Path

import libraries as parts
import pytest
from libraries import RUNNING, SITE, artifact, cc, gate, rccl, search, spec_file, training
from support import paceline

from paceline.stacks.swap.elf import read_elf

pytestmark = pytest.mark.full

NCCL_WHEELS = Path("/opt/nccl-wheels")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return parts.rocm_environment(tmp_path_factory.mktemp("rocm") / "env")


@pytest.fixture(scope="module")
def slower(tmp_path_factory):
    return artifact(tmp_path_factory.mktemp("slower") / "build", smi_major=27, step_ms=25)


def short_id(path):
    return read_elf(path).build_id[:4]


def test_a_slower_library_is_a_regression_proven_on_every_node(tmp_path, env, slower):
    library = {"source": slower, "commit": "1b64803", "ci_run": "4711"}
    options = {"baseline": {"python": env / "bin/python"}, "cluster": {"nodes": 4}}
    code, result = gate(tmp_path, [library], command=training(), **options)
    assert (code, result["verdict"], result["ratio"]) == (1, "regression", pytest.approx(0.8))
    proof = f"librccl.so.1: candidate {short_id(slower)} on 4/4 nodes; baseline {short_id(env / SITE / RUNNING)}"
    facts = [proof, "ABI risk", hashlib.sha256(slower.read_bytes()).hexdigest(), "commit 1b64803", "CI run 4711"]
    page = (tmp_path / "run/report.html").read_text()
    assert all(fact in str(result) and fact in page for fact in facts)


def test_libraries_without_a_build_id_are_proven_by_hash(tmp_path):
    env = parts.rocm_environment(tmp_path / "env", "-Wl,--build-id=none")
    new = artifact(tmp_path / "build", "-Wl,--build-id=none")
    assert read_elf(new).build_id is None
    code, result = gate(tmp_path, [new], command=training(), baseline={"python": env / "bin/python"})
    assert (code, result["verdict"]) == (0, "pass")


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        ("pass", "never loaded librccl.so.1"),
        ("os.environ['RANK'] == '1' or rocm_sdk.load()", "(rank 1)."),
        ("rocm_sdk.load(), ctypes.CDLL(os.path.abspath('old/librccl.so.1'))", "beside the old copy"),
    ],
)
def test_a_swap_that_did_not_take_is_invalid(tmp_path, env, slower, load, reason):
    rccl(tmp_path / "old/librccl.so.1", 1)
    options = {"baseline": {"python": env / "bin/python"}, "cluster": {"nodes": 2}}
    code, result = gate(tmp_path, [slower], command=training(load, "20"), **options)
    assert (code, result["verdict"]) == (3, "invalid")
    assert reason in " ".join(result["reasons"])


def test_a_library_compared_with_itself_is_invalid(tmp_path, env):
    same = shutil.copy(env / SITE / RUNNING, tmp_path)
    code, result = gate(tmp_path, [same], command=training(), baseline={"python": env / "bin/python"})
    assert (code, result["verdict"]) == (3, "invalid")
    assert "Both arms loaded the same librccl.so.1" in " ".join(result["reasons"])
    assert not list(tmp_path.glob("run/launches/*")) and (tmp_path / "run/junit.xml").is_file()


def test_a_plain_program(tmp_path, env, slower):
    shutil.copytree(env / SITE, tmp_path / "opt", symlinks=True)
    cc(tmp_path / "perf", parts.PROGRAM, old := tmp_path / "opt" / RUNNING, search("RPATH", old.parent))
    code, result = gate(tmp_path, [slower], command=["./perf", "train"])
    assert (code, result["ratio"]) == (1, pytest.approx(0.8))
    assert f"candidate {short_id(slower)} on 1/1 nodes; baseline {short_id(old)}" in str(result)


def test_the_command_line_prints_the_plan_and_refuses_bad_input(tmp_path, env, slower):
    spec = spec_file(tmp_path, [slower], command=training(), baseline={"python": env / "bin/python"})
    planned = paceline("gate", spec, "--dry-run", cwd=tmp_path)
    assert planned.returncode == 0
    assert "bridges libamd_smi.so.27 to libamd_smi.so.26" in planned.stdout
    refused = paceline("gate", spec, "--set", "candidate.libraries=[spec.yaml]", cwd=tmp_path)
    assert refused.returncode == 2
    assert "is not an ELF file" in " ".join(refused.stderr.split())


def test_two_real_nccl_releases(tmp_path):
    [old], [new] = (NCCL_WHEELS.glob(f"*-{release}-*.whl") for release in ("2.21.5", "2.27.7"))
    venv.create(tmp_path / "env", symlinks=True)
    with zipfile.ZipFile(old) as wheel:
        wheel.extractall(tmp_path / "env" / SITE)
    load = (
        "import nvidia.nccl; nccl = ctypes.CDLL(nvidia.nccl.__path__[0] + '/lib/libnccl.so.2'); "
        "nccl.ncclGetVersion(ctypes.byref(version := ctypes.c_int())); print('ncclGetVersion', version.value)"
    )
    baseline = {"python": tmp_path / "env/bin/python"}
    code, result = gate(tmp_path, [new], command=training(load, "20"), baseline=baseline)
    assert (code, result["verdict"]) == (0, "pass")
    assert "libnccl.so.2: candidate" in str(result)
    for arm, version in (("baseline", 22105), ("candidate", 22707)):
        logs = [log.read_text() for log in tmp_path.glob(f"run/launches/*{arm}*/*.log")]
        assert logs and all(f"ncclGetVersion {version}" in log for log in logs)
