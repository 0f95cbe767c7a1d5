"""The files that CI servers and dashboards read, as their parsers see them."""

import csv
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import sample_runs
from hypothesis import example, given
from hypothesis import strategies as st
from junitparser import Error, Failure, JUnitXml
from markdown_it import MarkdownIt

import paceline
from paceline.experiments.follow import cancel_run
from paceline.experiments.publish import publish, publish_interrupted
from paceline.launch.differences import find_differences
from paceline.launch.plan import plan_arms
from paceline.records.image import Image
from paceline.records.result import Difference, GateResult, SuiteResult
from paceline.records.run import Job
from paceline.records.stack import PreparedStack
from paceline.reports.junit import render_junit
from paceline.reports.markdown import render_suite_summary, render_summary
from paceline.reports.page.details import stack_table
from paceline.reports.text import one_line
from paceline.spec.load import load_spec
from paceline.store.folder import add_members, create_run_folder

MADENGINE_HEADER = (
    "model,n_gpus,nnodes,gpus_per_node,training_precision,pipeline,args,tags,docker_file,base_docker,docker_sha,"
    "docker_image,git_commit,machine_name,deployment_type,launcher,gpu_architecture,performance,metric,"
    "relative_change,status,build_duration,test_duration,dataname,data_provider_type,data_size,"
    "data_download_duration,build_number,additional_docker_run_options"
)
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def figures(folder):
    return {(row["model"], row["metric"]): row["performance"] for row in rows(folder.results_csv)}


def cases(path):
    (suite,) = JUnitXml.fromfile(str(path))
    return suite, {case.name: [(type(each), each.type) for each in case.result] for case in suite}


@pytest.mark.parametrize(
    ("verdict", "shown"),
    [
        ("pass", []),
        ("regression", [(Failure, "regression")]),
        ("invalid", [(Error, "invalid")]),
        ("inconclusive", [(Error, "inconclusive")]),
    ],
)
def test_only_a_pass_is_green_in_junit(store, verdict, shown):
    folder = store(sample_runs.regression())
    publish(folder, GateResult(verdict=verdict, seconds=300))
    suite, found = cases(folder.junit)
    assert found == {"llama-8b": shown}
    assert (suite.tests, suite.failures + suite.errors, suite.time) == (1, len(shown), 300)


def test_a_regression_in_each_file(store):
    run = sample_runs.regression(ranks=32)
    folder = store(run, workload={"options": {"dtype": "bfloat16", "batch": 8}})
    assert publish(folder, run.result).notes == ()
    summary = folder.summary.read_text()
    assert summary.startswith("## llama-8b \N{EM DASH} Regression: the candidate is 4.8% slower\n")
    assert "- Interval: 0.931 to 0.968 (3.2 to 6.9% slower) at an unrecorded confidence\n" in summary
    assert "| env | NCCL_ALGO | (unset) | Ring \\[profile h100\\] |" in summary
    assert folder.perf_csv.read_text().partition("\n")[0] == MADENGINE_HEADER
    assert folder.results_csv.read_text().partition("\n")[0] == "model,performance,metric"
    baseline, candidate = (row for row in rows(folder.perf_csv) if row["metric"] == "tok_per_s_per_gpu")
    assert (baseline["model"], baseline["performance"], baseline["status"]) == ("llama-8b_baseline", "8192", "SUCCESS")
    assert (candidate["performance"], candidate["status"]) == ("7802", "FAILURE")
    setting = ("n_gpus", "nnodes", "gpus_per_node", "gpu_architecture", "training_precision", "args")
    assert [baseline[key] for key in setting] == ["32", "4", "8", "sm_90", "bfloat16", "dtype=bfloat16 batch=8"]
    assert float(figures(folder)["llama-8b_candidate", "seconds_per_step"]) == pytest.approx(0.525, rel=0.005)


@pytest.mark.parametrize("added", [{"name": "localhost/paceline:ab12"}, {"overlays": ("/layer",)}, {"file": "new.sif"}])
def test_a_swapped_image_is_never_labelled_with_its_bases_tag_alone(store, added):
    base = Image(reference="rocm/jax:1", runtime="podman", id="sha256:base")
    images = {"baseline": base, "candidate": base.derived(id="sha256:new", **added)}
    stacks = {arm: PreparedStack(python="python3", image=image) for arm, image in images.items()}
    spec = load_spec({"workload": {"command": ["true"]}}).spec
    differences = find_differences(plan_arms(spec, stacks, ()), ())
    folder = store(run := sample_runs.regression())
    folder.save_manifest(folder.manifest().model_copy(update={"stacks": stacks}))
    publish(folder, run.result.model_copy(update={"differences": differences}))
    assert "built on rocm/jax:1 (sha256:new)" in folder.summary.read_text().replace("\\", "")
    assert "built on rocm/jax:1" in str(stack_table(stacks["candidate"]).rows)
    assert len({row["docker_image"] for row in rows(folder.perf_csv)}) == 2


