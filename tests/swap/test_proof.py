import re

import pytest

from paceline.records.evidence import Evidence, Library
from paceline.records.launch import Failure, Launch
from paceline.records.stack import PreparedStack
from paceline.records.swap import Copy, Origin, Swap
from paceline.spec.model import Spec
from paceline.stacks.swap import Proof, foresee_same_builds, prove, watched_libraries

OLD = Library(path="/opt/lib/librccl.so.1.0", build_id="41ab77")
NEW = Library(path="/clone/lib/librccl.so.1.0", build_id="9f2c55")


def swap(*new_ids, soname="librccl.so.1", source="/build"):
    copies = [Copy(path=f"/opt/lib/{soname}.0", old_id="41ab77", new_id=new_id) for new_id in new_ids]
    return Swap(soname=soname, origin=Origin(source=source, sha256="0" * 64), copies=copies)


def stacks(*candidate, baseline=()):
    swaps = {"baseline": baseline, "candidate": candidate or [swap("9f2c55")]}
    return {arm: PreparedStack(python="python", swaps=swaps[arm]) for arm in swaps}


def launch(arm, *ranks, per_node=1, banner=None, witness="proc", **fields):
    evidence = [
        Evidence(
            rank=rank,
            host=f"node{rank // per_node}",
            witness=witness,
            libraries=libraries,
            banners=[banner] if banner and rank == 0 else [],
        )
        for rank, libraries in enumerate(ranks)
    ]
    return Launch(name=arm, arm=arm, pair=0, evidence=evidence, **fields)


BASELINE = launch("baseline", *[[OLD]] * 4)


def test_each_arms_build_is_stated_with_its_nodes():
    launches = [BASELINE, launch("candidate", *[[NEW]] * 8, per_node=2)]
    assert prove(stacks(), launches) == Proof((), ("librccl.so.1: candidate 9f2c on 4/4 nodes; baseline 41ab",))


@pytest.mark.parametrize(
    ("ranks", "problem", "count"),
    [
        ([[]] * 4, "never loaded librccl.so.1", "did not load it"),
        ([[NEW], [NEW], [], [NEW]], "was not loaded on node2 (rank 2).", "9f2c on 3/4"),
        ([[NEW], [OLD], [NEW], [NEW]], "not loaded on node1 (rank 1), but /opt/lib/librccl.so.1.0 (41ab)", "3/4"),
        ([[NEW], [NEW], [NEW], [NEW, OLD]], "on node3 (rank 3) beside the old copy", "9f2c on 4/4"),
        ([[OLD]] * 4, "was not loaded on node0 (rank 0), node1", "candidate 41ab"),
        ([[Library(path=NEW.path)]] * 4, "was not loaded", "candidate unreadable"),
    ],
)
def test_anything_but_the_new_build_alone_in_every_process_is_a_problem(ranks, problem, count):
    proof = prove(stacks(), [BASELINE, launch("candidate", *ranks)])
    [found] = proof.problems
    assert problem in found
    assert count in proof.statements[0]


def test_one_bad_launch_among_good_ones_is_a_problem():
    assert prove(stacks(), [BASELINE, launch("candidate", [NEW]), launch("candidate", [])]).problems


@pytest.mark.parametrize("baseline", [[], [swap("9f2c55", source="/rebuilt")]])
def test_a_library_compared_with_itself_is_a_problem(baseline):
    proof = prove(stacks(baseline=baseline), [launch("baseline", [NEW]), launch("candidate", [NEW])])
    [problem] = proof.problems
    assert "Both arms loaded the same librccl.so.1 (9f2c)" in problem


def test_a_swap_that_the_candidate_inherits_is_common_ground():
    both = stacks(baseline=[swap("9f2c55")])
    assert not prove(both, [launch("baseline", [NEW]), launch("candidate", [NEW])]).problems


def test_a_banner_from_rank_0_alone_that_both_builds_share_is_no_fault():
    banner = "node0:7:7 [0] NCCL INFO RCCL version : 2.30.7-develop:1b64803+"
    launches = [launch("baseline", [OLD], [OLD], banner=banner), launch("candidate", [NEW], [NEW], banner=banner)]
    proof = prove(stacks(), launches)
    assert not proof.problems
    assert proof.statements[1].count("RCCL version : 2.30.7-develop:1b64803+") == 2


def test_a_banner_is_no_proof():
    assert prove(stacks(), [BASELINE, launch("candidate", [], banner="RCCL version : 2.30.7")]).problems


