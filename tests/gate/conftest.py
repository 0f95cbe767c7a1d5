import itertools
import sys
from pathlib import Path

import pytest

import paceline

PROGRAM = Path(__file__).with_name("program.py")


@pytest.fixture
def spec_for():
    def make(baseline=None, candidate=None, *, hook=False, gate=None, **sections):
        """`baseline` and `candidate` are the program's environment."""
        return {
            "workload": {"framework": "command", "command": [sys.executable, str(PROGRAM)], "hook": hook},
            "baseline": {"env": baseline or {}},
            "candidate": {"env": candidate or {}},
            "gate": {"launch_noise": "0.2%"} if gate is None else gate,
        } | sections

    return make


@pytest.fixture
def run_gate(tmp_path, monkeypatch):
    """Without the page, which has tests of its own and takes longer than these launches."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")
    numbers = itertools.count()
    return lambda spec, *assignments: paceline.gate(spec, out=tmp_path / f"run{next(numbers)}", set=assignments)
