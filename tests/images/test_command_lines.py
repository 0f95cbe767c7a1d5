"""What cannot run in the tests: GPUs, Docker and enroot."""

import os
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from paceline.agent import container_host
from paceline.agent.scripts.image_store import content_of
from paceline.containers import container_command, pick_runtime
from paceline.containers.host import ASSUMED_HOST, this_host
from paceline.containers.mounts import Mount, parse_mounts
from paceline.launch.preflight import images
from paceline.records.errors import InputError
from paceline.records.evidence import Gpu
from paceline.records.image import Image
from paceline.spec.load import load_spec
from paceline.stacks.images.reference import parse_reference
from paceline.stacks.images.resolve import file_pull_command

MI300X = [Gpu(vendor="rocm", name="MI300X", arch="gfx942")]
H100 = [Gpu(vendor="cuda", name="H100", arch="sm_90")]
RUNTIMES = ["docker", "podman", "apptainer", "enroot"]


def command(
    runtime, gpus=(), *, env=None, limits=None, argv=("train",), workdir="/job", host=ASSUMED_HOST, options=(), **fields
):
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
        host=host,
        options=options,
    )


def ulimits(contained):
    return {flag.removeprefix("--ulimit=") for flag in contained.argv if "ulimit" in flag}


def test_docker_on_amd():
    host = replace(ASSUMED_HOST, user=7, group=8, groups=[9], device_groups=[993], image_ids={"sha256:ab": "sha256:cd"})
    contained = command("docker", MI300X, env={"A": "b c"}, limits={"nofile": 2000000}, host=host, options=["--init"])
    assert contained.argv == [
        *("docker", "run", "--no-healthcheck", "--log-driver=none", "--security-opt=label=disable"),
        *("--ulimit=memlock=-1:-1", "--ulimit=nofile=2000000:2000000", "--ulimit=stack=67108864:67108864"),
        *("--user=7:8", "--group-add=9", "--group-add=993", "--env=HOME=/tmp", "--env=USER=7"),
        *("--device=/dev/kfd", "--device=/dev/dri", "--security-opt=seccomp=unconfined"),
        *("--device=/dev/infiniband", "--cap-add=IPC_LOCK", "--init"),
        *("--label=paceline", "--rm", "--name=rank-0", "--pull=never", "--entrypoint="),
        *("--network=host", "--ipc=host", "--pid=host", "--uts=host", "--workdir=/job"),
        "--mount=type=bind,source=/my data,destination=/data,readonly",
        "--mount=type=bind,source=/job,destination=/job",
        *("--env=HF_TOKEN", "--env=CUDA_VISIBLE_DEVICES", "--env=ROCR_VISIBLE_DEVICES"),
        *("--env=HIP_VISIBLE_DEVICES", "--env=GPU_DEVICE_ORDINAL", "--env=A=b c", "sha256:cd", "train"),
    ]
    assert contained.cleanup == ["docker", "rm", "--force", "--volumes", "rank-0"]


def test_rootless_docker_is_the_nodes_property_and_keeps_to_its_engines_limits():
    host = replace(ASSUMED_HOST, docker_limits={"memlock": 8 << 20})
    rootless = command("docker", H100, host=replace(host, rootless=True))
    assert "--user=0:0" in rootless.argv
    assert "memlock=8388608:8388608" in ulimits(rootless)
    as_root = command("docker", H100, host=host, rootless=True)
    assert "--user=1000:1000" in as_root.argv
    assert "memlock=-1:-1" in ulimits(as_root)
    assert "--user=0:0" in command("docker", host=None, rootless=True).argv


