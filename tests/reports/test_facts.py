"""Sustained figures, confidence, costs and findings, in every report that is text."""

import pytest
import sample_runs
from rich.console import Console

from paceline.cli.read import read
from paceline.records.costs import CostChange
from paceline.records.reading import Reading
from paceline.records.result import GateResult, RunResult, SuiteResult
from paceline.records.steps import Step, Summary
from paceline.reports import wording
from paceline.reports.costs import flagged_costs
from paceline.reports.junit import render_junit
from paceline.reports.markdown import render_suite_summary, render_summary
from paceline.reports.notify import _message
from paceline.reports.tables import measures_table
from paceline.reports.terminal import gate_summary
from paceline.reports.text import plain_text

RESULT = sample_runs.costly().result


def on_terminal(result):
    console = Console(width=400, force_terminal=False)
    with console.capture() as captured:
        console.print(gate_summary(result))
    return captured.get()


@pytest.mark.parametrize(
    "render",
    [
        on_terminal,
        lambda result: render_summary("toy", result),
        lambda result: render_junit([("toy", result)]),
        lambda result: _message("toy", result)[1],
    ],
)
def test_every_report_has_the_sustained_figures_the_costs_and_the_findings(render):
    text = render(RESULT)
    for words in (
        "0.920 (8% slower): candidate's sustained throughput over baseline's",
        "0.900 to 0.940 (6 to 10% slower) at 99% confidence",
        "0.952 (4.8% slower)",
        "7,360 tokens/s/device sustained (median 7,802 tokens/s/device)",
        "10 s to 31 s (3.1 times as much): grew",
        "50 GB to 56 GB (12% more): over its limit of 5%",
        "30 s",
        "train.py:41: A new shape recompiles the step.",
    ):
        assert words in text


def test_a_suites_overview_and_notification_have_the_costs_that_grew():
    suite = SuiteResult(verdict="regression", results=(RESULT,))
    overview = render_suite_summary(suite, ["toy"]).partition("###")[0]
    assert "| 0.920 | 8% slower | 0.900 to 0.940 at 99% confidence | Compile time 10 s to 31 s" in overview
    assert "- Device memory: 50 GB to 56 GB (12% more): over its limit of 5%" in _message("all", suite)[1]


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"name": "recompiles", "unit": "count", "baseline": 0, "grew": True}, ["0 to 4 (4 more): grew"]),
        ({"baseline": 0, "grew": True}, ["0.00 s to 4 s (4 s more): grew"]),
        ({"limit": 0.25}, ["3.2 s to 4 s (25% more): no clear growth, may be over its limit of 25%"]),
        (
            {"grew": True, "limit": 10, "over_limit": False},
            ["3.2 s to 4 s (25% more): grew, within its limit of 1000%"],
        ),
        ({"limit": 0.5, "over_limit": False}, []),
    ],
)
def test_a_cost_is_flagged_if_it_grew_or_may_be_over_its_limit(fields, shown):
    cost = CostChange(**{"name": "compile", "unit": "s", "baseline": 3.2, "candidate": 4} | fields)
    assert [text for _, text in flagged_costs([cost])] == shown


def test_a_cost_is_shown_without_a_ratio_too():
    assert "over its limit of 5%" in plain_text(GateResult(verdict="regression", cause="memory", costs=RESULT.costs))


def test_a_stored_slowdown_of_200_times_is_worded_so():
    headline = "Regression: the candidate is 99.5% slower"
    lines = plain_text(GateResult(verdict="regression", headline=headline, ratio=0.005, interval=(0.004, 0.00625)))
    assert lines.splitlines()[:3] == [
        "Regression: the candidate is 200 times slower",
        "Ratio: 0.005 (200 times slower): candidate's throughput over baseline's",
        "Interval: 0.004 to 0.00625 (160 to 250 times slower) at an unrecorded confidence",
    ]


@pytest.mark.parametrize(
    ("bounds", "words"),
    [((1.01, 1.05), "1 to 5% faster"), ((2, 3), "2 to 3 times as fast"), ((0.99, 1.02), "1% slower to 2% faster")],
)
def test_an_interval_says_its_direction(bounds, words):
    assert wording.interval_in_words(*bounds) == words


def test_the_table_of_measures_has_the_figures_that_the_ratio_is_of():
    table = measures_table(RESULT.model_copy(update={"measures": RESULT.measures * 2}))
    row = "throughput|8,000|7,360|tokens/s/device|8% slower|0.920|0.900 to 0.940|regression|4.8% slower"
    assert "|".join(table.rows[0]) == row
    assert table.caption == "Figures are sustained, and intervals at 99% confidence."


def test_a_run_opens_with_its_sustained_throughput():
    medians = {"tokens_per_s_per_device": 8192, "step_seconds": 0.5}
    sustained = {"sustained_tokens_per_s_per_device": 4096, "sustained_step_seconds": 1}
    result = RunResult(ok=True, **medians, **sustained, costs={"host_memory": 612e6, "startup": 3.2})
    assert plain_text(result).splitlines() == [
        "Finished: 4,096 tokens/s per device",
        "Throughput: 4,096 tokens/s/device sustained (median 8,192 tokens/s/device)",
        "Step time: 1 s sustained (median 500 ms)",
        "Costs: start-up 3.2 s, host memory 612 MB",
    ]


def test_read_shows_the_sustained_figures_under_the_medians(monkeypatch, capsys):
    summary = Summary(step_seconds=2, steady_steps=1, sustained_step_seconds=2.5, sustained_tokens_per_s_per_device=800)
    reading = Reading(format="maxtext", steps=(Step(1, 2),), summary=summary)
    monkeypatch.setattr("paceline.logs.read.read_log", lambda log: reading)
    read("a.log")
    assert capsys.readouterr().out.splitlines()[:2] == [
        "maxtext: 2.000 s/step (median of 1 of 1 steps)",
        "Sustained, pauses included: 800.0 tokens/s/device, 2.500 s/step",
    ]
