"""Refs and private folders in an image and in a Slurm job."""

import json

import pytest
from containers import base_image, podman  # noqa: F401
from slurm_cluster import slurm, slurm_daemons  # noqa: F401

pytestmark = pytest.mark.full

WRITES = """
assert Path("data/ignored.txt").read_text() == "mine"
Path("../checkpoint-" + os.environ["RANK"]).touch(exist_ok=False)
Path("data/checkpoint-" + os.environ["RANK"]).touch(exist_ok=False)
"""


def test_in_an_image(package, base_image):  # noqa: F811
    package.write(package.script(WRITES, "../bench.py") | {"data/ignored.txt": "mine"})
    before = package.state()
    baseline = {"image": base_image, "env": {"PYTHONPATH": f"{package.path}/src"}}
    result = package.gate("python ../bench.py", baseline=baseline, cluster={"runtime": "podman"})
    assert (result.ratio, package.state()) == (pytest.approx(0.5), before), result


def test_a_queued_job_runs_the_tree_as_it_was_when_it_was_submitted(repo, slurm):  # noqa: F811
    repo.commit(repo.script(WRITES))
    spec = repo.spec(cluster={"kind": "slurm", "nodes": 2, "options": ["--begin=now+3"]})
    repo.write({"model.py": "SECONDS = 2.0", "data/ignored.txt": "mine", "spec.json": json.dumps(spec)})
    _, status = slurm.paceline_json("gate", "spec.json", "--out", "run", "--detach", cwd=repo.path)
    repo.commit({"model.py": "SECONDS = 1.0", "data/ignored.txt": "edited"})
    code, result = slurm.paceline_json("attach", status["run"])
    assert (code, result["ratio"]) == (1, pytest.approx(0.5)), result
    assert not [*repo.path.glob("run/.sources"), *repo.path.glob("run/.work"), *repo.path.rglob("checkpoint*")]
