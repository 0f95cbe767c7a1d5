import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import paceline, paceline_json

from paceline.frameworks.base import OptionError, Placement
from paceline.frameworks.registry import framework
from paceline.records.evidence import Gpu
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import load_spec

MI300X = Gpu(vendor="rocm", name="AMD Instinct MI300X", arch="gfx942")
MI355X = Gpu(vendor="rocm", name="AMD Instinct MI355X", arch="gfx950")


def invoke(workload, gpus=(), rank=0, **cluster):
    resolved = load_spec({"workload": workload}).spec.workload.on(gpus)
    chosen = framework(resolved.framework)
    chosen.check(resolved, ClusterSpec(**cluster))
    place = Placement(sys.executable, ClusterSpec(**cluster), gpus, rank, "node0", 1234, Path("/out"), Path("/cache"))
    return chosen.invoke(resolved, place)


def words(*args, **kwargs):
    return " ".join(invoke(*args, **kwargs).argv).replace(sys.executable, "PYTHON")


def test_a_command_gets_the_arms_python_and_its_options():
    options = {"note": "a b; $(id)", "fast": True, "mesh": [1, 2], "dropped": None}
    argv = invoke({"command": "python3 train.py -v", "options": options}).argv
    assert argv == (sys.executable, "train.py", "-v", "--note=a b; $(id)", "--fast=true", "--mesh=[1, 2]")


def test_megatron_starts_a_process_for_each_gpu():
    options = {"swiglu": True, "bf16": False, "data_path": [1, "a"]}
    assert words({"framework": "megatron", "options": options}, (MI300X,) * 8, rank=1, nodes=2) == (
        "PYTHON -m torch.distributed.run --nnodes=2 --nproc_per_node=8 --node_rank=1 --master_addr=node0 "
        "--master_port=1234 pretrain_gpt.py --train-iters 30 --log-interval 1 --log-throughput --eval-iters 0 "
        "--swiglu --data-path 1 a"
    )


def test_collective_tests_run_several_cycles_on_all_gpus():
    assert words({"extends": "all-reduce-rccl-tests", "options": {"maxbytes": "8G"}}, (MI300X,) * 8) == (
        "all_reduce_perf --minbytes=1M --maxbytes=8G --stepfactor=4 --run_cycles=10 --check=1 --ngpus=8"
    )


def test_each_framework_gets_values_in_its_own_syntax():
    assert "--gin.MODEL_DIR='/out' --gin.CheckpointConfig.save=None" in words("t5-small-t5x")
    assert "--fdl.ICI_MESH_SHAPE=[1, 8, 1] --fdl.DCN_MESH_SHAPE=[1, 1, 1] --fdl.USE_LORA=True" in words(
        "llama-2-7b-paxml"
    )
    assert "--workdir=/out --config.total_epochs=0.3" in words("paligemma-3b-big-vision")
    assert '--trainer.tracker={"type": "json_logger"}' in words("llama-nano-levanter")


@pytest.mark.parametrize(("gpu", "spelling"), [(MI300X, "nanoo_fp8"), (MI355X, "fp8")])
def test_fp8_is_spelled_for_the_gpu(gpu, spelling):
    assert f"quantization={spelling}" in invoke("llama-3-8b-fp8-maxtext", (gpu,)).argv


@pytest.mark.parametrize(
    ("workload", "cluster", "message"),
    [
        ({"framework": "command"}, {}, "no command is given"),
        ({"framework": "maxtxt"}, {}, "Did you mean 'maxtext'"),
        ({"framework": "maxtext", "options": {"steps": "many"}}, {}, "whole number above 0, not 'many'"),
        ({"framework": "maxtext", "command": "python train.py"}, {}, "finds its own command"),
        ({"framework": "levanter"}, {}, "has no data"),
        ({"framework": "t5x"}, {}, "needs the option 'gin_file'"),
        ("llama-3.1-70b-megatron", {"processes": 8}, "Set it to 1"),
        ({"framework": "nccl-tests", "command": "mpirun all_reduce_perf"}, {"nodes": 2}, "starts MPI itself"),
    ],
)
def test_what_cannot_run_is_refused(workload, cluster, message):
    with pytest.raises(OptionError, match=message):
        invoke(workload, **cluster)


