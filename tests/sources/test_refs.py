import hashlib
import py_compile

import pytest
from support import paceline

from paceline import InputError
from paceline.experiments.api import resume_run
from paceline.history.entries import entry_of
from paceline.records.progress import QUIET
from paceline.store.folder import RunFolder

SLOWER = {"model.py": "SECONDS = 2.0"}
full = pytest.mark.full


def test_the_working_tree_is_gated_against_a_ref_and_nothing_of_the_users_is_written(repo):
    checks = """
is_baseline = "1.0" in Path("model.py").read_text()
assert Path("data/ignored.txt").exists() and Path("untracked.csv").exists()
assert Path("deleted.txt").exists() == is_baseline
assert Path("new.py").exists() == Path("new.yaml").exists() == Path("staged.txt").exists() != is_baseline
assert subprocess.getoutput("git rev-parse HEAD") == sys.argv[1]
subprocess.run(["git", "tag", "mine"], check=True)
"""
    head = repo.commit(repo.script(checks) | {"deleted.txt": ""})
    repo.write(dict.fromkeys(["data/ignored.txt", "untracked.csv", "new.py", "new.yaml", "staged.txt"], "") | SLOWER)
    repo.git("add", "staged.txt")
    (repo.path / "deleted.txt").unlink()
    # Python would take this for the bytecode of either model.py.
    py_compile.compile(repo.path / "model.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    status, before = repo.git("status", "--short"), repo.state()
    result = repo.gate(f"python train.py {head}")
    assert (result.verdict, result.ratio) == ("regression", pytest.approx(0.5)), result
    assert repo.state() == before
    assert repo.git("status", "--short") == status
    [ref] = result.differences
    assert ref.baseline == f"main ({head[:12]})"
    assert ref.candidate == f"the working tree ({head[:12]} with uncommitted changes to 5 files)"
    assert (
        "The baseline loaded 2 Python files of its own source. Of those that differ, it loaded model.py."
        in result.notes
    )


def test_bad_refs_get_their_cause_and_remedy_before_a_run_is_made(repo, new_repo):
    repo.commit()
    repo.git("branch", "feature")
    with pytest.raises(InputError, match=r"'mian' is no branch.*'main'"):
        repo.gate(baseline={"ref": "mian"})
    with pytest.raises(InputError, match="'--all' is no branch"):
        repo.gate(baseline={"ref": "--all"})
    assert not (repo.path / "paceline-runs").exists()
    with pytest.raises(InputError, match="needs a git repository"):
        new_repo("plain", init=False).gate()
    (clone := new_repo("clone", init=False)).git("clone", "--depth=1", "--no-single-branch", repo.path.as_uri(), ".")
    with pytest.raises(InputError, match="Write origin/feature"):
        clone.gate(baseline={"ref": "feature"})
    with pytest.raises(InputError, match="fetch-depth: 0"):
        clone.gate(baseline={"ref": "HEAD~1"})
    repo.write(repo.script(name="bench.py"))
    with pytest.raises(InputError, match=r"cannot run bench\.py, which is not in main"):
        repo.gate("python bench.py")
    assert not list(repo.path.glob("paceline-runs/*"))


@full
def test_two_refs_with_their_own_commands_from_a_subfolder_of_a_linked_worktree_of_a_shallow_clone(repo, new_repo):
    reads_parent = "sys.path.append('..'); Path('../written').touch(exist_ok=False)"
    repo.commit(repo.script(reads_parent, "sub/old.py"))
    repo.git("tag", "--annotate", "--message=v1", "v1")
    repo.git("mv", "sub/old.py", "sub/new.py")
    repo.commit(SLOWER)
    (clone := new_repo("clone", init=False)).git("clone", "--depth=2", repo.path.as_uri(), ".")
    clone.git("worktree", "add", "--detach", (linked := new_repo("linked", init=False)).path)
    linked.write({"model.py": "SECONDS = 1.0"})
    before = clone.state(), linked.state()
    baseline, candidate = {"ref": "v1", "command": "python old.py"}, {"ref": "origin/main"}
    result = linked.gate("python new.py", baseline=baseline, candidate=candidate, folder="sub")
    assert result.ratio == pytest.approx(0.5), result
    assert [each.name for each in result.differences] == ["command", "ref"]
    assert (clone.state(), linked.state()) == before


@full
def test_identical_sources_pass_and_say_so(repo, monkeypatch):
    # As in a git hook.
    monkeypatch.setenv("GIT_DIR", str(repo.path / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.path / ".git/index"))
    repo.commit(repo.script("subprocess.run(['git', 'rm', '--cached', 'model.py'], check=True)"))
    before = repo.state()
    result = repo.gate()
    assert (result.verdict, repo.state()) == ("pass", before), result
    assert "The sources are identical." in result.notes


@full
def test_a_ref_has_its_own_submodules_and_lfs_files(repo, new_repo):
    (library := new_repo("library")).commit({"model.py": "SECONDS = 1.0"})
    repo.git("submodule", "add", library.path, "library")
    (repo.path / "model.py").unlink()
    name = hashlib.sha256(b"weights").hexdigest()
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 7\n".format
    uses_both = "sys.path.append('library'); assert Path('w.bin').read_text() == 'weights'; open('w.bin', 'w')"
    repo.commit(repo.script(uses_both) | {"w.bin": pointer(name), "absent.bin": pointer("0" * 64)})
    repo.write({f".git/lfs/objects/{name[:2]}/{name[2:4]}/{name}": "weights", "w.bin": "weights"})
    repo.write({"library/model.py": "SECONDS = 2.0"})
    before = repo.state()
    result = repo.gate()
    assert (result.ratio, repo.state()) == (pytest.approx(0.5), before), result
    assert any("only pointers: absent.bin" in note for note in result.notes)


@full
def test_edits_during_a_gate_change_nothing_and_a_resumed_one_keeps_its_commit_or_refuses(repo):
    edit = "Path(os.environ['REAL'], 'model.py').write_text('SECONDS = 5.0')"
    repo.commit(repo.script(edit))
    result = repo.gate(baseline={"env": {"REAL": str(repo.path)}}, gate={"launch_noise": "30%", "max_pairs": 2})
    assert (result.verdict, result.ratio) == ("inconclusive", pytest.approx(1)), result

    def resume():
        return resume_run(RunFolder(result.run), "gate", ["gate.max_pairs=3"], progress=QUIET, detach=False)

    with pytest.raises(InputError, match=r"candidate's source .* has changed since the run started"):
        resume()
    assert not (result.run / ".sources").exists()
    repo.commit()
    repo.write({"model.py": "SECONDS = 1.0"})
    resumed = resume()
    assert (resumed.pairs, resumed.ratio) == (3, pytest.approx(1)), resumed


@full
def test_a_dry_run_names_the_commits_and_what_is_not_isolated(repo):
    command = ["--", "python", "train.py", "--out=gs://bucket/run", "--data", "/mnt/data", f"--in={repo.path}/x"]
    env = {"WANDB_API_KEY": "hunter22", "CKPT_DIR": "/scratch/me"}
    done = paceline("gate", "--dry-run", "--against", "main", *command, cwd=repo.path, env=env)
    assert f"The baseline is main ({repo.git('rev-parse', 'HEAD')[:12]})" in done.stdout
    shown = done.stdout.partition("Here: ")[2].splitlines()[0].rstrip(".").split(", ")
    assert {"gs://bucket/run", "/mnt/data", "wandb", "CKPT_DIR=/scratch/me"} <= set(shown)
    assert f"{repo.path}/x" not in shown
    assert "hunter22" not in done.stdout
    assert not (repo.path / "paceline-runs").exists()


@pytest.mark.full
def test_the_history_records_each_arms_commit(repo):
    commit = repo.git("rev-parse", "HEAD")[:12]
    repo.write({"model.py": "SECONDS = 2.0"})
    entry = entry_of(RunFolder(repo.gate().run).load())
    assert entry.baseline_ran["commit"] == commit
    assert entry.ran["commit"].startswith(f"{commit} with changes")


def test_a_repository_without_commits_has_no_ref(new_repo):
    with pytest.raises(InputError, match="no commit yet"):
        new_repo("empty").gate()