def test_processes_that_were_not_seen_prove_nothing():
    [problem] = prove(stacks(), [launch("baseline", [], witness="start"), launch("candidate", [NEW])]).problems
    assert "baseline's processes could not be read" in problem


def test_a_crash_is_left_to_the_verdict():
    crashed = launch("candidate", [], failure=Failure(kind="crash", detail="exit 1"))
    assert not prove(stacks(), [BASELINE, crashed]).problems


def test_without_a_build_id_each_copys_hash_stands_for_the_build():
    ranks = [[Library(path=NEW.path, sha256=digest)] for digest in ("aaaa11", "bbbb22")]
    proof = prove(stacks(swap("aaaa11", "bbbb22")), [BASELINE, launch("candidate", *ranks)])
    assert proof == Proof((), ("librccl.so.1: candidate aaaa on 2/2 nodes; baseline 41ab",))


def test_an_artifact_may_also_hold_unused_and_unchanged_libraries():
    same = Library(path="/opt/lib/libsame.so.1.0", build_id="5a5a")
    swaps = swap("9f2c55"), swap("5a5a", soname="libsame.so.1"), swap("00", soname="libidle.so.1")
    launches = [launch("baseline", [OLD, same]), launch("candidate", [NEW, same])]
    assert not prove(stacks(*swaps), launches).problems
    assert prove(stacks(*swaps[1:]), launches).problems
    # A new helper does not excuse an RCCL that was never loaded.
    launches = [launch("baseline", [same.model_copy(update={"build_id": "01"})]), launch("candidate", [same])]
    assert "never loaded librccl" in prove(stacks(*swaps), launches).problems[0]


def test_builds_that_start_alike_are_told_apart():
    near = Library(path=OLD.path, build_id="9f2c56")
    [statement] = prove(stacks(), [launch("baseline", [near]), launch("candidate", [NEW])]).statements
    assert statement.endswith("9f2c55 on 1/1 nodes; baseline 9f2c56")


def test_a_baseline_alone_and_a_run_with_no_swap():
    alone = {"baseline": stacks()["candidate"]}
    assert prove(alone, [launch("baseline", [NEW])]) == Proof((), ("librccl.so.1: baseline 9f2c on 1/1 nodes",))
    assert prove(alone, [launch("baseline", [OLD])]).problems
    assert prove({"baseline": stacks()["baseline"]}, [BASELINE]) == Proof()


def test_every_name_of_the_library_is_watched_and_no_plugin():
    [pattern] = watched_libraries(stacks())
    names = ["librccl.so", "librccl.so.1", "librccl.so.1.0.70200", "librccl-net.so", "librccl.so.10"]
    assert [name for name in names if re.match(pattern, name)] == names[:3]


def with_second_copy(first, **fields):
    second = Copy(path="/devel/librccl.so.1", old_id="d21d58", new_id=first.copies[0].new_id, **fields)
    return first.model_copy(update={"copies": (*first.copies, second)})


@pytest.mark.parametrize(
    ("candidate", "baseline", "env", "build"),
    [
        ([swap("41ab77")], [], {}, "41ab"),
        ([swap("9f2c55")], [swap("9f2c55", source="/other")], {}, "9f2c"),
        ([swap("41ab77"), swap("9f2c55", soname="libhelper.so.1")], [], {}, "41ab"),
        ([swap("9f2c55")], [], {}, None),
        ([with_second_copy(swap("41ab77"))], [], {}, None),
        ([with_second_copy(swap("41ab77"), already_missing=["libamd_smi.so.26"])], [], {}, "41ab"),
        ([swap("41ab77")], [swap("9f2c55", source="/other")], {}, None),
        ([swap("41ab77")], [swap("41ab77")], {}, None),
        ([swap("41ab77")], [], {"LD_LIBRARY_PATH": "/elsewhere"}, None),
        ([swap("41ab77", soname="liba.so.1"), swap("9f2c55", soname="libb.so.1")], [], {}, None),
    ],
)
def test_the_same_build_is_foreseen_only_where_the_files_prove_it(candidate, baseline, env, build):
    spec = Spec.model_validate({"folder": ".", "workload": {}, "baseline": {"env": env}, "candidate": {}})
    found = foresee_same_builds(spec, stacks(*candidate, baseline=baseline))
    expected = [f"Both arms loaded the same librccl.so.1 ({build})"] if build else []
    assert [problem.partition(",")[0] for problem in found] == expected