def test_an_invalid_run_gives_no_figure_that_would_count_as_a_success(store):
    folder = store(sample_runs.regression())
    publish(
        folder, sample_runs.regression().result.model_copy(update={"verdict": sample_runs.invalid().result.verdict})
    )
    assert set(figures(folder).values()) == {""}
    assert [row["status"] for row in rows(folder.perf_csv)] == ["FAILURE"] * 2


def test_a_failure_names_its_node_and_remedy(store):
    folder = store(run := sample_runs.invalid())
    publish(folder, run.result)
    for file in (folder.junit, folder.summary):
        assert "Node: gpu-003" in file.read_text() and "Remedy: Lower the batch." in file.read_text()


def test_a_benchmark(store):
    run = sample_runs.alone()
    (launch,) = run.launches
    steps = tuple(replace(step, tflops_per_device=400) for step in launch.steps)
    folder = store(run.model_copy(update={"launches": [launch.model_copy(update={"steps": steps})]}))
    publish(folder, run.result)
    assert cases(folder.junit)[1] == {"llama-8b": []}
    assert list(figures(folder).items()) == [
        (("llama-8b", "tok_per_s_per_gpu"), "8192"),
        (("llama-8b", "TFLOPS_per_gpu"), "400"),
        (("llama-8b", "seconds_per_step"), "0.5"),
    ]


def test_a_collective_test_has_a_metric_for_each_size(store):
    folder = store(run := sample_runs.collective())
    publish(folder, run.result)
    assert len(figures(folder)) == 2 * 11
    assert figures(folder)["llama-8b_candidate", f"bus_gb_per_s_{2**24}"] == "200"


LINES = {
    "maxtext": "completed step: {step}, seconds: {s:.3f}, TFLOP/s/device: {tflops:.3f}, Tokens/s/device: {rate:.3f}, "
    "total_weights: 8192, loss: 3.000",
    "megatron": " iteration {step}/ 20 | consumed samples: {step} | elapsed time per iteration (ms): {ms:.1f} | "
    "throughput per GPU (TFLOP/s/GPU): {tflops:.1f}/77.0 | tokens per GPU (tokens/s/GPU): {rate:.1f}/777.0 | "
    "global batch size: 1 | lm loss: 3.000000E+00 |",
}


@pytest.mark.parametrize("framework", LINES)
def test_a_metric_is_the_same_statistic_for_every_framework(project, spec_for, tmp_path, framework):
    """The first step compiles and the last one stalls: neither a mean nor the last step would give these."""
    times = enumerate([40, *[2] * 18, 8], 1)
    lines = [LINES[framework].format(step=n, s=s, ms=1000 * s, tflops=600 / s, rate=8192 / s) for n, s in times]
    (project / "train.py").write_text(f"print(*{lines}, sep='\\n')")
    result = paceline.gate(spec_for(), out=tmp_path / "run")
    found = {row["metric"]: float(row["performance"]) for row in rows(result.run / "results.csv")}
    assert found == {"tok_per_s_per_gpu": 4096, "TFLOPS_per_gpu": 300, "seconds_per_step": 2}


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " \r\n=1"])
def test_cells_stay_text_in_a_spreadsheet(store, name):
    run = sample_runs.alone()
    folder = store(run.model_copy(update={"manifest": run.manifest.model_copy(update={"workload": f'{name},"é"'})}))
    publish(folder, run.result)
    for file in (folder.perf_csv, folder.results_csv):
        assert rows(file)[0]["model"] == f'\'{name.strip()},"é"'


