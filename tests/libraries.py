"""Small real libraries, laid out like the ROCm wheels, and programs that load them."""

import hashlib
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

from support import paceline_json

from paceline.spec.load import load_spec
from paceline.stacks.prepare import prepare_stacks
from paceline.stacks.settings import environment, resolve_settings

SITE = f"lib/python3.{sys.version_info.minor}/site-packages"
RPATH = "$ORIGIN:$ORIGIN/../../_rocm_sdk_core/lib"
EMPTY_ENTRIES = ":::"
RUNNING = "_rocm_sdk_libraries/lib/librccl.so.1"
DEVEL = "_rocm_sdk_devel/lib/librccl.so.1.0"

RCCL = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int smi_version(void);
int version(void) { return VERSION; }
int step_ms(void) { return STEP_MS; }
int smi(void) { return SMI; }
const char *kernels(void) {
    static char text[64], path[4096];
    Dl_info self;
    dladdr(text, &self);
    strcpy(path, self.dli_fname);
    strcpy(strrchr(path, '/'), "/../.kpack/rccl_lib_gfx950.kpack");
    FILE *file = fopen(path, "r");
    return file ? fgets(text, sizeof text, file) : "none";
}
"""

# Like the real package, it loads each library by its absolute path.
ROCM_SDK = """
import ctypes, json, pathlib
def load(copy="_rocm_sdk_libraries/lib/librccl.so.1", preload=()):
    *_, rccl = [ctypes.CDLL(str(pathlib.Path(__file__).parent / path)) for path in (*preload, copy)]
    rccl.kernels.restype = ctypes.c_char_p
    return rccl
def report(*args):
    rccl = load(*args)
    print(json.dumps({"version": rccl.version(), "smi": rccl.smi(), "kernels": rccl.kernels().decode()}))
"""
REPORT = "import rocm_sdk; rocm_sdk.report()"

PROGRAM = r"""
#include <stdio.h>
#include <unistd.h>
int version(void), smi(void), step_ms(void);
const char *kernels(void);
int main(int count, char **words) {
    for (int step = 0; count > 1 && step < 30; step++) {
        usleep(20000);
        printf("completed step: %d, seconds: %.3f, TFLOP/s/device: 1.0, Tokens/s/device: %.1f, "
               "total_weights: 1000, loss: %.3f\n", step, step_ms() / 10., 1e4 / step_ms(), 9 - step / 10.);
        fflush(stdout);
    }
    printf("{\"version\": %d, \"smi\": %d, \"kernels\": \"%s\"}\n", version(), smi(), kernels());
}
"""


def cc(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-x", "c", "-", "-x", "none", "-o", path, "-Wl,--build-id,--no-as-needed", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def search(tag, text):
    return f"-Wl,--{'disable' if tag == 'RPATH' else 'enable'}-new-dtags,-rpath,{text}"


def library(path, soname, source="", *flags):
    return cc(path, source, "-shared", "-fPIC", f"-Wl,-soname,{soname}", *flags)


def smi(folder, major):
    soname = f"libamd_smi.so.{major}"
    file = library(folder / f"{soname}.2.0", soname, f"int smi_version(void) {{ return {major}; }}")
    (folder / soname).symlink_to(file.name)
    return file


def rccl(path, version, *flags, uses=None, step_ms=20, soname="librccl.so.1", more=""):
    values = [f"-DVERSION={version}", f"-DSTEP_MS={step_ms}", f"-DSMI={'smi_version()' if uses else 0}"]
    return library(path, soname, RCCL + more, *values, *flags, *([uses] if uses else []))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def rocm_wheels(site, *flags):
    old_smi = smi(site / "_rocm_sdk_core/lib", 26)
    smi(site / "_rocm_sdk_devel/lib", 26)
    rccl(site / RUNNING, 1, search("RPATH", RPATH), *flags, uses=old_smi)
    rccl(site / DEVEL, 1, search("RUNPATH", "x"), *flags, uses=old_smi)
    patchelf("--set-rpath", EMPTY_ENTRIES, site / DEVEL)
    (site / DEVEL).with_name("librccl.so.1").symlink_to("librccl.so.1.0")
    write(site / "_rocm_sdk_libraries/.kpack/rccl_lib_gfx950.kpack", "old")
    write(site / "_rocm_sdk_libraries/.kpack/blas_lib_gfx950.kpack", "old")
    write(site / "rocm_sdk.py", ROCM_SDK)


def rocm_environment(folder, *flags):
    venv.create(folder, symlinks=True)
    rocm_wheels(folder / SITE, *flags)
    script = write(folder / "bin/report", f"#!{folder}/bin/python\n{REPORT}\n")
    script.chmod(0o755)
    return folder


def artifact(folder, *flags, version=2, smi_major=26, **options):
    """As RCCL's build leaves it, with a search path that fits only the build machine."""
    uses = smi(folder.with_name(f"{folder.name}-sdk"), smi_major)
    write(folder / ".kpack/rccl_lib_gfx950.kpack", "new")
    file = rccl(folder / "lib/librccl.so.1.0", version, search("RUNPATH", uses.parent), *flags, uses=uses, **options)
    file.with_name("librccl.so").symlink_to(file.name)
    return file


