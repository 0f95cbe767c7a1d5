"""MaxText and Levanter themselves, in the environments that the examples build."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from slurm_cluster import slurm, slurm_daemons  # noqa: F401
from support import ROOT, paceline_json

from paceline.frameworks.base import Placement
from paceline.frameworks.maxtext import FRAMEWORK as MAXTEXT
from paceline.records.evidence import Gpu
from paceline.spec.catalog import workload_catalog
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import load_spec
from paceline.stacks.prepare import prepare_stacks
from paceline.store.folder import RunFolder

pytestmark = pytest.mark.full

GPUS = [
    Gpu(vendor="rocm", name="AMD Instinct MI300X", arch="gfx942"),
    Gpu(vendor="rocm", name="AMD Instinct MI355X", arch="gfx950"),
    Gpu(vendor="cuda", name="NVIDIA H100 80GB HBM3", arch="sm_90"),
]
SMALL = {"base_num_decoder_layers": 1, "vocab_size": 256, "max_target_length": 128, "per_device_batch_size": 2}


def launch(command, example, out, *settings, run=paceline_json):
    flags = [word for setting in settings for word in ("--set", setting)]
    code, result = run(command, ROOT / "examples" / example, "--out", out, *flags)
    return code, result, RunFolder(out).load().launches


def gate_maxtext(out, *settings):
    small = f"workload.options={json.dumps(SMALL | {'steps': 24})}"
    return launch("gate", "maxtext.yaml", out, small, "gate.max_pairs=1", *settings)


def test_maxtext_takes_turns_and_a_slower_candidate_fails(tmp_path):
    code, result, launches = gate_maxtext(tmp_path / "run", "candidate.options.base_mlp_dim=4096")
    assert (code, result["verdict"], result["took_turns"]) == (1, "regression", True), result
    assert result["ratio"] < 0.7
    assert {(each.clock, len(each.steps), each.steps[-1].batch) for each in launches} == {("hook", 24, 256)}


def test_maxtext_trains_as_one_job_on_two_slurm_nodes(tmp_path, slurm):  # noqa: F811
    settings = f"workload.options={json.dumps(SMALL | {'steps': 12})}", "cluster={kind: slurm, nodes: 2}"
    code, result, (only,) = launch("run", "maxtext.yaml", tmp_path / "run", *settings, run=slurm.paceline_json)
    assert (code, only.clock, only.steps[-1].batch) == (0, "hook", 512), result
    assert [(rank.host, rank.global_devices) for rank in only.evidence] == [("n1", 2), ("n2", 2)]
    assert result["last_loss"] < result["first_loss"]


def test_maxtext_accepts_every_entry_and_counts_the_same_flops(tmp_path):
    spec = load_spec(ROOT / "examples/maxtext.yaml").spec
    python = prepare_stacks(spec, ["baseline"], requires=MAXTEXT.requires, say=print)["baseline"].python
    workloads = {
        f"{name} on {gpu.arch}": (entry.on([gpu]), gpu)
        for index, name in enumerate(workload_catalog())
        if (entry := load_spec({"workload": name}).spec.workload).framework == "maxtext"
        # MaxText takes seconds for each, so the entries take the GPUs in turn.
        for gpu in [GPUS[index % len(GPUS)]]
    }
    typo = spec.workload.model_copy(update={"options": {"per_device_bach_size": 1}})
    calls = {
        name: MAXTEXT.invoke(entry, Placement(python, ClusterSpec(), (gpu,), 0, "127.0.0.1", 1, tmp_path, tmp_path))
        for name, (entry, gpu) in (workloads | {"typo": (typo, GPUS[0])}).items()
    }
    done = subprocess.run(
        [
            python,
            Path(__file__).with_name("maxtext_validation.py"),
            ROOT / "src/paceline/frameworks/scripts/maxtext.py",
        ],
        input=json.dumps({name: call.argv[3:] for name, call in calls.items()}),
        env={**os.environ, **calls["typo"].env, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    theirs = json.loads(done.stdout.splitlines()[-1])
    assert "per_device_bach_size" in theirs.pop("typo")
    assert {name: error for name, error in theirs.items() if isinstance(error, str)} == {}
    ours = {name: MAXTEXT.flops_per_token(entry) for name, (entry, _) in workloads.items() if "gemma-4" not in name}
    assert ours == pytest.approx({name: theirs[name] for name in ours}, rel=0.001)


def test_levanter_trains(tmp_path):
    steps = "workload.options={trainer.num_train_steps: 20}"
    code, result, (only,) = launch("run", "levanter.yaml", tmp_path / "run", steps)
    assert code == 0, result
    assert (only.format, len(only.steps), only.steps[-1].batch) == ("levanter", 20, 8 * 128)
    assert result["tokens_per_s_per_device"] * result["step_seconds"] == pytest.approx(8 * 128, rel=0.05)
    # Random tokens cannot be predicted: the loss stays near ln 512.
    assert 6.2 < result["last_loss"] < 6.9
