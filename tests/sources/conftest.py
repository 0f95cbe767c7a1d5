import os
import subprocess
import sys
from pathlib import Path

import pytest

import paceline

STEPS = """
for step in range(30):
    print(f"completed step: {step}, seconds: {SECONDS}, Tokens/s/device: {1000 / SECONDS}, loss: 1.0")
"""


class Repo:
    """A user's repository. Its train.py claims steps of `model.SECONDS`, without waiting for them."""

    def __init__(self, path):
        self.path = path

    def git(self, *arguments):
        settings = ("user.name=a", "user.email=a@example.com", "protocol.file.allow=always")
        argv = ["git", *(word for setting in settings for word in ("-c", setting)), *map(str, arguments)]
        return subprocess.run(argv, cwd=self.path, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)

    def commit(self, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=more")
        return self.git("rev-parse", "HEAD")

    def script(self, before="", name="train.py"):
        """Return a script's file, which first runs `before`."""
        return {name: f"import os, subprocess, sys\nfrom pathlib import Path\n{before}\nfrom model import *\n{STEPS}"}

    def spec(self, command="python train.py", *, baseline=None, **sections):
        baseline = {"ref": "main", "tuning": "none"} | (baseline or {})
        return {"workload": {"command": command}, "baseline": baseline, "gate": {"launch_noise": "0.2%"}} | sections

    def gate(self, *arguments, folder=".", **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.path / folder)
            return paceline.gate(self.spec(*arguments, **options))

    def state(self):
        """All that is in the folder, .git included, but for the runs."""
        return state_of(self.path)


def state_of(folder):
    paths = (Path(parent, name) for parent, folders, names in os.walk(folder) for name in (*folders, *names))
    return {
        path: (status.st_mode, *(() if path.is_dir() else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)))
        for path in paths
        if "paceline-runs" not in path.parts and (status := path.lstat())
    }


@pytest.fixture(autouse=True)
def without_the_page(monkeypatch):
    """It has tests of its own, and takes longer than all else here."""
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")


@pytest.fixture
def new_repo(tmp_path):
    def make(name, *, init=True):
        (tmp_path / name).mkdir(exist_ok=True)
        made = Repo(tmp_path / name)
        if init:
            made.git("init", "--quiet", "--initial-branch=main")
        return made

    return make


@pytest.fixture
def repo(new_repo):
    made = new_repo("my project")
    made.commit(made.script() | {"model.py": "SECONDS = 1.0", ".gitignore": "data\n.env\n.venv\nbuild\n__pycache__\n"})
    return made


@pytest.fixture
def package(repo):
    """The repository with `model` as a package under src, twice as slow in the working tree, and an environment."""
    (repo.path / "model.py").unlink()
    repo.commit({"src/model/__init__.py": "from .speed import *", "src/model/speed.py": "SECONDS = 1.0"})
    repo.write({"src/model/speed.py": "SECONDS = 2.0"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", repo.path / ".venv"], check=True)
    [repo.site] = repo.path.glob(".venv/lib/*/site-packages")
    repo.python = {"python": str(repo.path / ".venv/bin/python")}
    return repo
