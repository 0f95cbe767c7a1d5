"""A disk that is full or read-only gives a cause and a remedy, and loses nothing."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sample_runs

import paceline
from paceline.cli.report import report
from paceline.experiments.publish import publish
from paceline.records.errors import PacelineError
from paceline.store.folder import RunFolder


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("number", "cause"), [(errno.EROFS, "the file system is read-only"), (errno.ENOSPC, "the disk is full")]
)
def test_a_page_that_cannot_be_written_keeps_the_old_one(store, monkeypatch, number, cause):
    folder = store(sample_runs.invalid())
    folder.report.write_text("old")
    monkeypatch.setattr(os, "fsync", failing(number))
    with pytest.raises(PacelineError, match=f"report.html: {cause}. The run is unchanged.* --out FILE"):
        report(folder.path)
    assert folder.report.read_text() == "old"
    assert not list(folder.path.glob(".*"))


def test_a_verdict_outlives_a_full_disk(store, monkeypatch):
    folder = store(run := sample_runs.invalid())
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    result = publish(folder, run.result)
    assert result.headline == "Invalid: the baseline crashed"
    assert "No space left on device. Free some room" in result.notes[0]


def test_a_gate_that_fills_the_disk_says_how_to_go_on(spec_for, tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "save_launch", failing(errno.EDQUOT))
    with pytest.raises(PacelineError, match=r"Your disk quota is used up\. Free some room .* gate --resume /"):
        paceline.gate(spec_for(), out=tmp_path / "run")


def test_output_to_a_full_disk_is_explained():
    with Path("/dev/full").open("w") as full:
        env = os.environ | {"PYTHONUNBUFFERED": ""}
        argv = [sys.executable, "-m", "paceline", "--version"]
        done = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True, env=env)
    assert done.returncode == 3
    [line] = done.stderr.splitlines()
    assert line.startswith("error: Cannot use the standard output: the disk is full. Free some room")
