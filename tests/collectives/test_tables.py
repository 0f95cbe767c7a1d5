"""Logs that hold several tables: read, compared and reported."""

import io
import re
from types import SimpleNamespace

import pytest
from rich.console import Console

import paceline
from paceline.frameworks.collectives import FRAMEWORK
from paceline.frameworks.collectives.tables import read_tables
from paceline.launch.ranks.collective_tests import collective_problems
from paceline.records.steps import by_measure
from paceline.reports.terminal import gate_summary
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Workload

SIZES = (1024, 1 << 20)


def table(operation=None, dtype="float", *, op="sum", ranks=2, sizes=SIZES, slow=None, wrong=None, bus=1):
    lines = [f"# Collective test starting: {operation}_perf"] if operation else []
    lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 1048576", "# Using devices"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid {rank + 70:6} on node{rank} device  0 [0:1:0] H100" for rank in range(ranks)
    ]
    for size in sizes * 3:
        time = (20 + size / 1e5) * (1.25 if size == slow else 1)
        half = f"{time:9.2f} {size / time / 1e3:7.2f} {bus * size / time / 1e3:7.2f} {int(size == wrong):6}"
        lines.append(f"{size:12} {size // 4:12} {dtype:>8} {op:>6}     -1 {half} {half}")
    return "\n".join(lines) + "\n"


@pytest.fixture
def compare(tmp_path):
    def compared(baseline, candidate, **options):
        (tmp_path / "baseline.log").write_text(baseline)
        (tmp_path / "candidate.log").write_text(candidate)
        return paceline.compare(tmp_path / "baseline.log", tmp_path / "candidate.log", launch_noise="0.2%", **options)

    return compared


@pytest.mark.parametrize(
    ("tables", "series"),
    [
        ([("all_reduce",)], [""]),
        ([("all_reduce",), ("all_reduce",)], [""]),
        ([("all_reduce",), ("all_reduce", "half")], ["float ", "half "]),
        ([("all_reduce",), ("reduce_scatter",)], ["all_reduce ", "reduce_scatter "]),
        ([(), ()], ["table 1 ", "table 2 "]),
    ],
)
def test_a_measure_is_named_by_what_tells_it_from_the_others(compare, tables, series):
    log = "".join(table(*each) for each in tables)
    result = compare(log, log)
    assert result.verdict == "pass"
    assert [each.name for each in result.measures] == [f"{name}{size} bytes" for name in series for size in SIZES]


@pytest.mark.parametrize(
    ("last", "name"),
    [
        ({"operation": "reduce_scatter"}, "reduce_scatter"),
        ({"operation": "all_reduce", "op": "max"}, "max"),
        ({}, "table 4"),
    ],
)
def test_one_slow_size_is_not_hidden_by_the_other_tables(compare, last, name):
    others = table(last and "all_reduce") * 3
    result = compare(others + table(**last), others + table(**last, slow=1024))
    assert [each.name for each in result.measures if each.verdict == "regression"] == [f"{name} 1024 bytes"]


def test_tables_without_names_in_a_folder_stay_apart(tmp_path):
    (tmp_path / "a.log").write_text(table())
    (tmp_path / "b.log").write_text(table(slow=1024))
    sizes = by_measure(paceline.read_log(tmp_path).sizes)
    assert sizes["table 2 1024 bytes"][0].seconds == pytest.approx(1.25 * sizes["table 1 1024 bytes"][0].seconds, 0.001)


def test_repeats_of_an_all_reduce_without_a_name_are_cycles(compare):
    all_reduce, scatter = table(ranks=8, bus=14 / 8), table(ranks=8, bus=7 / 8)
    assert [each.name for each in compare(all_reduce * 2, all_reduce * 3).measures] == [f"{n} bytes" for n in SIZES]
    assert len(compare(all_reduce + scatter, all_reduce + scatter).measures) == 4


def test_processes_with_the_same_id_and_host_are_counted():
    log = re.sub(r"Pid +\d+ on \S+", "Pid 7 on localhost", table(ranks=4)).replace("nGpus 1", "nGpus 2")
    assert read_tables(log.splitlines())[0].listed_processes == 2


