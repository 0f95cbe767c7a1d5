import os
import shutil
import socket
from types import SimpleNamespace

import pytest

from paceline import InputError, gate
from paceline.records.errors import PacelineError
from paceline.stacks.sources.copying import needs_copy

full = pytest.mark.full
TWO_PAIRS = {"launch_noise": "30%", "max_pairs": 2}
VANDAL = """
names = ["tracked.txt", "data/small.txt", "data/large.bin", "back/kept.txt", "out/kept.txt", "file-link", "hard"]
assert not [name for name in ("checkpoint", "out/new", "dangling", "../beside") if os.path.exists(name)]
assert not os.listdir("empty") and not os.path.exists("__pycache__")
for name in names:
    assert Path(name).read_text().startswith("mine") and os.stat(name).st_mode & 0o777 == 0o644, name
for name in ("checkpoint", "out/new", "dangling", "../beside", "empty/new", os.environ["PWD"] + "/by-variable"):
    Path(name).write_text("new")
for name in names:
    before = os.stat(name)
    with open(name, "r+") as file:
        file.write("ours")
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.chmod(name, 0o600)
os.truncate("data/large.bin", 1)
os.rename("data", "renamed")
os.remove("tracked.txt")
os.chmod("empty", 0)
"""


@pytest.fixture
def small_limit(monkeypatch):
    """Data of over a kilobyte is large."""
    monkeypatch.setattr("paceline.stacks.sources.listing._DATA_BYTES", 1000)


@pytest.fixture(params=[pytest.param("overlay", marks=full), "copy"])
def large_files(request, monkeypatch, small_limit):
    if request.param == "copy":
        monkeypatch.setattr("paceline.stacks.sources.freeze.overlay_folders", lambda *_: ())
    return request.param


def test_no_relative_write_reaches_the_user_or_the_next_launch(repo, new_repo, large_files):
    outside = new_repo("outside", init=False)
    outside.write({"folder/kept.txt": "mine" * 1000, "file.txt": "mine", "hard.txt": "mine"})
    repo.write({"inner/kept.txt": "mine", "tracked.txt": "mine", "data/small.txt": "mine", ".env": "KEY=hunter22"})
    links = {"back": repo.path / "inner", "out": "../outside/folder", "file-link": outside.path / "file.txt"}
    for name, target in (links | {"dangling": outside.path / "absent", "loop": "loop"}).items():
        (repo.path / name).symlink_to(target)
    is_link = f"assert os.path.islink('data/large.bin') == {large_files == 'overlay'}"
    repo.commit(repo.script(is_link + VANDAL))
    repo.write({"data/large.bin": "mine" * 1000})
    (repo.path / "hard").hardlink_to(outside.path / "hard.txt")
    (repo.path / "empty").mkdir()
    os.mkfifo(repo.path / "data/pipe")
    before = repo.state(), outside.state()
    result = repo.gate(gate=TWO_PAIRS)
    assert (result.pairs, result.ratio) == (2, pytest.approx(1)), result
    assert (repo.state(), outside.state()) == before
    assert not (repo.path.parent / "beside").exists()
    assert not [path for path in result.run.rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()]


@full
def test_the_ranks_of_a_launch_share_its_folder(repo, large_files):
    meet = """
import time
with open("data/large.bin", "a") as file:
    file.write("!")
while (size := os.path.getsize("data/large.bin")) < 2002:
    time.sleep(0.01)
assert size == 2002
"""
    repo.commit(repo.script(meet) | {"data/large.bin": "x" * 2000})
    result = repo.gate(cluster={"processes": 2}, gate=TWO_PAIRS | {"start_timeout": 60})
    assert result.pairs == 2, result
    assert (repo.path / "data/large.bin").stat().st_size == 2000


@full
def test_a_large_file_that_the_user_changes_during_the_run_stops_it(repo, large_files):
    change = "for folder in ('.', os.environ['REAL']): open(f'{folder}/data/large.bin', 'a').write('x')"
    repo.commit(repo.script(change) | {"data/large.bin": "x" * 2000})
    with pytest.raises(PacelineError, match=r"large\.bin has changed since the run started"):
        repo.gate(baseline={"env": {"REAL": str(repo.path)}}, gate=TWO_PAIRS)
    assert not [*repo.path.glob("paceline-runs/*/.sources"), *repo.path.glob("paceline-runs/*/.work")]


@full
def test_copies_that_do_not_fit_are_refused_first(repo, small_limit, monkeypatch):
    monkeypatch.setattr("paceline.stacks.sources.freeze.overlay_folders", lambda *_: ())
    monkeypatch.setattr("paceline.stacks.sources.copying._reflink", lambda *_: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3000))
    repo.write({"data/large.bin": "x" * 2000})
    with pytest.raises(InputError, match=r"such as .*large\.bin, need .* name it by its absolute path"):
        repo.gate()


@full
def test_a_folder_without_git_is_private_too_up_to_a_limit(new_repo, monkeypatch):
    plain = new_repo("plain", init=False)
    own_folder = "assert not os.path.exists('out/run.json'); Path('checkpoint').touch(exist_ok=False)"
    plain.write(plain.script(own_folder) | {"model.py": "SECONDS = 1.0"})
    monkeypatch.chdir(plain.path)
    spec = {"workload": {"command": "python train.py", "hook": "auto"}, "gate": {"tolerance": "45%", "max_pairs": 1}}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        result = gate(spec, out=plain.path / "out")
    assert result.pairs == 1, result
    assert sorted(path.name for path in plain.path.iterdir()) == ["model.py", "out", "socket", "train.py"]
    monkeypatch.setattr("paceline.stacks.sources.project.MAX_FOLDER_FILES", 10)
    plain.write({f"photos/{number}": "" for number in range(20)})
    with pytest.raises(InputError, match=r"more than 10 files, the limit\. Most are in .*photos\. Put the program"):
        gate(spec)


@full
def test_what_a_script_names_above_the_project_is_private_and_the_rest_is_listed(repo, new_repo):
    (beside := new_repo("beside", init=False)).write({"rows": "mine"})
    reads = "assert open('../beside/rows').read() == 'mine'; open('../beside/rows', 'a').write('ours')"
    unused = f"def log():\n    import wandb\n    return 'gs://bucket/run', '{beside.path}/out', '/step'"
    repo.commit(repo.script(f"{reads}\n{unused}"))
    before = beside.state()
    result = repo.gate()
    assert result.verdict == "pass" and beside.state() == before
    [note] = [note for note in result.notes if "Not isolated" in note]
    assert f"gs://bucket/run, {beside.path}/out" in note and "wandb" in note and "/step" not in note


def test_without_root_a_large_file_of_another_group_is_copied(tmp_path, monkeypatch):
    (file := tmp_path / "checkpoint").touch()
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert not needs_copy(str(file), [tmp_path])
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid or 1)
    monkeypatch.setattr(os, "getegid", lambda: file.stat().st_gid + 1)
    assert needs_copy(str(file), [tmp_path])
