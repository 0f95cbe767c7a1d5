"""The host command that runs a program in an image.

In every runtime the program shares the host's network, process IDs and /dev/shm, and acts as the user.
"""

import grp
import os
import re
import resource
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paceline.containers.mounts import Mount, parse_mounts
from paceline.records.evidence import Gpu
from paceline.records.image import Image

LABEL = "paceline"
INFINIBAND = Path("/dev/infiniband")
# Slurm sets these on the node, so only their names are known here.
GPU_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# RDMA pins memory, and a large job that runs out of files stalls without a word. -1 is no limit.
GPU_LIMITS = {"memlock": -1, "nofile": 1048576, "stack": 64 << 20}

_PASS_CLEANENV = re.compile(r"(APPTAINER|SINGULARITY)ENV_.*|(?i:(https?|ftp|all|no)_proxy)")


@dataclass(frozen=True)
class ContainerCommand:
    argv: list[str]
    # Laid over the agent's environment for the host command. None unsets.
    env: dict[str, str | None] = field(default_factory=dict)
    # Always run afterwards: killing an engine's client leaves its container running.
    cleanup: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Request:
    image: Image
    argv: Sequence[str]
    env: Mapping[str, str | None]
    # Variables that keep the value they have on the node.
    passed: Sequence[str]
    mounts: Sequence[Mount]
    workdir: Path
    vendor: str | None
    name: str
    limits: Mapping[str, int]


def container_command(
    image: Image,
    argv: Sequence[str],
    *,
    env: Mapping[str, str | None],
    secrets: Sequence[str],
    mounts: Sequence[str],
    workdir: Path,
    gpus: Sequence[Gpu],
    name: str,
    limits: Mapping[str, int],
    folder: Path | None = None,
) -> ContainerCommand:
    """Wrap a command to run in an image, with `env` over the image's. Apptainer and enroot inherit their limits.

    Relative mounts start at `folder`, which by default is `workdir`.
    """
    passed = [key for key in (*secrets, *(GPU_VISIBILITY if gpus else ())) if key not in env]
    vendor = gpus[0].vendor if gpus else None
    limits = (GPU_LIMITS if gpus else {}) | dict(limits)
    request = _Request(image, argv, env, passed, parse_mounts(mounts, folder or workdir), workdir, vendor, name, limits)
    return {"apptainer": _apptainer, "enroot": _enroot}.get(image.runtime, _engine)(request)


def _engine(request: _Request) -> ContainerCommand:
    runtime = request.image.runtime
    unset = {key: value for key, value in request.env.items() if value is None}
    argv = [
        *(runtime, "run", "--rm", f"--name={request.name}", f"--label={LABEL}", "--pull=never"),
        *("--entrypoint=", "--no-healthcheck", "--log-driver=none", "--security-opt=label=disable"),
        *("--network=host", "--ipc=host", "--pid=host", "--uts=host", f"--workdir={request.workdir}"),
        *(_docker_flags(request) if runtime == "docker" else _podman_flags(request)),
        *_device_flags(request.vendor),
        *(mount.as_flag for mount in request.mounts),
        *(f"--env={key}" for key in request.passed),
        *(f"--env={key}={value}" for key, value in request.env.items() if value is not None),
        request.image.id,
        *(_shell_then_exec(_exports(unset), request.argv) if unset else request.argv),
    ]
    at_once = ["--time=0", "--ignore"] if runtime == "podman" else []
    return ContainerCommand(argv, cleanup=[runtime, "rm", "--force", *at_once, request.name])


def _device_flags(vendor: str | None) -> list[str]:
    flags = []
    if vendor == "rocm":
        # ROCm maps memory with calls that the default seccomp profile refuses.
        flags += ["--device=/dev/kfd", "--device=/dev/dri", "--security-opt=seccomp=unconfined"]
    if vendor and INFINIBAND.exists():
        flags += [f"--device={INFINIBAND}", "--cap-add=IPC_LOCK"]
    return flags


def _docker_flags(request: _Request) -> list[str]:
    flags = [f"--ulimit={key}={value}:{value}" for key, value in request.limits.items()]
    if request.vendor == "cuda":
        flags.append("--gpus=all")
    if request.image.rootless or os.getuid() == 0:
        return [*flags, "--user=0:0"]
    # By number: the image's own video and render groups need not match the host's devices.
    groups = set(os.getgroups())
    if request.vendor == "rocm":
        groups |= {group.gr_gid for group in grp.getgrall() if group.gr_name in ("video", "render")}
    return [
        *flags,
        f"--user={os.getuid()}:{os.getgid()}",
        *(f"--group-add={group}" for group in sorted(groups)),
        # The image has no account for this user.
        *("--env=HOME=/tmp", f"--env=USER={os.getuid()}"),
    ]


