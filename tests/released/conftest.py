import json
import platform
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from paceline.cli import app

SUBSTITUTES = {
    "/tmp/paceline-fixture/env/bin/python": sys.executable,
    '"python":"3.11.2"': f'"python":"{platform.python_version()}"',
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working directory: a copy of what the release wrote, as if it had been written here."""
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")
    for file in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
        text = file.read_text()
        for old, new in (SUBSTITUTES | {"/tmp/paceline-fixture": str(folder)}).items():
            text = text.replace(old, new)
        file.write_text(text)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PACELINE_HISTORY", str(folder / "history"))
    return folder


@pytest.fixture
def command():
    """A command in this process. Gives its code and JSON."""

    def invoke(*args):
        done = CliRunner().invoke(app, [*map(str, args), "--json"], catch_exceptions=False)
        assert done.stdout, done.stderr
        return done.exit_code, json.loads(done.stdout)

    return invoke
