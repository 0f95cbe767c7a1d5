import json
import shutil
import sys

import pytest
from support import ROOT
from typer.testing import CliRunner

from paceline.cli import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A command in this process, without the pages, which have tests of their own. Gives its code and JSON."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "page")
    monkeypatch.chdir(tmp_path)

    def invoke(*args):
        done = CliRunner().invoke(app, [*map(str, args), "--json"], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout)

    return invoke


@pytest.fixture
def spec(tmp_path):
    """Of a stand-in for training whose steps take SECONDS_PER_STEP, without waiting for them."""
    shutil.copy(ROOT / "tests/gate/program.py", tmp_path / "train.py")

    def write(**sections):
        usual = {
            "workload": {"name": "toy", "command": [sys.executable, "-S", "train.py"]},
            "gate": {"launch_noise": "0.2%"},
        }
        (tmp_path / "spec.yaml").write_text(json.dumps(usual | sections))
        return tmp_path / "spec.yaml"

    return write
