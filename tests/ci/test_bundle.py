import json
import shutil
import subprocess
import zipfile

import libraries as parts
import pytest
from containers import base_image, derive, podman, sh  # noqa: F401
from support import paceline, paceline_json

from paceline import InputError, gate
from paceline.bundles.archive import read_index
from paceline.bundles.create import bundle_run
from paceline.history.database import History, Selection
from paceline.store.folder import RunFolder


def replay_elsewhere(project, tmp_path, env=None):
    """After the project, its run and its cache are gone."""
    done = paceline("bundle", project / "run", "--out", tmp_path / "night.zip", env=env)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(project)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    return lambda: paceline_json(
        "replay", "../night.zip", cwd=elsewhere, env={"PACELINE_CACHE": str(elsewhere / "cache")}
    )


def test_a_bundle_reruns_with_its_files_and_settings_and_without_secrets(project, tmp_path):
    (project / "mine.yaml").write_text("env: {SECONDS_PER_STEP: 1.25}")
    (project / "run.sh").write_text("#!/bin/sh\nexec python train.py")
    (project / ".env").write_text("KEY=hunter22")
    spec = {
        "workload": {"command": ["sh", "run.sh"]},
        "candidate": {"tuning": "mine.yaml"},
        "gate": {"launch_noise": "0.2%"},
    }
    (project / "spec.json").write_text(json.dumps(spec | {"baseline": {"secrets": ["KEY"]}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEY", "hunter22")
        assert gate(project / "spec.json", out=project / "run").ratio == pytest.approx(0.8)
        code, result = replay_elsewhere(project, tmp_path)()
    assert (code, result["ratio"]) == (1, pytest.approx(0.8)), result
    assert len(History().rows(Selection())) == 1
    with zipfile.ZipFile(tmp_path / "night.zip") as archive:
        assert sorted(archive.namelist()) == ["bundle.json", "files/run.sh", "files/train.py"]
        assert not any(b"hunter22" in archive.read(name) for name in archive.namelist())


def test_a_damaged_or_escaping_bundle_is_refused_and_none_is_overwritten(spec_for, tmp_path):
    folder, path = RunFolder(gate(spec_for(), out=tmp_path / "run").run), tmp_path / "a.zip"
    bundle_run(folder, path, say=print)
    with pytest.raises(InputError, match="never overwritten"):
        bundle_run(folder, path, say=print)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../outside", "")
    with pytest.raises(InputError, match="a path that escapes"):
        read_index(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="is damaged"):
        read_index(path)


@pytest.mark.full
def test_a_swap_in_a_local_image_reruns_with_its_hidden_kernels_after_the_image_is_gone(base_image, project, tmp_path):  # noqa: F811
    parts.rocm_wheels(project / "root/usr/local/lib/python3.11/dist-packages")
    image = derive("localhost/paceline-test-bundled:1", "COPY . /", "ENV BUNDLED=1", context=project / "root")
    slower = parts.artifact(project / "build", step_ms=25)
    options = {"baseline": {"image": image}, "cluster": {"runtime": "podman"}}
    assert parts.gate(project, [slower], command=parts.training(), **options)[0] == 1
    replay = replay_elsewhere(project, tmp_path)
    for stack in json.loads(zipfile.ZipFile(tmp_path / "night.zip").read("bundle.json"))["runs"][0]["spec"].values():
        if isinstance(stack, dict) and stack.get("image"):
            subprocess.run(["podman", "rmi", "--force", stack["image"]], capture_output=True)
    assert image not in sh("podman", "images", "--format={{.Repository}}:{{.Tag}}")
    code, result = replay()
    assert (code, result["ratio"]) == (1, pytest.approx(0.8)), result
    assert len([name for name in read_index(tmp_path / "night.zip").files if "/.kpack/" in name]) == 1