@given(st.text(st.sampled_from("\\`*_[]()<>|&~$#!-+=.:1a \n\x00\x1b\ufffe"), min_size=1).filter(one_line))
@example("<img src=x> **a** [b](c) `d` | e ~~f~~ &amp; _g_ ]]>")
@example("1. a")
@example("---")
def test_users_text_stays_text(text):
    changed = Difference(kind="env", name="A", baseline=text, candidate="b")
    result = GateResult(verdict="regression", headline="H", reasons=(text,), differences=(changed,))
    page = ElementTree.fromstring(f"<p>{MARKDOWN.render(render_summary(text, result))}</p>")
    assert page.find("h2").text == f"{one_line(text)} \N{EM DASH} H"
    assert page.find("ul/li").text == page.find("table/tbody/tr")[2].text == one_line(text)
    case = ElementTree.fromstring(render_junit([(text, result)]).encode()).find("testsuite/testcase")
    assert (case.get("name"), case.find("failure").text) == (one_line(text), f"H\n{one_line(text)}")


def test_a_summary_stays_under_githubs_limit():
    wordy = GateResult(verdict="invalid", reasons=("\N{SNOWMAN}" * 10_000,) * 50)
    suite = SuiteResult(verdict="invalid", results=(wordy,) * 99)
    summary = render_suite_summary(suite, [f"w{number}" for number in range(99)])
    assert len(summary.encode()) < 1 << 20
    assert "| w98 | invalid |" in summary


@pytest.mark.parametrize("blocked", ["junit", "summary", "perf_csv", "results_csv", "report"])
def test_a_file_that_cannot_be_written_changes_no_verdict(store, blocked):
    folder = store(run := sample_runs.regression())
    getattr(folder, blocked).mkdir()
    result = publish(folder, run.result)
    assert (result.verdict, result.ratio) == ("regression", 0.952)
    assert (
        result.notes == folder.result().notes == (f"{getattr(folder, blocked)} could not be written: Is a directory.",)
    )
    written = [folder.junit, folder.summary, folder.perf_csv, folder.results_csv, folder.report]
    assert sum(file.is_file() for file in written) == 4


def test_in_a_suite_one_workloads_failure_hides_no_other(spec_for, tmp_path):
    spec = spec_for({"SECONDS_PER_STEP": 1.1})
    broken = {"name": "broken", "command": ["false"]}
    spec["workload"] = [
        broken,
        spec["workload"],
        spec["workload"] | {"command": ["sh", "-c", "seq -f 'completed step: %g, seconds: 1, loss: 1' 30"]},
    ]
    suite = paceline.gate(spec, out=tmp_path / "run")
    expected = {"broken": [(Error, "invalid")], "toy-2": [(Failure, "regression")], "toy-3": []}
    assert cases(suite.run / "junit.xml")[1] == expected
    assert cases(suite.results[1].run / "junit.xml")[1] == {"toy": [(Failure, "regression")]}
    assert "| toy-2 | regression | 0.909 |" in (suite.run / "summary.md").read_text()
    assert {row["model"]: row["status"] for row in rows(suite.run / "perf.csv") if "candidate" in row["model"]} == {
        "broken_candidate": "FAILURE",
        "toy-2_candidate": "FAILURE",
        "toy-3_candidate": "SUCCESS",
    }


def test_an_interrupted_suite_keeps_its_verdicts_and_gets_no_result(tmp_path):
    suite = create_run_folder(tmp_path / "run", workload="suite")
    done, waiting = add_members(suite, ["done", "waiting"])
    for member, name in ((done, "done"), (waiting, "waiting")):
        member.save_manifest(sample_runs.manifest().model_copy(update={"workload": name}))
    publish_interrupted(suite)
    assert not suite.junit.exists()  # Nothing was launched, so the folder is about to be removed.
    done.save_result(GateResult(verdict="pass"))
    publish_interrupted(suite)
    assert cases(suite.junit)[1] == {"done": [], "waiting": [(Error, "invalid")]}
    assert f"paceline gate --resume {suite.path}" in waiting.junit.read_text()
    assert suite.summary.is_file() and suite.perf_csv.is_file() and suite.results_csv.is_file()
    assert (suite.result(), waiting.result()) == (None, None)


def test_a_job_that_is_cancelled_in_the_queue_is_an_error_in_junit(store, monkeypatch):
    folder = store(run := sample_runs.interrupted(), folder=".")
    folder.save_job(Job(name="toy", user=0, ends=run.manifest.started, id="7"))
    queue = [SimpleNamespace(active=True)]
    scheduler = SimpleNamespace(state=lambda job: next(iter(queue), None), cancel=lambda job: queue.clear())
    monkeypatch.setattr("paceline.experiments.follow.scheduler_of", lambda spec: scheduler)
    assert cancel_run(folder).state == "interrupted"
    assert cases(folder.junit)[1] == {"llama-8b": [(Error, "invalid")]}
