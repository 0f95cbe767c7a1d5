import shutil
import sys

import pytest
from support import ROOT

from paceline.store.folder import create_run_folder


@pytest.fixture(autouse=True)
def without_the_page(monkeypatch):
    """It has tests of its own, and takes longer than all else here."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")


@pytest.fixture
def store(tmp_path):
    def save(run, **spec):
        """A run folder as it is before the run is concluded."""
        folder = create_run_folder(tmp_path / "run", workload="")
        folder.save_manifest(run.manifest.model_copy(update={"spec": run.manifest.spec | spec}))
        for launch in run.launches:
            folder.launch_folder(launch.name).mkdir()
            folder.save_launch(launch)
        return folder

    return save


@pytest.fixture
def project(tmp_path):
    """A user's folder, whose train.py prints steps of SECONDS_PER_STEP without waiting for them."""
    (folder := tmp_path / "my project").mkdir()
    shutil.copy(ROOT / "tests/gate/program.py", folder / "train.py")
    return folder


@pytest.fixture
def spec_for(project):
    def make(candidate=None, **sections):
        return {
            "workload": {"name": "toy", "command": [sys.executable, str(project / "train.py")]},
            "candidate": {"env": candidate or {}},
            "gate": {"launch_noise": "0.2%"},
        } | sections

    return make
