"""What a dry run shows, and the commands that a run folder keeps."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from libraries import library
from support import ROOT
from typer.testing import CliRunner

from paceline.cli import app
from paceline.frameworks.launching import script_args
from paceline.launch.commands import save_commands
from paceline.records.errors import InputError
from paceline.store.folder import RunFolder

SHOW = """import json, os, resource, sys
print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]]))"""
SLURM = {"kind": "slurm", "nodes": 4}


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """On a login node with no program at all, so that no runtime, registry, scheduler or host can be asked."""
    monkeypatch.chdir(tmp_path)

    def invoke(spec, *flags, command="gate"):
        if isinstance(spec, dict):
            Path("spec.yaml").write_text(json.dumps(spec))
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path / "nothing"))
            for name in ("JAX_PLATFORMS", "SLURM_JOB_ID"):
                patch.delenv(name, raising=False)
            words = [command, "spec.yaml" if isinstance(spec, dict) else str(spec), "--dry-run", *flags]
            text = CliRunner().invoke(app, words, catch_exceptions=False).stdout
        return json.loads(text) if "--json" in flags else text

    return invoke


def test_the_405b_example_is_amds_recipe_on_four_nodes_of_eight_mi355xs(dry_run, tmp_path):
    rccl = library(tmp_path / "librccl.so.1.0", "librccl.so.1")
    plan = dry_run(ROOT / "examples/maxtext-405b.yaml", "--set", f"candidate.libraries={rccl}", "--json")
    assert {"--gres=gpu:8", "--nodes=4", "--exclusive", "--mem=0", "--time=300"} <= set(plan["sbatch"])
    [srun] = plan["agents"]
    assert {"srun", "--gres=gpu:8", "--ntasks=4"} <= set(srun)
    assert ([gpu["arch"] for gpu in plan["gpus"]], plan["turns"]) == (["gfx950"] * 8, False)
    assert any(f"swap in {rccl}" in note for note in plan["arms"]["candidate"]["stack"]["notes"])
    for arm in plan["arms"].values():
        assert [rank["rank"] for rank in arm["ranks"]] == [0, 1, 2, 3]
        argv = arm["ranks"][3]["argv"]
        at = argv.index("rocm/jax-training:maxtext-v26.6")
        flags, (python, *scripts), defaults, options = argv[:at], argv[at + 1 : at + 6], argv[at + 6], argv[at + 8 :]
        assert (python, scripts) == ("python3", [*script_args("distributed"), *script_args("maxtext")])
        assert set(flags) >= {
            *("--device=/dev/kfd", "--device=/dev/dri", "--device=/dev/infiniband", "--network=host", "--ipc=host"),
            *("--ulimit=nofile=1048576:1048576", "--ulimit=memlock=-1:-1", "--security-opt=seccomp=unconfined"),
        }
        env = dict(flag[6:].split("=", 1) for flag in flags if re.match(r"--env=\w+=", flag))
        wanted = {"JAX_COORDINATOR_ADDRESS": "NODE0:29500", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "3"}
        wanted |= {"JAX_LOCAL_DEVICE_IDS": "0,1,2,3,4,5,6,7", "RCCL_WARP_SPEED_AUTO": "0", "NVTE_FUSED_ATTN_CK": "1"}
        assert env.items() >= (wanted | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.97"}).items()
        assert "--xla_gpu_autotune_level=0" in env["XLA_FLAGS"].split() and "MALLOC_ARENA_MAX" not in env
        given = json.loads(defaults) | dict(option.split("=") for option in options)
        recipe = """hardware=gpu skip_jax_distributed_system=true model_name=llama3.1-405b quantization=fp8
            dtype=bfloat16 weight_dtype=bfloat16 attention=cudnn_flash_te max_segments_per_seq=32 remat_policy=full
            dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_fsdp_parallelism=-1 per_device_batch_size=1
            max_target_length=8192 use_iota_embed=true dataset_type=synthetic enable_checkpointing=false"""
        assert given.items() >= dict(word.split("=") for word in recipe.split()).items()
        work = Path(given["base_output_directory"]).parent
        assert f"--mount=type=bind,source={work},destination={work}" in flags


def test_the_ssh_example_shows_each_hosts_ssh(dry_run):
    plan = dry_run(ROOT / "examples/ssh.yaml", "--json")
    assert [(argv[0], argv[-2]) for argv in plan["agents"]] == [("ssh", "gpu1"), ("ssh", "gpu2")]
    assert [(rank["host"], rank["argv"][0]) for rank in plan["arms"]["candidate"]["ranks"]] == [
        ("gpu1", "docker"),
        ("gpu2", "docker"),
    ]


def test_the_kubernetes_example_shows_its_job(dry_run):
    plan = dry_run(ROOT / "examples/kubernetes.yaml", "--json")
    job = next(yaml.safe_load_all("\n".join(plan["request"])))
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert (job["spec"]["completions"], container["image"], plan["sbatch"]) == (2, "ghcr.io/nvidia/jax:maxtext", [])
    assert int(container["resources"]["limits"]["nvidia.com/gpu"]) == 8
    rank = plan["arms"]["candidate"]["ranks"][1]
    assert (rank["argv"][0], rank["env"]["JAX_LOCAL_DEVICE_IDS"]) == ("python3", "0,1,2,3,4,5,6,7")
    assert "kind: Job" in dry_run(ROOT / "examples/kubernetes.yaml")


@pytest.mark.parametrize(
    ("workload", "cluster", "flags", "gpus", "said"),
    [
        ({}, SLURM, [], [], "a plan for CPUs"),
        ({}, {}, ["--gpu", "mi300x"], ["gfx942"] * 8, "number is a guess"),
        ({"gpu": "MI355X", "gpus": 4}, SLURM, [], ["gfx950"] * 4, "the workload is made for"),
        ({"gpu": "MI355X", "gpus": 4}, SLURM, ["--gpu", "A100"], ["sm_80"] * 4, "as --gpu says"),
        ({"gpu": "MI355X"}, SLURM | {"options": ["--gres=gpu:h100:2"]}, [], ["sm_90"] * 2, "cluster section"),
        ({}, SLURM | {"gpus": 2}, [], ["sm_90"] * 2, "which is a guess"),
    ],
)
def test_the_plan_is_for_the_gpus_that_are_named_and_says_which(dry_run, workload, cluster, flags, gpus, said):
    plan = dry_run({"workload": {"command": "train"} | workload, "cluster": cluster}, *flags, "--json", command="run")
    assert [gpu["arch"] for gpu in plan["gpus"]] == gpus
    assert said in plan["assumptions"][0]


def test_gpu_needs_a_dry_run_and_a_known_name(dry_run):
    for command in (["gate"], ["run"], ["profile"], ["replay", "bundle.zip"]):
        with pytest.raises(InputError, match="--gpu is for --dry-run"):
            CliRunner().invoke(app, [*command, "--gpu", "H100"], catch_exceptions=False)
    with pytest.raises(InputError, match=r"'H900' is not in the table, which has .*MI355X"):
        dry_run({"workload": {"command": "train"}}, "--gpu", "H900")


def test_thousands_of_ranks_take_no_more_lines_than_32_and_no_secret_is_shown(dry_run, monkeypatch):
    monkeypatch.setenv("MY_KEY", "hunter22-and-more")
    monkeypatch.setenv("PYTHONPATH", "/in/hunter22-and-more")
    spec = {"workload": "llama-3-8b-maxtext", "baseline": {"secrets": ["MY_KEY"]}}
    few, many = (dry_run(spec | {"cluster": SLURM | {"nodes": nodes, "processes": 8}}) for nodes in (4, 4096))
    assert abs(len(many) - len(few)) < 500 and "<script>" not in many
    assert "rank=32767 " in many and "and 32,764 more" in many and "JAX_LOCAL_DEVICE_IDS=$" in many
    whole = json.dumps(dry_run(spec | {"cluster": SLURM}, "--json")["arms"]["baseline"]["ranks"])
    assert "/in/<MY_KEY>" in few and "hunter22" not in few + whole


def test_several_cpu_processes_never_share_a_compile_cache_between_launches(dry_run):
    # Only the first would find its programs there, and MaxText's first step then deadlocks.
    spec = {"workload": {"command": "train"}, "cluster": SLURM}
    plans = [dry_run(spec, *flags, "--json", command="run") for flags in ([], ["--gpu", "H100"])]
    caches = [Path(plan["arms"]["baseline"]["ranks"][0]["env"]["JAX_COMPILATION_CACHE_DIR"]).name for plan in plans]
    assert caches == ["001-baseline-cache", "baseline-cache"]


def rerun(script, rank):
    env = os.environ | {"GONE": "here"}
    return json.loads(subprocess.run(["bash", script, str(rank)], env=env, capture_output=True, check=True).stdout)


def test_the_run_folder_keeps_what_ran_and_the_dry_run_foretold_it(dry_run, tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")
    words = ["a b; $(id)", "it's", "", "two\nlines"]
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    spec = {
        "workload": {"command": [sys.executable, "-c", SHOW, *words], "limits": {"nofile": most}},
        "baseline": {"env": {"TEXT": '`id` "$HOME"', "GONE": None}},
        "cluster": {"processes": 2},
    }
    foretold = dry_run(spec, "--out", "run", "--json", command="run")["arms"]["baseline"]["ranks"][1]
    done = CliRunner().invoke(app, ["run", "spec.yaml", "--out", "run"], catch_exceptions=False)
    assert (tmp_path / "run/launches/001-baseline").exists(), done.output
    [log] = tmp_path.glob("run/launches/001-baseline/rank-1.*.log")
    argv, env, *rest = json.loads(log.read_text().splitlines()[0])
    argv_again, env_again, *rest_again = rerun(log.with_name("commands.sh"), 1)
    assert (argv, rest) == (argv_again, rest_again) == (words, [foretold["cwd"], most])
    assert {name: env.get(name) for name in foretold["env"]} == {name: env_again.get(name) for name in foretold["env"]}
    chosen_later = {"MASTER_PORT", "JAX_COORDINATOR_ADDRESS", "PYTHONPATH", "PACELINE_RANK", "PATH"}
    assert {name for name, value in foretold["env"].items() if env.get(name) != value} <= chosen_later
    assert "/carried/paceline/agent" in (tmp_path / "run/request.txt").read_text()
    assert foretold["argv"][3:] == words


def test_the_commands_of_1000_unlike_ranks_stay_small_and_exact(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "hunter22-and-more")

    def words(rank):
        odd = ["$(id) *", "it's", "", "a-1"][rank % 4]
        return [
            f"--name=x-{rank // 8}_{rank}.json",
            odd,
            f"{rank % 8},9",
            *["--more"] * (rank == 500),
            "hunter22-and-more",
        ]

    shared = {"launch": "001-baseline", "cwd": str(tmp_path), "limits": {}, "folders": [], "cleanup": ["true"]}
    shared |= {"marker": str(tmp_path / "marker"), "secrets": ["MY_KEY"], "env": {"LONG": "x" * 5000}}
    ranks = [
        shared | {"rank": rank, "host": f"node{rank // 8}", "argv": [sys.executable, "-c", SHOW, *words(rank)]}
        for rank in range(1000)
    ]
    (launch := RunFolder(tmp_path).launch_folder("001-baseline")).mkdir(parents=True)
    save_commands(RunFolder(tmp_path), ranks)
    text = (launch / "commands.sh").read_text()
    assert len(text) < 120_000 and "hunter22" not in text
    for rank in (0, 1, 2, 500, 999):
        assert rerun(launch / "commands.sh", rank)[0] == [*words(rank)[:-1], "<MY_KEY>"]