def _podman_flags(request: _Request) -> list[str]:
    # The container's root is the user who started Podman. By default it gets 2,048 threads and the proxies.
    flags = ["--user=0:0", "--pids-limit=-1", "--http-proxy=false"]
    # Given any limit, Podman sets these two as well, and by default higher than it may be allowed to.
    # It first lowers its own nproc to the number of process IDs.
    processes = int(Path("/proc/sys/kernel/pid_max").read_text())
    limits = {"nofile": GPU_LIMITS["nofile"], **request.limits}
    limits["nproc"] = min(limits.get("nproc", processes), processes)
    for key, wanted in limits.items():
        hard = resource.getrlimit(getattr(resource, f"RLIMIT_{key.upper()}"))[1]
        # With no daemon to raise it, a limit above the user's own stops the container from starting.
        value = min((limit for limit in (wanted, hard) if limit >= 0), default=-1)
        flags.append(f"--ulimit={key}={value}:{value}")
    if request.vendor == "cuda":
        flags.append("--device=nvidia.com/gpu=all")
    if request.vendor and os.getuid() != 0:
        flags.append("--group-add=keep-groups")
    return flags


def _apptainer(request: _Request) -> ContainerCommand:
    steps = _exports(request.env)
    # Not --rocm: the devices are there without it, and it would put the host's ROCm into the image.
    flags = ["--nv"] if request.vendor == "cuda" else []
    if flags and "LD_LIBRARY_PATH" in request.env:
        steps.append('export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"')
    argv = [
        *("apptainer", "--silent", "exec", "--cleanenv", "--no-eval", "--no-privs", "--writable-tmpfs"),
        *("--no-mount=home,cwd", "--pwd=/", *flags),
        *(f"--overlay={overlay}.sqsh:ro" for overlay in request.image.overlays),
        *(mount.as_flag for mount in request.mounts),
        str(request.image.file),
        *_shell_then_exec([shlex.join(["cd", str(request.workdir)]), *steps], request.argv),
    ]
    renames = [f'export ${{{key}+"APPTAINERENV_{key}=${key}"}} PATH' for key in request.passed]
    leaks = [key for key in os.environ if _PASS_CLEANENV.fullmatch(key) and key not in request.passed]
    return ContainerCommand(_shell_then_exec(renames, argv) if renames else argv, env=dict.fromkeys(leaks))


def _enroot(request: _Request) -> ContainerCommand:
    """Start the squashfs file with enroot directly: what pyxis does for a job step, without a second step."""
    steps, mounts = [], []
    for overlay in map(Path, request.image.overlays):
        for path in sorted(overlay.rglob("*")):
            target = "/" / path.relative_to(overlay)
            if path.is_symlink():
                steps.append(shlex.join(["mkdir", "-p", str(target.parent)]))
                steps.append(shlex.join(["ln", "-sfn", str(path.readlink()), str(target)]))
            elif path.is_file():
                mounts.append(Mount(path, target, read_only=True))
    # enroot passes a name that is unset as an empty value, which would hide every GPU.
    steps += [f'{{ [ -n "${key}" ] || unset {key}; }}' for key in request.passed]
    steps += [shlex.join(["cd", str(request.workdir)]), *_exports(request.env)]
    driver = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    hooks = driver if request.vendor == "cuda" else {"NVIDIA_VISIBLE_DEVICES": "void"}
    argv = [
        *("enroot", "start", "--rw", f"--rc={Path(__file__).with_name('enroot.rc')}"),
        *(mount.as_fstab for mount in (*mounts, *request.mounts)),
        *(f"--env={key}" for key in request.passed),
        *(f"--env={key}={value}" for key, value in hooks.items()),
        *("--", str(request.image.file), *_shell_then_exec(steps, request.argv)),
    ]
    off = ("LOGIN_SHELL", "MOUNT_HOME", "RESTRICT_DEV")
    return ContainerCommand(argv, env={**{f"ENROOT_{setting}": "no" for setting in off}, **hooks})


def _exports(env: Mapping[str, str | None]) -> list[str]:
    return [shlex.join(["unset", key] if value is None else ["export", f"{key}={value}"]) for key, value in env.items()]


def _shell_then_exec(steps: Sequence[str], argv: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh", *argv]
