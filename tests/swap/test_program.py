"""Swaps of a library outside any environment, however the program finds it."""

import shutil
import subprocess
import venv

import pytest
from libraries import PROGRAM, Swapped, artifact, cc, contents, rccl, search, smi, write

from paceline.records.errors import PacelineError
from paceline.stacks.swap.loader import Loader
from paceline.stacks.swap.trees import LocalTree

pytestmark = pytest.mark.full

OLD = {"version": 1, "smi": 26, "kernels": "old"}
NEW = {"version": 2, "smi": 26, "kernels": "new"}


@pytest.fixture
def old(tmp_path):
    uses = smi(tmp_path / "opt/core", 26)
    file = rccl(tmp_path / "opt/rocm/lib/librccl.so.1.0", 1, search("RUNPATH", "$ORIGIN/../../core"), uses=uses)
    file.with_name("librccl.so.1").symlink_to(file.name)
    write(tmp_path / "opt/rocm/.kpack/rccl_lib_gfx950.kpack", "old")
    return file


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    return {"python": tmp_path / "env/bin/python"}


@pytest.mark.parametrize("wrapper", [[], ["env", "A=1"]])
@pytest.mark.parametrize("way", ["RPATH", "RUNPATH", "LD_LIBRARY_PATH"])
def test_a_plain_program(tmp_path, old, way, wrapper):
    by_variable = way == "LD_LIBRARY_PATH"
    flags = [] if by_variable else [search(way, "$ORIGIN/../opt/rocm/lib")]
    cc(tmp_path / "work/perf", PROGRAM, old, *flags)
    before = contents(tmp_path / "opt")
    baseline = {"env": {way: "../opt/rocm/lib"} if by_variable else {}}
    new = artifact(tmp_path / "build", smi_major=27)
    arms = Swapped(tmp_path / "work", [new], command=[*wrapper, "./perf"], baseline=baseline)
    assert (arms.run("baseline"), arms.run("candidate")) == (OLD, NEW)
    assert contents(tmp_path / "opt") == before


def test_a_program_that_a_script_starts(tmp_path, old, python):
    cc(tmp_path / "perf", PROGRAM, old, search("RPATH", old.parent))
    write(tmp_path / "run.sh", "./perf")
    arms = Swapped(tmp_path, [artifact(tmp_path / "build")], command=["sh", "run.sh"], baseline=python)
    assert (arms.run("baseline"), arms.run("candidate")) == (OLD, NEW)


@pytest.mark.parametrize("asked", ["{}/librccl.so.1", "{}/librccl.so.1.0", "../opt/rocm/lib/librccl.so.1"])
def test_python_that_loads_a_path_maps_only_the_new_build(tmp_path, old, python, asked):
    code = (
        "import ctypes, sys; version = ctypes.CDLL(sys.argv[1]).version(); "
        "print([version, len({line.split()[-1] for line in open('/proc/self/maps') if 'librccl' in line})])"
    )
    command = ["python", "-c", code, asked.format(old.parent)]
    arms = Swapped(tmp_path / "work", [artifact(tmp_path / "build")], command=command, baseline=python)
    assert (arms.run("baseline"), arms.run("candidate")) == ([1, 1], [2, 1])


def test_a_library_in_the_system_cache(tmp_path, python):
    known = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=True).stdout
    zlib = next(line.split()[-1] for line in known.splitlines() if line.split()[0] == "libz.so.1")
    assert zlib in Loader(LocalTree(), {}, "/")._cache["libz.so.1"]
    source = '#include <stdio.h>\nchar *zlibVersion(void); int main(void) { printf("%d", *zlibVersion()); }'
    cc(tmp_path / "perf", source, zlib)
    script = write(tmp_path / "map", "ZLIB_1.2.0 { global: other; };")
    more = 'char *zlibVersion(void) { return "9"; }'
    new = rccl(tmp_path / "build/libz.so", 2, f"-Wl,--version-script={script}", soname="libz.so.1", more=more)
    arms = Swapped(tmp_path, [new], command=["./perf"], baseline=python)
    assert (arms.run("baseline"), arms.run("candidate")) == (ord("1"), ord("9"))


def test_a_missing_compiler_is_named(tmp_path, old, monkeypatch):
    cc(tmp_path / "perf", PROGRAM, old, search("RPATH", old.parent))
    new = artifact(tmp_path / "build")
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert not shutil.which("cc")
    with pytest.raises(PacelineError, match="takes a C compiler"):
        Swapped(tmp_path, [new], command=["./perf"])
