import shutil
import zipfile

import pytest
from support import paceline, paceline_json

pytestmark = pytest.mark.full
# A pause of this length is the whole of a step, however busy the machine is.
PAUSE = "import time\ndef work(): time.sleep({})"
WIDE = ("--set", "gate.tolerance=30%", "--set", "gate.launch_noise=1%")


def bundle(run, *options, cwd):
    code, made = paceline_json("bundle", run, "--out", cwd.parent / "night.zip", *options, cwd=cwd)
    assert code == 0
    return made


def replay_elsewhere(made, repo, new_repo):
    """In another repository, after the first has gone."""
    shutil.rmtree(repo.path)
    (elsewhere := new_repo("elsewhere")).commit()
    return paceline_json("replay", made["bundle"], cwd=elsewhere.path)


def test_both_sources_are_bundled_as_they_ran_and_without_ignored_or_secret_files(package, new_repo):
    (package.site / "model.pth").write_text(f"{package.path}/src")
    checks = """
assert Path("link.csv").read_text() == Path(sys.argv[1]).read_text() == Path("data/asked").read_text() == "data"
assert Path("src/model/new.py").exists() == ("2.0" in Path("src/model/speed.py").read_text())
assert len(subprocess.check_output(["git", "rev-parse", "HEAD"])) == 41
unread = "data/mentioned", ".env"
"""
    (package.path / "link.csv").symlink_to("untracked.csv")
    secrets = {"deploy.pem": "hunter22", ".aws/config": "hunter22", "notes.md": "https://me:hunter22@example.com"}
    package.commit(package.script(checks) | secrets | {"src/model/speed.py": "SECONDS = 1.0"})
    package.write({"src/model/speed.py": "SECONDS = 2.0", "src/model/new.py": "", "token.txt": "hunter22"})
    package.write({"local.yaml": "api_key: hunter22", "env.sh": "export HF_TOKEN=hunter22", "creds.json": "hunter22"})
    package.write({"settings.json": '{"password": "hunter22"}'})
    package.write(dict.fromkeys(["untracked.csv", "data/named", "data/asked"], "data"))
    package.write(dict.fromkeys([".env", "data/mentioned", "data/other"], "hunter22"))
    run = package.gate(["python", "train.py", f"{package.path}/data/named"], baseline=package.python).run
    package.commit({"src/model/speed.py": "SECONDS = 9.0", "train.py": "raise SystemExit(1)"})
    made = bundle(run, "--include", "data/asked", cwd=package.path)
    with zipfile.ZipFile(made["bundle"]) as archive:
        assert not [name for name in archive.namelist() if b"hunter22" in archive.read(name)]
    code, result = replay_elsewhere(made, package, new_repo)
    assert (code, result["ratio"]) == (1, pytest.approx(0.5)), result
    assert result["differences"][0]["baseline"].startswith("main (")


def test_a_replay_beside_the_editable_install_runs_the_bundles_sources_and_is_bundled_again(package):
    (package.site / "model.pth").write_text(f"{package.path}/src")
    package.git("mv", "train.py", "new.py")
    run = package.gate("python new.py", baseline=package.python | {"command": "python train.py"}).run
    made = bundle(run, cwd=package.path)
    package.write({"src/model/speed.py": "SECONDS = 1.0"})
    code, result = paceline_json("replay", made["bundle"], cwd=package.path)
    assert (code, result["ratio"]) == (1, pytest.approx(0.5)), result
    assert paceline_json("bundle", result["run"], cwd=package.path)[1]["files"] == made["files"]
    refused = paceline("replay", made["bundle"], "--set", "baseline.ref=HEAD~1", cwd=package.path)
    assert refused.returncode == 2 and "ref cannot change" in refused.stderr


def test_an_uncommitted_file_with_a_secret_is_not_kept_so_a_later_edit_of_it_is_refused(repo):
    repo.write({"model.py": "SECONDS = 1.0\nAPI_KEY = 'hunter22'"})
    run = repo.gate().run
    assert not [path for path in run.rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()]
    repo.write({"model.py": "SECONDS = 3.0"})
    refused = paceline("bundle", run, cwd=repo.path)
    assert refused.returncode == 2 and "model.py is no longer in" in refused.stderr


@pytest.mark.parametrize(
    ("program", "slower"),
    [
        (("--", "python", "-c", "import kernel; kernel.work()"), PAUSE.format(4)),
        (("--function", "bench.py:make"), PAUSE.format(0.02)),
        (("--", "pytest", "-q"), "def work(): raise ValueError"),
    ],
    ids=["command", "function", "pytest"],
)
def test_each_one_line_form_is_replayed(repo, new_repo, program, slower):
    bench = "from kernel import work\ndef make(): return work\ndef test_it(): work()\ndef test_other(): pass"
    repo.commit({"kernel.py": PAUSE.format(0.001), "bench.py": bench, "test_bench.py": bench})
    repo.write({"kernel.py": slower})
    done = paceline("gate", "--against", "main", "--out", "run", *WIDE, *program, cwd=repo.path)
    assert done.returncode == 1, done.stdout + done.stderr
    code, result = replay_elsewhere(bundle("run", cwd=repo.path), repo, new_repo)
    assert (code, result["verdict"]) == (1, "regression"), result