def test_a_node_reports_its_own_devices_limits_and_variables(tmp_path, monkeypatch):
    for name in ("infiniband/uverbs0", "kfd", "gdrdrv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(os.devnull)
    (tmp_path / "nvidia-caps-imex-channels").mkdir()
    monkeypatch.setattr(container_host, "_DEVICES", tmp_path)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("APPTAINERENV_X", "1")
    with subprocess.Popen(["sh", "-c", "ulimit -l 8; echo; read _"], stdin=-1, stdout=-1) as engine:
        engine.stdout.readline()
        (tmp_path / "docker.pid").write_text(str(engine.pid))
        host = this_host()
    assert host.docker_limits["memlock"] == 8192 != host.limits["memlock"]
    assert host.network_devices == [f"{tmp_path}/infiniband", f"{tmp_path}/gdrdrv"]
    assert host.driver_devices == {"rocm": f"{tmp_path}/kfd"}
    assert "APPTAINERENV_X" in command("apptainer", host=host).env
    assert "APPTAINERENV_X" not in command("apptainer").env
    monkeypatch.setenv("XDG_RUNTIME_DIR", f"{tmp_path}/of-the-login-node")
    assert command("enroot", host=this_host()).env["XDG_RUNTIME_DIR"].startswith("/tmp/")
    assert "XDG_RUNTIME_DIR" not in os.environ


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_sites_options_come_before_the_image(runtime):
    argv = command(runtime, options=["--own=1"]).argv
    assert argv.index("--own=1") < argv.index("sha256:ab" if runtime in ("docker", "podman") else "/images/r.file")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--init --name=mine", "--name is Paceline's"),
        ("--rm=false", "--rm is Paceline's"),
        ("--detach", "--detach is Paceline's"),
        ("--root=/other/store", "Clean-up must find"),
        ("-d", "word 1 is not a long option"),
        ("--device /dev/gdrdrv", "word 2 is not a long option"),
        ("--env=X=hunter2-hunter2", "or its 'secrets'"),
        ("--annotation=HF_TOKEN=hunter2-hunter2", "passes a secret"),
        ("--mount=type=volume,volume-opt=o=password=hunter2-hunter2", "passes a secret"),
    ],
)
def test_options_can_neither_break_cleanup_nor_carry_a_secret(options, cause):
    def load(text):
        return load_spec({"workload": {"command": ["true"]}, "cluster": {"container_options": text}}, ()).spec

    assert load("--root --volume=/a:/b").cluster.container_options == ("--root", "--volume=/a:/b")
    with pytest.raises(InputError, match=cause) as raised:
        load(options)
    assert "hunter2" not in str(raised.value)


def test_the_trial_container_tells_what_a_rank_would_lack(tmp_path):
    def amiss(*arguments):
        said = subprocess.check_output(["sh", "-c", images._TRIAL, "sh", *arguments], cwd=tmp_path, text=True)
        return {line.removeprefix("amiss:") for line in said.split()}

    assert amiss("socket", "net:[1]", "absent-device") == images._AMISS.keys()
    os.mknod(tmp_path / "socket", stat.S_IFSOCK)
    assert amiss("socket", this_host().network, os.devnull) == amiss("socket", "", "") == set()


def test_an_images_content_is_the_same_in_every_store():
    podman = {"Id": "aa", "Architecture": "amd64", "RootFS": {"Layers": ["x", "y"]}, "Config": {"Env": ["A=1"]}}
    docker = podman | {"Id": "sha256:bb", "Config": {"Env": ["A=1"], "User": "", "Cmd": None, "Hostname": ""}}
    others = [podman | {"Config": {"Env": ["A=2"]}}, podman | {"RootFS": {"Layers": ["x"]}}]
    assert content_of(docker) == content_of(podman) not in map(content_of, others)


@pytest.mark.parametrize(("runtime", "assumed"), [("auto", "docker"), ("enroot", "enroot")])
def test_a_dry_run_assumes_a_runtime_where_there_is_none(prepare, tmp_path, monkeypatch, runtime, assumed):
    monkeypatch.setenv("PATH", str(tmp_path))
    keys = {"runtime": runtime, "mounts": ["/only/on/the/hosts"], "shares_files": False}
    prepared = prepare("registry.invalid/jax:1", packages=["six==1.17.0"], dry_run=True, **keys)
    assert (prepared.image.runtime, prepared.image.present) == (assumed, False)
    assert f"This assumes {assumed}" in prepared.notes[0]
    with pytest.raises(InputError, match="needs a container runtime"):
        prepare("registry.invalid/jax:1", **keys)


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


def test_podman_asks_for_no_more_than_the_user_may_have():
    host = replace(ASSUMED_HOST, engine="podman", limits={"memlock": 500, "nofile": 500, "nproc": 500, "stack": -1})
    contained = command("docker", H100, host=host)
    assert contained.argv[0] == contained.cleanup[0] == "podman"
    assert ulimits(contained) == {"memlock=500:500", "nofile=500:500", "nproc=500:500", "stack=67108864:67108864"}


def test_without_squashfuse_enroot_unpacks_once_and_starts_read_only(tmp_path):
    (tmp_path / "enroot").write_text(
        '#!/bin/sh\necho "$1" >> calls\ncase "$*" in *" test -e "*) test -e mark;; *--rw*) touch mark;; esac'
    )
    (tmp_path / "enroot").chmod(0o755)
    contained = command("enroot", host=replace(ASSUMED_HOST, mounts_squashfs=False))
    for _ in range(2):
        subprocess.run(contained.unpack, cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.defpath}"}, check=True)
    assert (tmp_path / "calls").read_text().split() == ["start", "create", "start", "start"]
    assert contained.argv[contained.argv.index("--") + 1] in contained.unpack
    assert {"--rw", "/images/r.file"}.isdisjoint(contained.argv)
    assert not command("enroot").unpack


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
