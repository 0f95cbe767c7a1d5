"""Python packages as one layer. uv, the certificates and the logins are mounted for the build, not copied in."""

import json
import os
import re
import shlex
import shutil
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from uv import find_uv_bin

from paceline.containers.mounts import Mount
from paceline.records.base import Say
from paceline.records.errors import InputError, PacelineError
from paceline.records.image import Image
from paceline.stacks.cache import cache_folder, content_id, make_once, scratch_folder
from paceline.stacks.images.layers import build_image, find_built, image_name
from paceline.stacks.images.tools import ENGINES, cache_path, inspect, run, short_id
from paceline.stacks.packages import Package, content_hash, copy_project

LABEL = "paceline.packages"
# Where the build sees its inputs. Apptainer binds only onto folders that the image has.
INPUTS, PRIVATE = "/mnt", "/media"
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NETWORK = re.compile(
    r"UV_(\w*INDEX\w*|FIND_LINKS|INSECURE_HOST|HTTP_\w+|EXCLUDE_NEWER|PRERELEASE)|(?i:(https?|all|no)_proxy)"
)
_GIT = re.compile(
    r"(?P<name>.*?)git\+(?P<url>\S+)@(?P<commit>[0-9a-f]{7,40})(?:#(?:.*&)?subdirectory=(?P<part>[^&]+))?(?:[#&].*)?"
)


def is_pinned(package: Package) -> bool:
    return bool(package.local or re.search(r"==[^*]*$|git\+|\.whl|#sha256=", package.requirement.partition(";")[0]))


def add_packages(
    image: Image, packages: Sequence[Package], *, python: str, secrets: Sequence[str], say: Say, dry_run: bool
) -> Image:
    """Derive an image with these packages installed, unless it has been built before."""
    pins = [
        f"{each.name}{each.requirement} sha256:{content_hash(each.local)}" if each.local else each.requirement
        for each in packages
    ]
    key = content_id(image.id, python, sorted(zip(pins, (each.no_deps for each in packages), strict=True)))
    if image.runtime in ENGINES:
        done = find_built(image, key)
        planned = image.derived(id=key, name=image_name(key), present=False)
    else:
        file = cache_path(short_id(key) + (".sif" if image.runtime == "apptainer" else ".sqsh"))
        planned = image.derived(id=key, file=str(file), present=image.present and file.exists())
        done = planned if planned.present else None
    if done or dry_run:
        return done or planned
    more = " and more" if len(packages) > 4 else ""
    say(f"Installing {', '.join(map(str, packages[:4]))}{more} in {image.reference}.")
    secrets = [*secrets, *_VARIABLE.findall(" ".join(pins))]
    # Bytecode counts as fresh if its source has the same size and second, so a module that replaces one from
    # a layer just built could go on running the old code.
    time.sleep(1)
    with scratch_folder(cache_folder("images")) as inputs, TemporaryDirectory() as private:
        _write_inputs(inputs, packages, python)
        _write_private(Path(private), secrets)
        if image.runtime in ENGINES:
            return _install_in_engine(image, key, pins, inputs, Path(private), secrets)
        mounts = Mount(inputs, Path(INPUTS)), Mount(Path(private), Path(PRIVATE))
        install = _install_in_apptainer if image.runtime == "apptainer" else _install_in_enroot
        make_once(file, lambda made: install(image, made, mounts, secrets))
    return planned.model_copy(update={"present": True})


def _write_inputs(folder: Path, packages: Sequence[Package], python: str) -> None:
    """Fill the folder that the build sees as INPUTS: uv, certificates, the packages and install.sh."""
    shutil.copy(find_uv_bin(), folder / "uv")
    lines = ["set -e", f". {PRIVATE}/env", f"export NETRC={PRIVATE}/netrc"]
    if authorities := ssl.get_default_verify_paths().cafile:
        shutil.copy(authorities, folder / "ca.pem")
        lines.append(f"export SSL_CERT_FILE={INPUTS}/ca.pem")
    # Containers start afresh each time, so bytecode that is not in the image is compiled at every launch.
    # The installer's metadata would record each URL, with any token in it.
    install = [f"{INPUTS}/uv", "pip", "install", f"--python={python}", "--break-system-packages", "--quiet"]
    install += ["--no-cache", "--no-python-downloads", "--compile-bytecode", "--no-installer-metadata"]
    for no_deps in sorted({package.no_deps for package in packages}):
        requirements = [
            _stage(package, folder / str(number), f"{INPUTS}/{number}")
            for number, package in enumerate(packages)
            if package.no_deps == no_deps
        ]
        (folder / f"{no_deps}.txt").write_text("\n".join(requirements))
        options = ["--no-deps"] if no_deps else []
        lines.append(shlex.join([*install, *options, "-r", f"{INPUTS}/{no_deps}.txt"]))
    (folder / "install.sh").write_text("\n".join(lines))


