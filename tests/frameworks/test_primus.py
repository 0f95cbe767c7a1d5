"""Starting Primus from a checkout like that of AMD's images. PyPI does not have Primus, so this is a stand-in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from paceline.frameworks.base import Placement
from paceline.frameworks.registry import framework
from paceline.records.evidence import Gpu
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import load_spec

# It does to the environment what Primus's launcher and hooks do, and then tells what its trainer would get.
LAUNCHER = """#!/bin/bash
set -eu
test -d "${ROCM_HOME:-/opt/rocm}/lib"
export PYTHONPATH="/site-packages:$PYTHONPATH" HIP_VISIBLE_DEVICES=0,1
pip install --cache-dir="$PIP_CACHE_DIR" -r requirements-jax.txt >&2
apt-get --version >&2
source "$3"
python3 -c 'import json, os, sys; print(json.dumps([sys.executable, sys.argv[1:], dict(os.environ)]))' "$@"
"""
CONFIG = "examples/maxtext/exp.yaml"


@pytest.fixture
def checkout(tmp_path):
    files = {
        "primus-cli": LAUNCHER,
        "runner/.primus.yaml": "",
        CONFIG: "workspace: ./output\nenv: {A: '${B:1}'}\n",
        "third_party/maxtext/src/maxtext/configs/base.yml": "monitor_goodput: True\njax_cache_dir: ~/jax_cache\n",
    }
    for name, text in files.items():
        (file := tmp_path / "Primus" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (tmp_path / "Primus/primus-cli").chmod(0o755)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/loguru.py").touch()
    return tmp_path / "Primus"


def start(checkout, name="maxtext", *, cwd=None, config=CONFIG, **env):
    home, gpus = checkout.parent, (Gpu(vendor="rocm", name="AMD Instinct MI355X", arch="gfx950"),) * 2
    workload = load_spec({"workload": {"framework": name, "options": {"primus_config": config}}}).spec.workload
    place = Placement(sys.executable, ClusterSpec(), gpus, 0, "127.0.0.1", 1, home / "work/out", home / "cache")
    call = framework(name).invoke(workload, place)
    given = {"PATH": os.defpath, "RANK": "0", "PYTHONPATH": str(home / "mine"), "PIP_NO_INDEX": "1"}
    given |= {"PRIMUS_PATH": str(checkout), **call.env, **env}
    return subprocess.run(call.argv, env=given, cwd=cwd or home / "mine", capture_output=True, text=True)


def test_primus_installs_nothing_writes_only_in_the_run_and_keeps_the_arms_variables(checkout, tmp_path):
    flags = "--xla_gpu_autotune_level=0"
    done = start(checkout, HIP_VISIBLE_DEVICES="6,7", XLA_FLAGS=flags)
    assert done.returncode == 0, done.stderr
    assert [line.split()[:3] for line in done.stderr.splitlines()] == [
        ["paceline:", "skipped", "pip"],
        ["paceline:", "skipped", "apt-get"],
    ]
    python, words, env = json.loads(done.stdout)
    own = tmp_path / "work/out/primus-0"
    assert Path(python).parent == Path(sys.executable).parent
    assert " ".join(words).replace(str(tmp_path / "work"), "WORK") == (
        "direct --env WORK/out/primus-0/env.sh --log_file WORK/out/primus-0.log -- train pretrain "
        "--config WORK/out/primus-0/exp.yaml --steps 30 --base_output_directory WORK/out "
        "--monitor_goodput=false --jax_cache_dir= --data_path WORK/primus-data"
    )
    experiment = {"extends": [str(checkout / CONFIG)], "workspace": str(own), "env": {"A": "${B:1}"}}
    assert yaml.safe_load((own / "exp.yaml").read_text()) == experiment
    assert env["PYTHONPATH"].startswith(f"{tmp_path}/mine:/site-packages")
    wanted = {"HIP_VISIBLE_DEVICES": "6,7", "XLA_GPU_AUTOTUNE_LEVEL": "0", "GPUS_PER_NODE": "2"}
    wanted |= {"DECOUPLE_GCLOUD": "TRUE", "MAXTEXT_PATH": str(checkout / "third_party/maxtext")}
    assert env.items() >= wanted.items()


def test_primus_is_found_in_the_working_folder_and_megatron_gets_nothing_of_maxtexts(checkout):
    done = start(checkout, "megatron", cwd=checkout, PRIMUS_PATH="")
    assert done.returncode == 0, done.stderr
    assert "--train_iters" in done.stdout and "goodput" not in done.stdout


def test_what_primus_lacks_is_named(checkout, tmp_path):
    assert "set PRIMUS_PATH to a checkout" in start(checkout, PRIMUS_PATH=str(tmp_path)).stderr
    assert f"primus_config {checkout}/gone.yaml is not in" in start(checkout, config="gone.yaml").stderr
    (tmp_path / "mine/sitecustomize.py").write_text("import sys\nsys.modules['loguru'] = None")
    assert "'loguru', which Primus needs. Add it to 'packages'" in start(checkout).stderr
