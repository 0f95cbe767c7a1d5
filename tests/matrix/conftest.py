import sys

import pytest
from support import ROOT

import paceline

PROGRAM = ROOT / "tests/gate/program.py"


@pytest.fixture
def spec_for():
    def make(matrix, *, hook=False, env=None, gate=None, **sections):
        """The program claims its steps' times, so these gates do not depend on the machine's."""
        return {
            "workload": {"command": [sys.executable, str(PROGRAM)], "hook": hook},
            "baseline": {"env": env or {}},
            "gate": {"launch_noise": "0.2%", "profile": False} | (gate or {}),
            "matrix": matrix,
        } | sections

    return make


@pytest.fixture
def run_gate(tmp_path, monkeypatch):
    """Without the pages, which take longer than these launches."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")
    monkeypatch.setattr("paceline.experiments.publish.render_suite_page", lambda suite: "")
    return lambda spec, *assignments: paceline.gate(spec, out=tmp_path / "run", set=assignments)
