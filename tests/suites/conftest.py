import itertools
import sys
from textwrap import dedent

import pytest

import paceline

# Each suite fails, or not, by the arm's BAD. `runs()` counts a test's runs in that arm, outside the working folder.
HEADER = """
import os, pathlib, time, pytest
BAD = os.environ.get("BAD")
def runs(name):
    with pathlib.Path(os.environ["COUNTS"], f"{name}-{BAD}").open("a") as file:
        file.write("x")
        return file.tell()
def test_sound(): pass
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a suite's files, and works in their folder."""
    (folder := tmp_path / "project").mkdir()
    (tmp_path / "counts").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("COUNTS", str(tmp_path / "counts"))
    # Loading the installed plugins would take most of each launch.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def write(**files):
        for name, text in files.items():
            (folder / f"{name}.py").write_text((HEADER if name.startswith("test") else "") + dedent(text))
        return folder

    return write


@pytest.fixture
def gate_suite(tmp_path, monkeypatch):
    """Without the page, which has a test of its own."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")
    numbers = itertools.count()

    def gate(*args, command=("pytest",), set=(), **sections):
        spec = {
            "workload": {"framework": "pytest", "command": [*command, *args]},
            "baseline": {"python": sys.executable, "keep_packages": True, "tuning": "none"},
            "candidate": {"env": {"BAD": "1"}},
        }
        return paceline.gate(spec | sections, out=tmp_path / f"run{next(numbers)}", set=set)

    return gate
