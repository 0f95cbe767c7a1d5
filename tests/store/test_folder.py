import json
from pathlib import Path

import pytest

from paceline import InputError
from paceline.store.folder import RunFolder, create_run_folder


def test_format_1_opens_whole():
    folder = RunFolder(Path(__file__).with_name("format-1"))
    run = folder.load()
    assert (run.result.verdict, run.result.ratio) == ("regression", pytest.approx(0.8))
    stored = {"run.json": run.manifest} | {f"launches/{each.name}/launch.json": each for each in run.launches}
    assert len(stored) == 3
    for name, record in stored.items():
        # A step has since gained fields.
        read = record.model_dump(mode="json", exclude_unset=True, exclude={"steps": {"__all__": {"eval_loss", "time"}}})
        assert read == json.loads((folder.path / name).read_text())


@pytest.mark.parametrize(("text", "words"), [('{"format": 99}', "Upgrade"), ('{"form', "damaged"), ("[]", "damaged")])
def test_an_unreadable_run_says_why(tmp_path, text, words):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=words):
        RunFolder(tmp_path).load()


def test_runs_that_start_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {create_run_folder(None, workload="../a b").path for _ in range(3)}
    assert len(paths) == 3
    assert {path.parent for path in paths} == {tmp_path / "paceline-runs"}
