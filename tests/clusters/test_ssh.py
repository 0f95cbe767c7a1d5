"""What only SSH hosts have: keys, logins, and environments that are sent."""

import json
import os

import libraries as parts
import pytest
from networks import run

from paceline.stacks.interpreters import installed_pythons
from paceline.store.folder import RunFolder

pytestmark = pytest.mark.full

STEPS = 'for step in range(30): print(f"completed step: {step}, seconds: {SECONDS}, loss: 1")'


def refusal(ssh, folder, **keys):
    done = ssh.paceline("gate", "--set", f"cluster={json.dumps(ssh.section(**keys))}", cwd=folder)
    assert done.returncode == 2 and not list(folder.glob("paceline-runs/*")), done.stderr
    return done.stderr


def test_an_unknown_or_changed_host_key_is_named_and_never_accepted(ssh, tmp_path):
    known = tmp_path / "known_hosts"
    options = ["-o", f"UserKnownHostsFile={known}", "-F", os.path.relpath(ssh.options[1], tmp_path)]
    assert "Cannot use n1, n2: the host key is unknown" in refusal(ssh, tmp_path, options=options)
    assert not known.exists()
    known.write_text(f"{ssh.subnet}.* {(ssh.folder / 'user_key.pub').read_text()}")
    assert "the host key is not the one in known_hosts" in refusal(ssh, tmp_path, options=options)


def test_each_host_that_cannot_be_used_is_named_with_its_cause(ssh, tmp_path):
    said = refusal(ssh, tmp_path, hosts=["n1", "10.76.1.9", "stranger@n2"], python="python9")
    assert "Cannot use n1: python9 is missing" in said
    assert "Cannot use 10.76.1.9: it is unreachable" in said
    assert "Cannot use stranger@n2: the login was refused" in said


def test_an_environment_is_sent_with_its_scripts_and_even_its_python(ssh, tmp_path):
    newer = next(python for python in installed_pythons() if python.version[:2] == (3, 12))
    # The hosts' own Python is 3.11, and they do not see this copy of the other.
    prefix = run(newer.path, "-c", "import sys; print(sys.base_prefix)")
    run("cp", "--archive", "--link", prefix, tmp_path / "python")
    run(tmp_path / "python/bin/python3.12", "-m", "venv", "--without-pip", environment := tmp_path / "env")
    parts.write(tmp_path / "editable/mine.py", "SECONDS = 1.5")
    parts.write(environment / "lib/python3.12/site-packages/mine.pth", str(tmp_path / "editable"))
    script = (
        f"#!{environment}/bin/python\nimport sys\nfrom mine import SECONDS\nassert sys.version_info[1] == 12\n{STEPS}"
    )
    parts.write(environment / "bin/train", script).chmod(0o755)
    trusting = ["-oStrictHostKeyChecking=accept-new", *ssh.options]
    spec = {"workload": {"command": ["train"]}, "baseline": {"python": str(environment)}}
    file = parts.write(
        tmp_path / "project/spec.json", json.dumps(spec | {"cluster": ssh.section(nodes=1, options=trusting)})
    )
    for is_first in (True, False):
        done = ssh.paceline("run", "--json", file, cwd=tmp_path)
        assert (done.returncode, json.loads(done.stdout)["step_seconds"]) == (0, 1.5), done.stdout
        assert ("Sending" in done.stderr) == is_first
        assert "accept unknown host keys without asking, for n1" in done.stderr


def test_a_branch_is_gated_and_explained_on_a_host_that_has_none_of_it(ssh, tmp_path):
    ssh.share_python()
    parts.write(tmp_path / "src/loader.py", "import time\ndef load():\n    time.sleep(0.002)\n")
    program = "import jax, loader\nstep = jax.jit(jax.grad(lambda x: x * x))\nfor _ in range(40):\n    loader.load()\n"
    parts.write(tmp_path / "train.py", program + "    step(1.0).block_until_ready()\n")
    git = ("git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (("init", "-b", "main"), ("add", "."), ("commit", "-m", "first")):
        run(*git, *words)
    parts.write(tmp_path / "src/loader.py", "import time\ndef load():\n    time.sleep(0.06)\n")
    cluster = f"cluster={json.dumps(ssh.section(nodes=1))}"
    arguments = (
        "--set",
        cluster,
        "--set",
        "gate.launch_noise=5%",
        "--against",
        "main",
        "--",
        "PYTHONPATH=src",
        "python",
        "train.py",
    )
    code, result = ssh.paceline_json("gate", *arguments, cwd=tmp_path)
    assert (code, result["findings"][0]["file"], result["findings"][0]["line"]) == (1, "src/loader.py", 3), result
    assert "Of those that differ, it loaded src/loader.py" in str(result["notes"])
    assert RunFolder(next(tmp_path.glob("paceline-runs/*"))).traces("candidate")
    assert not ssh.path("n1", tmp_path).exists()


def test_a_library_that_one_arm_names_and_only_this_machine_has_is_refused(ssh, tmp_path):
    ssh.share_python()
    # A watched program's launches work in private copies, so even the project's own file is not at this path there.
    library = parts.write(tmp_path / "project/libslow.so", "")
    spec = {"workload": {"command": ["true"], "hook": "auto"}, "candidate": {"env": {"LD_PRELOAD": str(library)}}}
    file = parts.write(tmp_path / "project/spec.json", json.dumps(spec | {"cluster": ssh.section()}))
    done = ssh.paceline("gate", file, cwd=tmp_path)
    assert done.returncode == 2 and f"{library}, which this machine has and n1" in done.stderr, done.stderr
