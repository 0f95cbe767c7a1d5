"""Checking the nodes, and getting images to them."""

import shutil

import libraries as parts
import pytest
from containers import base_image, derive, podman, podman_env, push, serve_registry, sh  # noqa: F401
from slurm_cluster import HEAD_ADDRESS, NODES, eventually

pytestmark = pytest.mark.full


@pytest.fixture
def stores(slurm, podman, tmp_path_factory):  # noqa: F811
    """The first two nodes each get an empty image store of their own."""
    envs = {node: podman_env(tmp_path_factory.mktemp(node)) for node in NODES[:2]}
    for node, env in envs.items():
        slurm.set_env(node, CONTAINERS_STORAGE_CONF=env["CONTAINERS_STORAGE_CONF"])
    return lambda node, *args: sh("env", *(f"{key}={value}" for key, value in envs[node].items()), "podman", *args)


def test_doctor_gives_a_line_for_each_node_and_names_the_one_that_is_cut_off(slurm, write_spec, tmp_path):
    code, result = slurm.paceline_json("doctor", write_spec(), cwd=tmp_path)
    assert (code, [(check["name"], check["status"]) for check in result["checks"]]) == (0, [(n, "ok") for n in NODES])
    block = "[ $(hostname) != n3 ] || for n in 1 2 4; do ip route add unreachable 10.77.0.$n; done"
    try:
        code, result = slurm.paceline_json("doctor", write_spec(cluster={"setup": [block]}), cwd=tmp_path)
    finally:
        slurm.sh("ip", "route", "flush", "type", "unreachable", host="n3")
    assert (code, [check["name"] for check in result["checks"] if check["status"] == "failed"]) == (3, ["n3"])
    assert not slurm.jobs()


def test_a_limit_that_the_workload_needs_is_checked_first(slurm, write_spec, tmp_path):
    code, result = slurm.paceline_json("gate", write_spec(), "--set", "workload.limits.nofile=2000000000", cwd=tmp_path)
    assert (code, result["pairs"]) == (3, 0) and "hard limit on open files" in result["reasons"][0]


def test_a_node_without_its_runtime_is_named_or_replaced(slurm, write_spec, base_image, tmp_path):  # noqa: F811
    (tmp_path / "bin").mkdir()
    for program in ("sh", "srun"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    (tmp_path / "bin/enroot").symlink_to(shutil.which("echo"))
    slurm.set_env("n2", PATH=tmp_path / "bin")
    spec = write_spec(cluster={"nodes": 3, "runtime": "podman"}, workload={"command": ["python3", "train.py"]})
    arguments = "run", spec, "--set", f"baseline.image={base_image}"
    code, result = slurm.paceline_json(*arguments, cwd=tmp_path)
    assert code == 3 and "Node n2 is not ready: podman does not work" in result["reasons"][0], result
    assert "enroot does: set cluster.runtime to it" in result["reasons"][0]
    assert not slurm.jobs()
    done = slurm.paceline(*arguments, "--set", "cluster.replace_bad_nodes=1", cwd=tmp_path)
    assert done.returncode == 0 and "Excluded n2" in done.stderr, done.stderr + done.stdout


def test_a_swap_reaches_each_nodes_store_and_no_container_outlives_a_cancel(slurm, stores, base_image, tmp_path):  # noqa: F811
    parts.rocm_wheels(tmp_path / "root/usr/local/lib/python3.11/dist-packages")
    image = derive("localhost/paceline-test-slurm:1", "COPY . /", context=tmp_path / "root")
    slower = parts.artifact(tmp_path / "build", step_ms=25)
    cluster = {"kind": "slurm", "nodes": 2, "runtime": "podman"}
    options = {"baseline": {"image": image}, "cluster": cluster, "gate": {"launch_noise": "0.5%"}}
    spec = parts.spec_file(tmp_path, [slower], command=parts.training(), **options)
    code, result = slurm.paceline_json("gate", spec, cwd=tmp_path)
    assert (code, result["ratio"]) == (1, pytest.approx(0.8)), result
    assert "on 2/2 nodes; baseline" in str(result["notes"])
    assert len(set(stores("n2", "images", "--all", "--quiet").split())) == 2
    process = slurm.start("gate", spec, "--set", "workload.command=[sleep, '600']", cwd=tmp_path)
    eventually(lambda: stores("n2", "ps", "--quiet"))
    process.terminate()
    process.communicate(timeout=90)
    eventually(lambda: not stores("n1", "ps", "--all", "--quiet") + stores("n2", "ps", "--all", "--quiet"), 30)
    assert not list(tmp_path.rglob("*.tar"))


def test_nodes_pull_by_digest_from_a_registry(slurm, stores, write_spec, base_image, tmp_path):  # noqa: F811
    with serve_registry(tmp_path, host=HEAD_ADDRESS, enter=slurm.on("head")) as registry:
        slurm.sh("podman", "push", "--tls-verify=false", base_image, f"docker://{registry}/base:1")
        spec = write_spec(cluster={"nodes": 2, "runtime": "podman"}, workload={"command": ["python3", "train.py"]})
        done = slurm.paceline("run", spec, "--set", f"baseline.image=http://{registry}/base:1", cwd=tmp_path)
    assert done.returncode == 0 and "Pulling" in done.stderr, done.stderr + done.stdout
    assert stores("n2", "images", "--quiet")