def _stage(package: Package, folder: Path, inside: str) -> str:
    """Put the package's source in `folder`, which the build sees as `inside`. Returns its requirement."""
    if package.local and package.local.is_dir():
        copy_project(package.local, folder)
        if (folder / ".git").is_dir():
            (folder / ".git").unlink()
            shutil.copytree(package.local / ".git", folder / ".git", symlinks=True)
        return f"file://{inside}{package.requirement}"
    if package.local:
        folder.mkdir()
        shutil.copy(package.local, folder)
        return Path(inside, package.local.name).as_uri() + package.requirement
    if not (git := _GIT.fullmatch(package.requirement)):
        return package.requirement
    # The host does the cloning, so the image needs neither git nor the user's keys.
    steps: list[list[str | Path]] = [
        ["clone", "--no-checkout", "--", os.path.expandvars(git["url"]), folder],
        # A pull request's commit is on no branch. Only a whole hash can be asked for.
        *([["-C", folder, "fetch", "origin", git["commit"]]] if len(git["commit"]) == 40 else []),
        ["-C", folder, "checkout", git["commit"], "--"],
        ["-C", folder, "submodule", "update", "--init", "--recursive"],
        ["-C", folder, "remote", "remove", "origin"],
    ]
    for step in steps:
        env, secrets = {"GIT_TERMINAL_PROMPT": "0"}, _VARIABLE.findall(git["url"])
        run(["git", *step], f"Cannot fetch {package}", env=env, error=InputError, secrets=secrets)
    return f"{git['name']}{Path(inside, git['part'] or '').as_uri()}"


def _write_private(folder: Path, secrets: Sequence[str]) -> None:
    """Fill the folder that the build sees as PRIVATE: secrets, network variables and the user's netrc."""
    passed = {name: value for name, value in os.environ.items() if name in secrets or _NETWORK.fullmatch(name)}
    (folder / "env").write_text("".join(f"export {name}={shlex.quote(passed[name])}\n" for name in passed) + ":")
    netrc = Path(os.environ.get("NETRC") or Path.home() / ".netrc")
    (folder / "netrc").write_bytes(netrc.read_bytes() if netrc.is_file() else b"\n")


def _failure(image: Image) -> str:
    return f"Cannot install the packages in {image.reference}, so no image was made"


def _install_in_engine(
    image: Image, key: str, pins: Sequence[str], inputs: Path, private: Path, secrets: Sequence[str]
) -> Image:
    config = (inspect(image.runtime, image.id) or {}).get("Config") or {}
    files = ("env", "netrc")
    mounts = [f"--mount=type=secret,id={name},target={PRIVATE}/{name}" for name in files]
    steps = [f'RUN --mount=type=bind,target={INPUTS},rw {" ".join(mounts)} ["/bin/sh", "{INPUTS}/install.sh"]']
    if config.get("User"):
        steps = ["USER 0", *steps, f"USER {config['User']}"]
    earlier = json.loads((config.get("Labels") or {}).get(LABEL, "[]"))
    flags = [f"--secret=id={name},src={private / name}" for name in files]
    # Podman reads a label as a Containerfile would, variables and all.
    flags.append(f"--label={LABEL}={json.dumps([*earlier, *pins]).replace('$', '')}")
    if image.runtime == "podman":
        flags.append("--layers=false")
    return build_image(
        image, key, steps, context=inputs, flags=flags, failure=_failure(image), error=InputError, secrets=secrets
    )


def _install_in_apptainer(image: Image, made: Path, mounts: Sequence[Mount], secrets: Sequence[str]) -> None:
    definition = made.with_suffix(".def")
    # %post does not get the image's environment by itself.
    post = f'for file in /.singularity.d/env/*.sh; do . "$file"; done\n/bin/sh {INPUTS}/install.sh'
    definition.write_text(f"Bootstrap: localimage\nFrom: {image.file}\n\n%post\n{post}\n")
    argv = ["apptainer", "--silent", "build", *(mount.as_flag for mount in mounts), str(made), str(definition)]
    run(argv, _failure(image), error=InputError, secrets=secrets)


def _install_in_enroot(image: Image, made: Path, mounts: Sequence[Mount], secrets: Sequence[str]) -> None:
    name, failure = f"paceline-{made.stem}-{os.getpid()}", _failure(image)
    start = ["enroot", "start", "--root", "--rw", f"--rc={mounts[0].source}/install.sh"]
    start += [*(mount.as_fstab for mount in mounts), name]
    try:
        run(["enroot", "create", f"--name={name}", str(image.file)], failure)
        run(start, failure, env={"NVIDIA_VISIBLE_DEVICES": "void"}, error=InputError, secrets=secrets)
        run(["enroot", "export", f"--output={made}", name], failure)
    finally:
        with suppress(PacelineError):
            run(["enroot", "remove", "--force", name], failure)
