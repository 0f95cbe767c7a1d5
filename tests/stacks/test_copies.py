"""With `keep_packages`, an arm starts from the Python on PATH, and its packages go over a copy of that environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from wheels import User

from paceline.records.base import ARMS
from paceline.records.errors import InputError
from paceline.spec.load import load_spec
from paceline.spec.one_line import OneLine
from paceline.stacks.interpreters import installed_pythons
from paceline.stacks.prepare import prepare_arms
from paceline.stacks.settings import environment

OWN_TAG = "cp3{0}-cp3{0}-linux_" + os.uname().machine


@pytest.fixture
def user(tmp_path, monkeypatch):
    (tmp_path / "uv.toml").write_text("no-index = true")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "index"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "my cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    user = User(tmp_path)
    monkeypatch.setenv("PATH", f"{user.venv / 'bin'}:{os.environ['PATH']}")
    return user


def prepare(*assignments, say=print, dry_run=False):
    spec = load_spec(None, assignments, OneLine(["python", "train.py"])).spec
    return tuple(prepare_arms(spec, ARMS, say, dry_run=dry_run).values())


def output(stack, *command):
    done = subprocess.run(command, env=os.environ | environment(stack), capture_output=True, text=True)
    return done.stdout.strip() or None


def value(stack, module):
    return output(stack, "python", "-c", f"import {module} as module; print(getattr(module, 'VALUE', 'a namespace'))")


def test_an_arm_runs_on_the_python_on_path_even_through_a_shim(user, monkeypatch):
    assert [stack.python for stack in prepare()] == [str(user.venv / "bin/python")] * 2
    (shims := user.folder / "shims").mkdir()
    monkeypatch.setenv("PATH", str(shims))
    assert prepare()[0].python == sys.executable
    (shims / "python3").write_text(f'#!/bin/sh\nexec "{user.venv}/bin/python" "$@"\n')
    (shims / "python3").chmod(0o755)
    assert prepare()[0].python == str(user.venv / "bin/python")


def test_the_rest_still_works_the_old_version_is_gone_and_the_original_is_unchanged(user):
    user.publish("dep", "1")
    user.publish("dep", "2")
    user.publish(
        "toy", "1", "Requires-Dist: dep", files=["toy/__init__.py", "toy/old/a.py", "ns/old/a.py"], script="old"
    )
    user.publish("toy", "2", "Requires-Dist: dep==2", files=["toy/__init__.py", "ns/new.py"])
    user.publish("tool", "1", "Requires-Dist: toy<2", files=["tool.py", "ns/tool.py"], script="tool")
    user.install("toy==1", "dep==1", "tool")
    (user.folder / "src").mkdir()
    (user.folder / "src/mine.py").write_text("VALUE = 'editable'")
    (user.site / "mine.pth").write_text(os.path.relpath(user.folder / "src", user.site))
    before = user.state()

    assert "over a copy of the environment" in prepare("candidate.packages=toy==2", dry_run=True)[1].notes[0]
    baseline, candidate = prepare("candidate.packages=toy==2")
    assert (output(baseline, "tool"), output(candidate, "tool")) == ("1", "2")
    modules = ("mine", "ns.tool", "ns.new", "toy.old", "ns.old")
    assert [value(candidate, each) for each in modules] == ["editable", "1", "2", None, None]
    copy = Path(candidate.python).parent.parent
    assert [path.name for path in copy.glob("lib/*/*/toy-*")] == ["toy-2.dist-info"] and not (copy / "bin/old").exists()
    assert next(copy.glob("lib/*/*/tool.py")).samefile(user.site / "tool.py")
    assert candidate.notes == (
        "These ask for other versions: tool (toy<2). If one is used, add a release that fits.",
        "Dependencies that differ from the baseline's too: dep 1 -> 2.",
    )
    assert user.state() == before and not Path(baseline.python).is_relative_to(user.venv)


@pytest.mark.full
def test_a_copy_is_made_once_and_again_when_the_original_changes(user):
    user.publish("toy", "1")
    user.publish("other", "1")
    said = []
    first = prepare("candidate.packages=toy==1", say=said.append)
    assert (value(first[0], "toy"), value(first[1], "toy"), len(said)) == (None, "1", 2)
    assert prepare("candidate.packages=toy==1", say=said.append) == first and len(said) == 2
    user.install("other")
    assert value(prepare("candidate.packages=toy==1")[1], "other") == "1"


@pytest.mark.full
def test_jaxlib_and_the_gpu_plugin_follow_jax_up_and_down(user):
    for version in ("0.1", "0.2", "0.3"):
        user.publish_jax(version)
    user.publish_jax("0.4", plugin=False)
    user.publish("jax_cuda13_pjrt", "0.4", files=["jax_plugins/xla_cuda13/__init__.py"])
    user.install("jax==0.2", "jax-cuda12-pjrt==0.2")
    modules = ("jax", "jaxlib", "jax_plugins.xla_cuda12")
    older, newer = prepare("baseline.packages=jax==0.1", "candidate.packages=jax==0.3")
    assert [value(stack, each) for stack in (older, newer) for each in modules] == ["0.1"] * 3 + ["0.3"] * 3
    assert "jax-cuda12-pjrt 0.1 -> 0.3, jaxlib 0.1 -> 0.3" in newer.notes[0]

    with pytest.raises(InputError, match=r"candidate\.packages: jaxlib 0\.4 cannot use the GPU plugin .* on the CPU"):
        prepare("candidate.packages=jax==0.4")
    _, other_plugin = prepare("candidate.packages=[jax==0.4, jax-cuda13-pjrt==0.4]")
    assert [value(other_plugin, f"jax_plugins.xla_cuda{each}") for each in (12, 13)] == [None, "0.4"]


@pytest.mark.full
def test_an_editable_install_is_not_taken_for_the_release_of_its_number(user):
    user.publish("toy", "1")
    (user.folder / "src").mkdir()
    (user.folder / "src/toy.py").write_text("VALUE = 'editable'")
    (info := user.site / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "direct_url.json").write_text('{"url": "file:///src", "dir_info": {"editable": true}}')
    (info / "RECORD").write_text("toy.pth,,\n")
    (user.site / "toy.pth").write_text(str(user.folder / "src"))
    assert [value(stack, "toy") for stack in prepare("candidate.packages=toy==1")] == ["editable", "1"]


@pytest.mark.full
def test_a_later_site_folder_is_copied_too_also_without_lists_of_files(user):
    """As with system site packages, of which Debian's have no RECORD."""
    user.publish("toy", "1")
    user.publish("toy", "2", files=["toy.py"])
    user.install("toy==1")
    system = user.folder / "usr/lib/python3/dist-packages"
    for name in ("toy", "other"):
        (system / name).mkdir(parents=True)
        for module in ("__init__", "old"):
            (system / name / f"{module}.py").write_text("VALUE = 'system'")
        (system / f"{name}-0.egg-info").write_text(f"Name: {name}\nVersion: 0\n")
    (user.site / "system.pth").write_text(str(system))
    baseline, candidate = prepare("candidate.packages=toy==2")
    assert [value(baseline, each) for each in ("toy", "toy.old", "other")] == ["1", None, "system"]
    assert [value(candidate, each) for each in ("toy", "toy.old", "other")] == ["2", None, "system"]


