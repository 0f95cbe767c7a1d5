"""From a spec to each rank's command, and how ranks know each other."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, paceline_json

from paceline.frameworks.base import OptionError, Placement
from paceline.frameworks.collectives import FRAMEWORK
from paceline.frameworks.scripts.mpi import TOKEN, authenticate, split_arguments
from paceline.records.evidence import Gpu
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Workload


def planned(options, *, command=(), **cluster):
    workload, cluster = Workload(framework="nccl-tests", command=command, options=options), ClusterSpec(**cluster)
    FRAMEWORK.check(workload, cluster)
    gpus = (Gpu.model_construct(),) * 8
    place = Placement("python3", cluster, gpus, 0, "node0", 1234, Path("/out"), Path("/cache"), cluster.processes)
    return split_arguments(list(FRAMEWORK.invoke(workload, place).argv[5:]))


def test_each_operation_runs_its_own_program_with_each_type_and_reduction():
    options = {"operations": "all_reduce,alltoall", "datatype": ["float", "half"], "op": ["sum", "max"]}
    mpirun, tests = planned(options, command=("numactl", "-l", "--", "build/sendrecv_perf"))
    assert mpirun == []
    assert [" ".join([name, command[3], *command[-2:]]) for name, command in tests] == [
        "all_reduce build/all_reduce_perf --datatype=float --op=sum",
        "all_reduce build/all_reduce_perf --datatype=float --op=max",
        "all_reduce build/all_reduce_perf --datatype=half --op=sum",
        "all_reduce build/all_reduce_perf --datatype=half --op=max",
        "alltoall build/alltoall_perf --datatype=float --op=sum",
        "alltoall build/alltoall_perf --datatype=half --op=sum",
    ]


@pytest.mark.parametrize(("processes", "each"), [(1, 8), (2, 4), (8, 1)])
def test_a_nodes_processes_share_out_its_gpus(processes, each):
    mpirun, [(_, command)] = planned({"mpirun": "/opt/ompi/bin/mpirun -v"}, nodes=2, processes=processes)
    assert (mpirun, command[-1]) == (["/opt/ompi/bin/mpirun", "-v"], f"--ngpus={each}")


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ({"operations": ["allreduce"]}, (), "Did you mean 'all_reduce'"),
        ({"operations": []}, (), "a name or a list of names"),
        ({"datatype": [16]}, (), "a name or a list of names"),
        ({"operations": ["alltoall"]}, ("./run.sh",), "names no program"),
        ({"mpirun": "--bind-to numa"}, (), "needs a command"),
        ({"mpirun": "mpirun 'x"}, (), "needs a command"),
    ],
)
def test_bad_options_are_refused(options, command, message):
    with pytest.raises(OptionError, match=message):
        planned(options, command=command, nodes=2)


@pytest.mark.parametrize(
    ("token", "role", "admitted"), [(b"ours", b"rank", True), (b"other", b"rank", False), (b"ours", b"first", False)]
)
def test_both_ends_must_know_the_token_and_have_their_own_role(token, role, admitted):
    first, second = socket.socketpair()
    with first, second, ThreadPoolExecutor() as threads:
        ends = [
            threads.submit(authenticate, first, b"ours", b"first", b"rank"),
            threads.submit(authenticate, second, token, role, b"first" if role == b"rank" else b"rank"),
        ]
        assert [isinstance(end.exception(), PermissionError) for end in ends] == [not admitted] * 2


def test_the_example_is_planned_and_its_token_not_shown():
    code, plan = paceline_json(
        "gate", ROOT / "examples/collectives.yaml", "--dry-run", "--set", "candidate.libraries=[]"
    )
    ranks = plan["arms"]["candidate"]["ranks"]
    assert (code, len(ranks)) == (0, 32)
    assert sum(word.startswith("--test=") for word in ranks[-1]["argv"]) == 8
    assert "--ngpus=1" in ranks[-1]["argv"]
    assert TOKEN not in ranks[-1]["env"]
    assert f"{TOKEN}=" not in json.dumps(ranks).replace(f"APPTAINERENV_{TOKEN}=$", "")
