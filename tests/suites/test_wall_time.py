"""The history and the reports of programs that are judged by their wall time."""

import numpy as np
import pytest
from history import nightly

from paceline.history.trends import find_trends
from paceline.records.result import GateResult, Measure, RunResult
from paceline.reports.text import plain_text


@pytest.mark.parametrize("sustained_from", [0, 16, 20])
def test_a_wall_time_that_rises_is_slower_in_the_candidate_and_in_the_baseline(sustained_from):
    entries = []
    for night, entry in enumerate(nightly(np.random.default_rng(0), [1] * 10 + [0.8] * 10)):
        shared = 2 if night >= 6 else 1
        times = {"value": shared * 1000 / entry.value, "baseline_value": shared * 1000 / entry.baseline_value}
        if night >= sustained_from:
            times |= {f"sustained_{name}": value for name, value in times.items()}
        entries.append(entry.model_copy(update={"unit": "s", **times}))
    found = [[round(change.ratio, 1) for change in trend.changes] for trend in find_trends(entries)]
    assert found == [[0.8], [0.5]]


def test_reports_word_a_wall_time_and_name_the_step_function():
    wall = Measure(name="wall time", unit="s", ratio=0.5, interval=(0.4, 0.6), verdict="regression", candidate=2)
    text = plain_text(GateResult(verdict="regression", ratio=0.5, measures=(wall,)))
    assert "baseline's wall time over candidate's" in text
    assert "Candidate: 2 s from start to exit" in text
    assert plain_text(RunResult(ok=True, wall_seconds=3)) == "Finished in 3 s\nWall time: 3 s"
    assert "Step function: update" in plain_text(RunResult(ok=True, step_function="update", step_seconds=2e-5))
