"""The host command that runs a program in an image.

In every runtime the program shares the host's network, process IDs and /dev/shm, and acts as the user.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paceline.containers.host import ContainerHost, this_host
from paceline.containers.mounts import Mount, parse_mounts
from paceline.records.evidence import Gpu
from paceline.records.image import Image

LABEL = "paceline"
ENROOT_RC = Path(__file__).with_name("enroot.rc")
# Slurm sets these on the node, so only their names are known here.
GPU_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# RDMA pins memory, and a large job that runs out of files stalls without a word. -1 is no limit.
GPU_LIMITS = {"memlock": -1, "nofile": 1048576, "stack": 64 << 20}

# Whatever a site's enroot.conf says.
_ENROOT_OFF = ("LOGIN_SHELL", "MOUNT_HOME", "RESTRICT_DEV", "UNSHARE_PID", "UNSHARE_NET", "UNSHARE_IPC", "UNSHARE_UTS")
_UNPACKED_MARK = "/.paceline-unpacked"


@dataclass(frozen=True)
class ContainerCommand:
    argv: list[str]
    # Laid over the agent's environment for the host command. None unsets.
    env: dict[str, str | None] = field(default_factory=dict)
    # Always run afterwards: killing an engine's client leaves its container running.
    cleanup: list[str] = field(default_factory=list)
    # Must have run on the node, with `env`, before the image's first start. Later it does nothing.
    unpack: list[str] = field(default_factory=list)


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
    host: ContainerHost
    options: Sequence[str]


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
    host: ContainerHost | None = None,
    options: Sequence[str] = (),
) -> ContainerCommand:
    """Wrap a command to run in an image, with `env` over the image's. Apptainer and enroot inherit their limits.

    Relative mounts start at `folder`, which by default is `workdir`. The command is for `host`, by default this
    machine. `secrets` names the variables that keep their value there, and `options` are more flags for the runtime.
    """
    passed = [key for key in (*secrets, *(GPU_VISIBILITY if gpus else ())) if key not in env]
    vendor = gpus[0].vendor if gpus else None
    limits = (GPU_LIMITS if gpus else {}) | dict(limits)
    host, bound = host or this_host(rootless=image.rootless), parse_mounts(mounts, folder or workdir)
    request = _Request(image, argv, env, passed, bound, workdir, vendor, name, limits, host, options)
    return {"apptainer": _apptainer, "enroot": _enroot}.get(image.runtime, _engine)(request)


def _engine(request: _Request) -> ContainerCommand:
    runtime = request.host.engine or request.image.runtime
    unset = {key: value for key, value in request.env.items() if value is None}
    argv = [
        *(runtime, "run", "--no-healthcheck", "--log-driver=none", "--security-opt=label=disable"),
        *(_docker_flags(request) if runtime == "docker" else _podman_flags(request)),
        *_device_flags(request),
        # These win over the flags above and lose to those below. One that lacks its value takes only the label.
        *request.options,
        *(f"--label={LABEL}", "--rm", f"--name={request.name}", "--pull=never", "--entrypoint="),
        *("--network=host", "--ipc=host", "--pid=host", "--uts=host", f"--workdir={request.workdir}"),
        *(mount.as_flag for mount in request.mounts),
        *(f"--env={key}" for key in request.passed),
        *(f"--env={key}={value}" for key, value in request.env.items() if value is not None),
        _name_in_engine(request.image, request.host),
        *(_shell_then_exec(_exports(unset), request.argv) if unset else request.argv),
    ]
    at_once = ["--time=0", "--ignore"] if runtime == "podman" else []
    return ContainerCommand(argv, cleanup=[runtime, "rm", "--force", "--volumes", *at_once, request.name])


def _name_in_engine(image: Image, host: ContainerHost) -> str:
    if image.present:
        return host.image_ids.get(image.id, image.id)
    # A dry run does not know the ID yet.
    return image.name or image.reference.rpartition("://")[2]


def _device_flags(request: _Request) -> list[str]:
    flags = []
    if request.vendor == "rocm":
        # ROCm maps memory with calls that the default seccomp profile refuses.
        flags += ["--device=/dev/kfd", "--device=/dev/dri", "--security-opt=seccomp=unconfined"]
    if request.vendor and (devices := request.host.network_devices):
        flags += [*(f"--device={device}" for device in devices), "--cap-add=IPC_LOCK"]
    return flags


def _limit_flags(wanted: Mapping[str, int], hard: Mapping[str, int]) -> list[str]:
    """Ask for no more than the hard limits: a container that is to have more does not start."""
    values = {key: min((each for each in (wanted[key], hard.get(key, -1)) if each >= 0), default=-1) for key in wanted}
    return [f"--ulimit={key}={value}:{value}" for key, value in values.items()]


def _docker_flags(request: _Request) -> list[str]:
    host = request.host
    # An engine that runs as root can raise any limit.
    flags = _limit_flags(request.limits, host.docker_limits if host.rootless else {})
    if request.vendor == "cuda":
        # Without SYS_NICE the seccomp profile refuses the NUMA calls with which NCCL places its buffers.
        flags += ["--gpus=all", "--cap-add=SYS_NICE"]
    if host.rootless or host.user == 0:
        return [*flags, "--user=0:0"]
    # By number: the image's own video and render groups need not match the host's devices.
    groups = {*host.groups, *(host.device_groups if request.vendor else ())}
    return [
        *flags,
        f"--user={host.user}:{host.group}",
        *(f"--group-add={group}" for group in sorted(groups)),
        # The image has no account for this user.
        *("--env=HOME=/tmp", f"--env=USER={host.user}"),
    ]


def _podman_flags(request: _Request) -> list[str]:
    # The container's root is the user who started Podman. By default it gets 2,048 threads and the proxies.
    flags = ["--user=0:0", "--pids-limit=-1", "--http-proxy=false"]
    # Given any limit, Podman sets these two as well, and by default higher than it may be allowed to.
    flags += _limit_flags({"nofile": GPU_LIMITS["nofile"], "nproc": -1, **request.limits}, request.host.limits)
    if request.vendor == "cuda":
        flags.append("--device=nvidia.com/gpu=all")
    if request.vendor and request.host.user != 0:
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
        *("--no-mount=home,cwd", *flags, *request.options, "--pwd=/"),
        *(f"--overlay={overlay}.sqsh:ro" for overlay in request.image.overlays),
        *(mount.as_flag for mount in request.mounts),
        str(request.image.file),
        *_shell_then_exec([shlex.join(["cd", str(request.workdir)]), *steps], request.argv),
    ]
    renames = [f'export ${{{key}+"APPTAINERENV_{key}=${key}"}} PATH' for key in request.passed]
    leaks = [key for key in request.host.leaking_variables if key not in request.passed]
    return ContainerCommand(_shell_then_exec(renames, argv) if renames else argv, env=dict.fromkeys(leaks))


def _enroot(request: _Request) -> ContainerCommand:
    """Start the image with enroot directly: what pyxis does for a job step, without a second step."""
    image, host = request.image, request.host
    links, mounts = _enroot_layers(image)
    # enroot passes a name that is unset as an empty value, which would hide every GPU.
    steps = [f'{{ [ -n "${key}" ] || unset {key}; }}' for key in request.passed]
    steps += [shlex.join(["cd", str(request.workdir)]), *_exports(request.env)]
    driver = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    hooks = driver if request.vendor == "cuda" else {"NVIDIA_VISIBLE_DEVICES": "void"}
    env: dict[str, str | None] = {**{f"ENROOT_{setting}": "no" for setting in _ENROOT_OFF}, **hooks}
    if not host.has_runtime_folder:
        # Its default, /run, is only for root.
        env["XDG_RUNTIME_DIR"] = f"/tmp/paceline-enroot-{host.user}"
    if host.mounts_squashfs:
        # What is written is gone with the container.
        root, flags, steps, unpack = str(image.file), ["--rw"], [*links, *steps], []
    else:
        # All launches share the unpacked image, so none may write to it. Nodes may share the folder that it is in.
        root = f"paceline-{image.id.removeprefix('sha256:')[:16]}-{host.name}"
        flags, unpack = ["--env=HOME=/tmp"], _enroot_unpack(image, root, links)
        env["ENROOT_ROOTFS_WRITABLE"] = "no"
    argv = [
        *("enroot", "start", *flags, *request.options, f"--rc={ENROOT_RC}"),
        *(mount.as_fstab for mount in (*mounts, *request.mounts)),
        *(f"--env={key}" for key in request.passed),
        *(f"--env={key}={value}" for key, value in hooks.items()),
        *("--", root, *_shell_then_exec(steps, request.argv)),
    ]
    return ContainerCommand(argv, env=env, unpack=unpack)


def _enroot_layers(image: Image) -> tuple[list[str], list[Mount]]:
    """Express an image's added layers as shell steps that make their links, and as mounts of their files."""
    links, mounts = [], []
    for overlay in map(Path, image.overlays):
        for path in sorted(overlay.rglob("*")):
            target = "/" / path.relative_to(overlay)
            if path.is_symlink():
                links.append(shlex.join(["mkdir", "-p", str(target.parent)]))
                links.append(shlex.join(["ln", "-sfn", str(path.readlink()), str(target)]))
            elif path.is_file():
                mounts.append(Mount(path, target, read_only=True))
    return links, mounts


def _enroot_unpack(image: Image, root: str, links: Sequence[str]) -> list[str]:
    """The command that unpacks an image as `root`, unless an earlier one got as far as leaving its mark."""
    script = (
        f'export NVIDIA_VISIBLE_DEVICES=void; enroot start "$1" "$2" test -e {_UNPACKED_MARK} 2>/dev/null || '
        '{ enroot create --force --name="$2" "$3" && enroot start --rw "$1" "$2" /bin/sh -c "$4"; }'
    )
    finish = " && ".join([*links, f": > {_UNPACKED_MARK}"])
    # The lock is on a folder that every node has to itself.
    return ["flock", "/dev/shm", "/bin/sh", "-c", script, "sh", f"--rc={ENROOT_RC}", root, str(image.file), finish]


def _exports(env: Mapping[str, str | None]) -> list[str]:
    return [shlex.join(["unset", key] if value is None else ["export", f"{key}={value}"]) for key, value in env.items()]


def _shell_then_exec(steps: Sequence[str], argv: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh", *argv]
