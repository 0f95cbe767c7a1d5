"""What cannot run in the tests: GPUs, Docker and enroot."""

import os
import resource
import subprocess
from pathlib import Path

import pytest

from paceline.containers import commands, container_command, pick_runtime
from paceline.containers.mounts import Mount, parse_mounts
from paceline.records.errors import InputError
from paceline.records.evidence import Gpu
from paceline.records.image import Image
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.images.resolve import file_pull_command

MI300X = [Gpu(vendor="rocm", name="MI300X", arch="gfx942")]
H100 = [Gpu(vendor="cuda", name="H100", arch="sm_90")]
RUNTIMES = ["docker", "podman", "apptainer", "enroot"]


def command(runtime, gpus=(), *, env=None, limits=None, argv=("train",), workdir="/job", **fields):
    image = Image(reference="r", runtime=runtime, id="sha256:ab", file="/images/r.file", **fields)
    return container_command(
        image,
        argv,
        env=env or {},
        secrets=["HF_TOKEN"],
        mounts=["/job", "/my data:/data:ro"],
        workdir=Path(workdir),
        gpus=gpus,
        name="rank-0",
        limits=limits or {},
    )


def test_docker_on_amd(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    monkeypatch.setattr(os, "getgid", lambda: 100)
    monkeypatch.setattr(os, "getgroups", lambda: [109])
    monkeypatch.setattr(commands.grp, "getgrall", list)
    monkeypatch.setattr(commands, "INFINIBAND", tmp_path)
    contained = command("docker", MI300X, env={"A": "b c"}, limits={"nofile": 2000000})
    assert contained.argv == [
        *("docker", "run", "--rm", "--name=rank-0", "--label=paceline", "--pull=never", "--entrypoint="),
        *("--no-healthcheck", "--log-driver=none", "--security-opt=label=disable"),
        *("--network=host", "--ipc=host", "--pid=host", "--uts=host", "--workdir=/job"),
        *("--ulimit=memlock=-1:-1", "--ulimit=nofile=2000000:2000000", "--ulimit=stack=67108864:67108864"),
        *("--user=1000:100", "--group-add=109", "--env=HOME=/tmp", "--env=USER=1000"),
        *("--device=/dev/kfd", "--device=/dev/dri", "--security-opt=seccomp=unconfined"),
        *(f"--device={tmp_path}", "--cap-add=IPC_LOCK"),
        "--mount=type=bind,source=/my data,destination=/data,readonly",
        "--mount=type=bind,source=/job,destination=/job",
        *("--env=HF_TOKEN", "--env=CUDA_VISIBLE_DEVICES", "--env=ROCR_VISIBLE_DEVICES"),
        *("--env=HIP_VISIBLE_DEVICES", "--env=GPU_DEVICE_ORDINAL", "--env=A=b c", "sha256:ab", "train"),
    ]
    assert contained.cleanup == ["docker", "rm", "--force", "rank-0"]
    assert "--user=0:0" in command("docker", rootless=True).argv


@pytest.mark.parametrize(
    ("runtime", "flag"),
    [
        ("docker", "--gpus=all"),
        ("podman", "--device=nvidia.com/gpu=all"),
        ("apptainer", "--nv"),
        ("enroot", "--env=NVIDIA_VISIBLE_DEVICES=all"),
    ],
)
def test_only_nvidia_nodes_ask_for_nvidia_devices(runtime, flag):
    assert flag in command(runtime, H100).argv
    assert flag not in command(runtime, MI300X).argv + command(runtime).argv
    assert "--device=/dev/kfd" not in command(runtime, H100).argv + command(runtime).argv


def test_apptainer_keeps_the_hosts_rocm_out_and_the_nvidia_driver_in():
    assert "--rocm" not in command("apptainer", MI300X).argv
    script = command("apptainer", H100, env={"LD_LIBRARY_PATH": "/x"}, workdir="/").argv[-3]
    seen = subprocess.check_output(["sh", "-c", script, "sh", "printenv", "LD_LIBRARY_PATH"], text=True)
    assert seen == "/x:/.singularity.d/libs\n"


def test_podman_asks_for_no_more_than_the_user_may_have(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (0, -1 if kind == resource.RLIMIT_STACK else 500))
    limits = {flag.removeprefix("--ulimit=") for flag in command("podman", H100).argv if "ulimit" in flag}
    assert limits == {"memlock=500:500", "nofile=500:500", "nproc=500:500", "stack=67108864:67108864"}


def test_enroot_gets_a_layer_as_mounts_and_links(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/librccl.so.1").write_text("new")
    (tmp_path / "lib/libamd_smi.so.27").symlink_to("libamd_smi.so.26")
    argv = command("enroot", overlays=(str(tmp_path),)).argv
    assert Path(argv.pop(3).removeprefix("--rc=")).read_text().endswith('exec "$@"\n')
    assert argv == [
        *("enroot", "start", "--rw"),
        f"--mount={tmp_path}/lib/librccl.so.1:/lib/librccl.so.1:none:x-create=auto,rbind,ro",
        "--mount=/my\\040data:/data:none:x-create=auto,rbind,ro",
        "--mount=/job:/job:none:x-create=auto,rbind,rw",
        *("--env=HF_TOKEN", "--env=NVIDIA_VISIBLE_DEVICES=void", "--", "/images/r.file", "/bin/sh", "-c"),
        "mkdir -p /lib && ln -sfn libamd_smi.so.26 /lib/libamd_smi.so.27 && "
        '{ [ -n "$HF_TOKEN" ] || unset HF_TOKEN; } && cd /job && exec "$@"',
        *("sh", "train"),
    ]


def test_enroot_imports_by_digest():
    argv = file_pull_command(parse_reference("rocm/jax-training:v1"), "sha256:ab", "enroot", Path("/c/a.sqsh"))
    assert argv == [
        "enroot",
        "import",
        "--output=/c/a.sqsh",
        "docker://registry-1.docker.io#rocm/jax-training:sha256:ab",
    ]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_secrets_pass_by_name(runtime, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_never_seen")
    text = repr(command(runtime, H100))
    assert "HF_TOKEN" in text
    assert "hf_never_seen" not in text


@pytest.mark.parametrize(
    ("text", "source", "target", "read_only"),
    [
        ("/data/", "/data", "/data", False),
        ("/data:ro", "/data", "/data", True),
        ("/data:/d:rw", "/data", "/d", False),
        ("../data:/d:ro", "/spec/data", "/d", True),
        ("/runs/12:30", "/runs/12:30", "/runs/12:30", False),
    ],
)
def test_mounts_as_typed(text, source, target, read_only):
    assert parse_mounts([text], Path("/spec/folder")) == [Mount(Path(source), Path(target), read_only)]


def test_auto_passes_over_a_client_without_an_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, body in {"docker": "echo; echo Cannot connect to the Docker daemon >&2", "enroot": "echo 4"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / name).chmod(0o755)
    assert pick_runtime("auto") == "enroot"
    with pytest.raises(InputError, match="docker: Cannot connect to the Docker daemon"):
        pick_runtime("docker")
    with pytest.raises(InputError, match="podman: not installed"):
        pick_runtime("podman")
