"""Paceline: find Primus and start it, without letting it change the stack. Arguments: DEFAULTS_AS_JSON COMMAND..."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

# AMD's images have only a clone.
CHECKOUTS = (".", "/workspace/Primus")
# Primus's hooks run `pip install --cache-dir=... -r FILE` at every launch, and `apt-get` at every one on several nodes.
SHIMS = {
    "pip": 'case "$*" in install*--cache-dir=*" -r "*) echo "paceline: skipped pip $*" ;; *) exec {pip} "$@" ;; esac',
    "apt-get": 'echo "paceline: skipped apt-get $*"',
}


def find(program: str) -> "tuple[str, Path]":
    """Return the program to start, and the root of its checkout."""
    chosen = os.environ.get("PRIMUS_PATH")
    roots = [Path(root).absolute() for root in ([chosen] if chosen else CHECKOUTS)]
    places = [str(root / folder / "primus-cli") for root in roots for folder in ("", "runner")]
    if program not in ("primus-cli", "./primus-cli"):
        places = [program]
    elif not chosen:
        places.insert(0, program)
    for found in filter(None, map(shutil.which, places)):
        near = [*Path(found).resolve().parents[:2], *roots]
        return found, next((root for root in near if (root / "runner").is_dir()), roots[0])
    sys.exit(
        f"paceline: {program}: command not found (tried {', '.join(places)}). "
        "Give the arm an image with Primus, or set PRIMUS_PATH to a checkout."
    )


def maxtext_keys(root: Path) -> "set[str]":
    """Return the keys that Primus's MaxText knows. If its submodule is empty, have it use the installed one."""
    spec, chosen = find_spec("maxtext"), os.environ.get("MAXTEXT_PATH")
    installed = [Path(folder).parent for folder in (spec and spec.submodule_search_locations) or ()]
    for place in [Path(chosen)] if chosen else [root / "third_party/maxtext", *installed]:
        for base in (*place.glob("src/*/configs/base.yml"), *place.glob("[Mm]ax[Tt]ext/configs/base.yml")):
            os.environ["MAXTEXT_PATH"] = str(place.absolute())
            return set(re.findall(r"(?m)^(\w+):", base.read_text(encoding="utf-8")))
    return set()


def keep_stack_unchanged(own: Path) -> None:
    """Put the shims and this interpreter first on PATH. Primus's logger, which AMD's images may lack, goes in `own`."""
    pip = [sys.executable, "-m", "pip"]
    (own / "bin").mkdir(parents=True, exist_ok=True)
    for name, body in SHIMS.items():
        (own / "bin" / name).write_text(f"#!/bin/sh\n{body.format(pip=shlex.join(pip))}\n", encoding="utf-8")
        (own / "bin" / name).chmod(0o755)
    os.environ["PATH"] = f"{own / 'bin'}:{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"
    os.environ["PIP_CACHE_DIR"] = str(own / "pip")
    if not find_spec("loguru"):
        if subprocess.call([*pip, "install", "--quiet", "--retries=1", f"--target={own / 'lib'}", "loguru"]):
            sys.exit("ModuleNotFoundError: No module named 'loguru', which Primus needs. Add it to 'packages'.")
        os.environ["PYTHONPATH"] = ":".join(filter(None, [os.environ.get("PYTHONPATH"), str(own / "lib")]))


def variables_file(own: Path) -> Path:
    """Write what Primus is to read last, as it puts its own folders ahead of the arm's and chooses the GPUs anew."""
    rests = {"PYTHONPATH": ':"$PYTHONPATH"', "LD_LIBRARY_PATH": ':"$LD_LIBRARY_PATH"', "HIP_VISIBLE_DEVICES": ""}
    given = {name: shlex.quote(os.environ[name]) + rest for name, rest in rests.items() if os.environ.get(name)}
    (own / "env.sh").write_text("".join(f"export {name}={value}\n" for name, value in given.items()))
    return own / "env.sh"


def experiment_file(given: Path, own: Path) -> Path:
    """Write a file that extends the experiment's, with its output in `own`: Primus has no override for that."""
    import yaml

    if not given.is_file():
        sys.exit(f"FileNotFoundError: primus_config {given} is not in Primus's checkout, nor in {Path.cwd()}.")
    # Primus reads `env` from the first file only.
    env = yaml.safe_load(given.read_bytes()).get("env") or {}
    (own / given.name).write_text(yaml.safe_dump({"extends": [str(given)], "workspace": str(own), "env": env}))
    return own / given.name


def main() -> None:
    defaults, words = json.loads(sys.argv[1]), sys.argv[3:]
    program, root = find(sys.argv[2])
    own = Path(os.environ["PRIMUS_WORKSPACE"], f"primus-{os.environ['RANK']}")
    keep_stack_unchanged(own)
    at = words.index("direct") + 1
    words[at:at] = ["--env", str(variables_file(own))]
    # Without a folder of ROCm's libraries, Primus ends at once and says nothing.
    if not any(Path("/opt").glob("rocm*/lib")):
        (empty := own.parents[1] / "no-rocm/lib").mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("ROCM_HOME", str(empty.parent))
    at = words.index("--config", words.index("pretrain")) + 1
    words[at] = str(experiment_file(Path(words[at]).absolute() if Path(words[at]).is_file() else root / words[at], own))
    known = maxtext_keys(root) if defaults else set()
    words += [f"--{key}={value}" for key, value in defaults.items() if key in known]
    # The checkout may be another user's. The run's work folder keeps prepared data between launches.
    data = root / "data" if os.access(root / "data", os.W_OK) else own.parents[1] / "primus-data"
    if "--data_path" not in words:
        words += ["--data_path", os.environ.setdefault("DATA_PATH", str(data))]
    # Primus overwrites this flag in XLA_FLAGS, and reads a variable instead.
    for level in re.findall(r"--xla_gpu_autotune_level=(\d+)", os.environ.get("XLA_FLAGS", ""))[-1:]:
        os.environ.setdefault("XLA_GPU_AUTOTUNE_LEVEL", level)
    os.execv(program, [program, *words])


if __name__ == "__main__":
    main()