@pytest.mark.full
def test_packages_for_another_python_move_both_arms_and_what_is_installed(user):
    _, other, *_ = installed_pythons()
    user.publish("toy", "2", f"Requires-Python: ==3.{other.version[1]}.*")
    user.publish("pure", "1")
    for name, minors in {
        "compiled": (sys.version_info.minor, other.version[1]),
        "rare": (sys.version_info.minor,),
    }.items():
        for minor in minors:
            user.publish(name, "1", files=[f"{name}/__init__.py", f"{name}/for{minor}.py"], tag=OWN_TAG.format(minor))
    user.install("pure", "compiled", "rare")
    for stack in prepare("candidate.packages=toy==2"):
        assert [value(stack, each) for each in ("pure", f"compiled.for{other.version[1]}", "rare")] == ["1", "1", None]
        assert stack.notes[0].startswith(f"Runs on {other}") and stack.notes[1].endswith("that Python: rare.")
    with pytest.raises(InputError, match="name it under 'python'"):
        prepare("candidate.packages=toy==2", "baseline.python=python")


@pytest.mark.full
@pytest.mark.parametrize("way", ["script", "shell", "child"])
def test_a_command_that_leaves_the_copy_is_no_pass(user, way):
    user.publish("toy", "1", script="train")
    user.publish("toy", "2", script="train")
    user.install("toy==1")
    (project := user.folder / "project").mkdir()
    options = "--json", "--set=candidate.packages=toy==2", "--set=gate.tolerance=50%"
    step = "completed step: {step}, seconds: 0.01, Tokens/s/device: 1, loss: 1"
    (project / "steps.py").write_text(f"import time\nfor step in range(30): time.sleep(0.01); print(f'{step}')")
    line = f"'{user.venv}/bin/python' steps.py"
    commands = {
        "script": [user.venv / "bin/train"],
        "shell": ["sh", "-c", line],
        "child": ["python", "-c", f"import os; os.system({line!r})"],
    }
    argv = [sys.executable, "-m", "paceline", "gate", *options, "--", *commands[way]]
    result = json.loads(subprocess.run(argv, cwd=project, capture_output=True).stdout)
    assert result["verdict"] == "invalid" and "candidate's packages never arrived" in result["reasons"][0]