@pytest.mark.parametrize(
    ("mapped", "identified", "problem"),
    [(1, 1, ""), (1, 0, "rank 1 ended before its /lib/libnccl.so.2 could be"), (0, 1, "rank 1 finished 0 of 1 test")],
)
def test_a_rank_whose_library_was_never_seen_is_not_trusted(mapped, identified, problem):
    line, library = 'paceline: test 1 of 1 had mapped ["/lib/libnccl.so.2"]', SimpleNamespace(path="/lib/libnccl.so.2")

    def rank(name, lines, libraries):
        return SimpleNamespace(name=name, lines=lines, evidence=SimpleNamespace(libraries=libraries))

    spec, workload = SimpleNamespace(cluster=ClusterSpec(nodes=2)), Workload(framework="nccl-tests")
    plan = SimpleNamespace(arm="candidate", framework=FRAMEWORK, workload=workload, spec=spec, libraries=["libnccl"])
    first = rank("rank 0", [*table().splitlines(), line], [library])
    ranks = [first, rank("rank 1", [line] * mapped, [library] * identified)]
    problems = list(collective_problems(SimpleNamespace(plan=plan, ranks=ranks)))
    assert [problem in each for each in problems] == [True] * bool(problem)


def test_the_heading_of_a_large_job_is_read(tmp_path):
    (tmp_path / "job.log").write_text(table("alltoall", "bfloat16", op="none", ranks=1024))
    size = paceline.read_log(tmp_path / "job.log").sizes[0]
    assert (size.operation, size.dtype, size.reduction, size.ranks) == ("alltoall", "bfloat16", "", 1024)


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        (table("all_reduce"), "only the former has all_reduce 1024 bytes"),
        (table("all_reduce") + table("alltoall", sizes=SIZES[:1]), "only the former has alltoall 1048576 bytes"),
        (table("all_reduce", "half") + table("alltoall", "half"), "the data type is float in"),
        (table("all_reduce") + table("alltoall", ranks=1), "the number of GPUs is 2 in"),
        (table("all_reduce") + table("alltoall").replace("20.01", " 0.00"), "only the former has alltoall 1024 bytes"),
    ],
    ids=["operation", "size", "type", "ranks", "time"],
)
def test_a_candidate_that_did_other_work_is_invalid(compare, candidate, reason):
    result = compare(table("all_reduce") + table("alltoall"), candidate)
    assert result.verdict == "invalid"
    assert reason in result.reasons[0]


def test_another_type_can_be_declared(compare):
    assert compare(table(), table(dtype="half"), different_work=True).verdict == "pass"


def test_wrong_values_are_placed(compare):
    result = compare(table("all_reduce") + table("alltoall"), table("all_reduce") + table("alltoall", wrong=1024))
    assert (result.verdict, result.cause) == ("regression", "loss")
    assert "at alltoall 1024 bytes" in result.reasons[0]


def test_a_launch_that_lost_a_row_is_pooled_with_the_same_sizes(tmp_path):
    first, last = table("all_reduce"), table("alltoall")
    logs = {"a": first + last, "b": re.sub(r".*-1 .*\n", "", first, count=1) + last, "c": first + last}
    for name, text in logs.items():
        (tmp_path / name).write_text(text)
    result = paceline.compare([tmp_path / "a", tmp_path / "b"], tmp_path / "c", launch_noise="0.2%")
    assert [each.ratio for each in result.measures] == pytest.approx([1] * 4)


def test_a_terminal_shows_the_worst_of_a_hundred_measures(compare):
    sizes = tuple(1 << power for power in range(5, 30))
    others = table("all_reduce", sizes=sizes) + table("all_gather", sizes=sizes) + table("reduce", sizes=sizes)
    result = compare(others + table("alltoall", sizes=sizes), others + table("alltoall", sizes=sizes, slow=1 << 29))
    Console(file=(screen := io.StringIO()), width=160).print(gate_summary(result))
    rows = [line for line in screen.getvalue().splitlines() if "GB/s" in line]
    assert len(rows) == 12
    assert rows[0].split()[:2] == ["alltoall", str(1 << 29)]
    assert "the worst 12 of 100 measures (99 pass, 1 regression)" in screen.getvalue()
