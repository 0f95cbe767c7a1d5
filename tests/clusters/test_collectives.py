"""MPI across hosts that are really apart."""

import pytest
from mpi_programs import build_tests, nccl, sweep

pytestmark = pytest.mark.full


@pytest.mark.parametrize("site", ["slurm", "ssh"], indirect=True)
def test_a_slower_library_is_found_across_hosts(site):
    build_tests(site.folder)
    nccl(site.folder / "new", 1.25)
    workload = sweep("bin/all_reduce_perf", operations=["all_reduce", "all_gather"], datatype="half", run_cycles=15)
    spec = site.write_spec(workload=workload, gate={"start_timeout": 90}, candidate={"libraries": ["new/libnccl.so.2"]})
    code, result = site.run("gate", spec, "--out", site.out)
    assert code == 1, result["reasons"]
    assert [each["name"] for each in result["measures"] if each["verdict"] == "regression"] == [
        "all_gather 4194304 bytes"
    ]
    assert "on 2/2 nodes; baseline" in str(result["notes"])
    [log] = site.out.glob("launches/002-candidate/rank-0.*.log")
    assert len({line.split()[8] for line in log.read_text().splitlines() if line.startswith("#  Rank")}) == 2