def start_maxtext(folder, options, env=None):
    """The entry points here only print their arguments: this is about finding them."""
    call = invoke({"framework": "maxtext", "options": options})
    env = {**os.environ, **call.env, "MAXTEXT_PATH": str(folder), **(env or {})}
    return subprocess.run(call.argv, env=env, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("entry", "configs", "imports"),
    [
        ("MaxText/train.py", "MaxText/configs", "import pyconfig"),
        ("MaxText/train.py", "MaxText/configs", "from MaxText import pyconfig"),
        ("src/MaxText/train.py", "src/maxtext/configs", "from MaxText import pyconfig"),
        ("src/maxtext/trainers/pre_train/train.py", "src/maxtext/configs", "from . import pyconfig"),
    ],
)
def test_maxtext_is_found_in_each_layout_and_given_only_defaults_that_it_knows(tmp_path, entry, configs, imports):
    for folder in (tmp_path / configs, (tmp_path / entry).parent):
        folder.mkdir(parents=True, exist_ok=True)
    (tmp_path / entry).with_name("pyconfig.py").touch()
    (tmp_path / entry).write_text(f"{imports}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    base = tmp_path / configs / "base.yml"
    base.write_text("steps: 9\nrun_name: ''\nmonitor_goodput: True\nenable_goodput_recording: True\n")
    done = start_maxtext(tmp_path, {"enable_goodput_recording": True, "typo": 1}, {"M_RUN_NAME": "mine"})
    given = ["enable_goodput_recording=true", "typo=1"]
    assert json.loads(done.stdout) == [str(base), "monitor_goodput=false", "steps=30", *given], done.stderr


def test_missing_maxtext_says_where_it_looked(tmp_path):
    done = start_maxtext(tmp_path, {})
    assert done.returncode == 1
    assert f"no checkout in {tmp_path}" in done.stderr


@pytest.mark.full
def test_processes_are_joined_before_a_trainer_that_would_join_them_again(tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax\njax.distributed.initialize()\n"
        "for step in range(1, 13):\n"
        "    print(f'steps/sec: 4.0\\nstep_i: {step}, training loss: {jax.device_count()}')\n"
    )
    spec = {
        "workload": {"framework": "paxml", "command": "python train.py"},
        "baseline": {"env": {"JAX_PLATFORMS": "cpu"}},
        "cluster": {"processes": 2},
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    code, result = paceline_json("run", "spec.yaml", cwd=tmp_path)
    assert (code, result["step_seconds"], result["last_loss"]) == (0, 0.25, 2), result


def test_another_package_adds_a_framework_and_a_broken_one_does_no_harm(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from paceline.frameworks.base import Framework, LogFormat\n"
        "from paceline.records.steps import Step\n"
        "parse = lambda lines: (Step(int(line.split()[1]), 0.5) for line in lines)\n"
        "FRAMEWORK = Framework('mine', (LogFormat('mine', r'tick (?P<step>\\d+)', parse),))\n"
    )
    (metadata := tmp_path / "mine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[paceline.frameworks]\nbroken = absent:X\nmine = mine:FRAMEWORK\n")
    (tmp_path / "job.log").write_text("".join(f"tick {step}\n" for step in range(12)))
    (tmp_path / "spec.yaml").write_text("workload: {framework: broken}")
    place = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}
    _, log = paceline_json("read", "job.log", **place)
    assert (log["format"], log["summary"]["step_seconds"]) == ("mine", 0.5)
    done = paceline("run", "spec.yaml", **place)
    assert done.returncode == 2
    assert "No module named 'absent'" in done.stderr