def patchelf(*words):
    subprocess.run([Path(sys.executable).with_name("patchelf"), *words], check=True)


def dynamic_section(path):
    return subprocess.run(["readelf", "-d", path], capture_output=True, text=True, check=True).stdout


def contents(folder):
    """All that could be changed under a folder."""
    return {
        path: path.readlink()
        if path.is_symlink()
        else (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mode)
        for path in folder.rglob("*")
        if (path.is_symlink() or path.is_file()) and "__pycache__" not in path.parts
    }


def spec_file(folder, libraries, *, command=("python", "-c", REPORT), baseline=None, **sections):
    spec = {
        "workload": {"command": list(command)},
        "baseline": baseline or {},
        "candidate": {"libraries": libraries},
    }
    return write(folder / "spec.yaml", json.dumps(spec | sections, default=str))


class Swapped:
    """Both arms, prepared as a gate prepares them."""

    def __init__(self, folder, libraries, *, dry_run=False, said=None, **options):
        self.spec = load_spec(spec_file(folder, libraries, **options)).spec
        arms = ["baseline", "candidate"]
        say = print if said is None else said.append
        self.stacks = prepare_stacks(self.spec, arms, requires=(), say=say, dry_run=dry_run)
        self.baseline, self.candidate = self.stacks.values()

    @property
    def site(self):
        return Path(self.candidate.python).parents[1] / SITE

    def run(self, arm, *command):
        spec = self.spec
        stack = resolve_settings(spec.stack(arm), spec.workload, self.stacks[arm], (), folder=spec.folder)
        env = {name: value for name, value in (os.environ | environment(stack)).items() if value is not None}
        done = subprocess.run(command or spec.workload.command, env=env, cwd=spec.folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)


def training(load="rccl = rocm_sdk.load()", step_ms="rccl.step_ms()"):
    """A simulated training, which logs as MaxText does that its steps took 100 times what the library says.

    Claims that far exceed the clock are judged as they are, so the ratio does not depend on the machine's load.
    """
    code = f"""
import ctypes, os, time
{"import rocm_sdk" if "rocm_sdk" in load else ""}
{load}
for step in range(30):
    time.sleep(0.02)
    seconds = {step_ms} / 10
    print(f"completed step: {{step}}, seconds: {{seconds}}, TFLOP/s/device: 1.0, "
          f"Tokens/s/device: {{1e3 / seconds}}, total_weights: 1000, loss: {{9 - step / 10}}", flush=True)
"""
    return ["python3", "-c", code]


def gate(folder, libraries, *arguments, **options):
    """The exit code and result of a whole gate, in which one pair decides."""
    spec = spec_file(folder, libraries, gate={"launch_noise": "0.5%"}, **options)
    return paceline_json("gate", spec, "--out", folder / "run", *arguments, cwd=folder)
