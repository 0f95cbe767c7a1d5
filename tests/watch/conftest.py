import itertools
import shutil
import sys
from pathlib import Path

import pytest

from paceline.experiments.api import run_spec
from paceline.records.progress import QUIET
from paceline.spec.load import load_spec
from paceline.spec.one_line import OneLine


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's folder, with this Python first on PATH."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("styles.py"), folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    return folder


@pytest.fixture
def launch(project, tmp_path, monkeypatch):
    """Run `paceline KIND --set ... -- COMMAND`, with a tolerance that any machine settles, and without the page."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")
    numbers = itertools.count()

    def run(command, *assignments, kind="gate", function=None):
        program = OneLine(command.split() if isinstance(command, str) else command, function)
        loaded = load_spec(None, ["gate.tolerance=40%", *assignments], program)
        return run_spec(loaded, kind, out=tmp_path / f"run{next(numbers)}", progress=QUIET)

    return run
