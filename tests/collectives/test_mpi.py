"""Gates of real MPI programs, with real Open MPI."""

import json
import re
import shutil
from pathlib import Path

import pytest
from containers import base_image, derive, podman, sh  # noqa: F401
from libraries import write
from mpi_programs import build_tests, nccl, open_mpi_files, sweep
from support import paceline_json

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_tests(tmp_path_factory.mktemp("tests"))


def launch(folder, workload, command="gate", **sections):
    spec = {"workload": workload, "cluster": {"nodes": 2}, "gate": {"launch_noise": "0.3%"}} | sections
    write(folder / "spec.json", json.dumps(spec, default=str))
    code, result = paceline_json(command, "spec.json", "--out", "run", cwd=folder, env={"OF_THIS_TEST": str(folder)})
    assert not left_behind(folder)
    return code, result


def left_behind(folder):
    def is_ours(process):
        try:
            return f"OF_THIS_TEST={folder}\0".encode() in (process / "environ").read_bytes()
        except OSError:
            return False

    names = [(each / "comm").read_text() for each in Path("/proc").glob("[0-9]*") if is_ours(each)]
    return [name for name in names if re.search("orted|mpirun|_perf|^sh", name)]


def test_one_slow_size_of_one_operation_and_type_is_found_with_the_swap_on_every_rank(tmp_path, program):
    workload = sweep(program, operations=["all_reduce", "all_gather"], datatype=["float", "half"])
    candidate = {"libraries": [nccl(tmp_path / "new", 1.25)], "env": {"GREETING": "a b"}}
    code, result = launch(tmp_path, workload, candidate=candidate, cluster={"nodes": 2, "processes": 2})
    assert (code, len(result["measures"])) == (1, 8), result["reasons"]
    slower = {each["name"]: each["ratio"] for each in result["measures"] if each["verdict"] != "pass"}
    assert slower == {"all_gather half 4194304 bytes": pytest.approx(0.8, 0.001)}
    assert "on 2/2 nodes; baseline" in str(result["notes"])
    for rank in range(4):
        [log] = tmp_path.glob(f"run/launches/002-candidate/rank-{rank}.*.log")
        assert re.findall("MPI rank.*", log.read_text()) == [f"MPI rank {rank} is RANK={rank} with GREETING=a b"] * 4
    page = (tmp_path / "run/report.html").read_text()
    titles = re.findall(r">(all_\w+ (?:float|half))</text>", page)
    assert titles == ["all_gather half", "all_reduce float", "all_reduce half", "all_gather float"]
    stored = [file.read_text() for file in (tmp_path / "run").rglob("*.*") if file.suffix in (".sh", ".json", ".log")]
    assert not re.search(r"MPI_TOKEN\W+[0-9a-f]{64}", "".join(stored))


@pytest.mark.parametrize(
    ("fault", "verdict", "reason"),
    [
        ("crash", ("regression", "crash"), r"rank 1 on \S+ was killed by SIGKILL"),
        ("wrong", ("regression", "loss"), "got 1 values wrong at 1048576 bytes"),
        ("short", ("invalid", None), "only the former has 4194304 bytes"),
    ],
)
def test_a_faulty_candidate_does_not_pass(tmp_path, program, fault, verdict, reason):
    _, result = launch(tmp_path, sweep(program, datatype="half", run_cycles=3), candidate={"env": {"FAULT": fault}})
    assert (result["verdict"], result["cause"]) == verdict, result["reasons"]
    assert re.search(reason, " ".join(result["reasons"]))


def test_a_rank_that_hangs_is_ended(tmp_path, program):
    _, result = launch(tmp_path, sweep(program), "run", baseline={"env": {"FAULT": "hang"}}, gate={"hang_timeout": 2})
    assert "hung" in result["reasons"][0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mpirun": "/opt/none/mpirun"}, "'/opt/none/mpirun' was not found"),
        ({"operations": ["broadcast"]}, "broadcast_perf' was not found"),
        ({"datatype": "bf16"}, "ran with the datatype float, as it knows no bf16"),
    ],
)
def test_what_is_missing_is_named(tmp_path, program, options, reason):
    _, result = launch(tmp_path, sweep(program, run_cycles=1, **options), "run")
    assert reason in result["reasons"][0]


def test_tests_that_were_built_without_mpi_are_not_trusted(tmp_path):
    _, result = launch(tmp_path, sweep(build_tests(tmp_path, compiler=["cc"]), run_cycles=1), "run")
    assert "Build the tests with MPI=1" in result["reasons"][0]


def test_a_table_of_too_few_ranks_is_not_trusted(tmp_path):
    alone = build_tests(tmp_path, compiler=["cc"])
    script = write(tmp_path / "run.sh", f'#!/bin/sh\n[ "$RANK" != 0 ] || exec {alone} "$@"\n')
    script.chmod(0o755)
    _, result = launch(tmp_path, sweep(script, run_cycles=1), "run")
    assert "lists the devices of 1 of its 2 ranks" in result["reasons"][0]


def test_a_program_that_prints_only_rows_and_ends_at_once_is_judged(tmp_path, program):
    workload = sweep(program, run_cycles=1) | {"env": {"FAULT": "plain"}}
    candidate = {"libraries": [nccl(tmp_path / "new", 1.25)]}
    code, result = launch(tmp_path, workload, candidate=candidate, cluster={"processes": 2})
    assert (code, len(result["measures"])) == (0, 2), result["reasons"]


def test_a_later_test_with_its_own_copy_of_the_library_leaves_the_swap_unproven(tmp_path):
    first = build_tests(tmp_path, compiler=["cc"])
    (static := first.with_name("all_gather_perf")).unlink()
    code = write(tmp_path / "own.c", "double microseconds(char *program, char *type, long bytes) { return 50; }")
    sh("cc", Path(__file__).with_name("perf.c"), code, "-o", static)
    workload, candidate = sweep(first, operations=["all_reduce", "all_gather"]), {"libraries": [nccl(tmp_path, 1.25)]}
    _, result = launch(tmp_path, workload, candidate=candidate, cluster={})
    assert result["verdict"] == "invalid"
    assert "it had no swapped library, and all_reduce had" in result["reasons"][0]


def test_an_image_brings_its_own_mpi(tmp_path, program, base_image):  # noqa: F811
    for path, content in open_mpi_files().items():
        (file := tmp_path / f"root{path}").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        file.chmod(0o755)
    shutil.copytree(program.parents[1], tmp_path / "root/usr/local")
    image = derive("localhost/paceline-test-mpi:1", "COPY . /", context=tmp_path / "root")
    try:
        code, result = launch(
            tmp_path,
            sweep("all_gather_perf", datatype="half", run_cycles=20),
            baseline={"image": image},
            candidate={"libraries": [nccl(tmp_path / "new", 1.25)]},
            cluster={"nodes": 2, "runtime": "podman"},
        )
    finally:
        sh("podman", "untag", image)
    assert code == 1, result["reasons"]
    assert [(each["name"], each["verdict"]) for each in result["measures"]] == [
        ("1048576 bytes", "pass"),
        ("4194304 bytes", "regression"),
    ]
    assert "on 2/2 nodes; baseline" in str(result["notes"])
