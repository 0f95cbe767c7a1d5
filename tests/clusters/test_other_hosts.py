"""Going on with a gate on other SSH hosts."""

import json
import shutil
import venv

import pytest
from networks import eventually
from support import ROOT

from paceline.store.folder import RunFolder
from paceline.verdict.measures import complete_pairs

pytestmark = pytest.mark.full


def test_a_killed_gate_goes_on_with_a_host_replaced_and_uses_no_half_pair(ssh, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (project := tmp_path / "project").mkdir()
    shutil.copy(ROOT / "tests/gate/program.py", project / "train.py")
    # The fourth launch on n1 never starts to train.
    hold = 'echo >>starts; [ "$(hostname):$(wc -l <starts)" != n1:4 ] || sleep 600; exec python3 train.py'
    spec = {
        "workload": {"command": ["sh", "-c", hold]},
        "baseline": {"python": str(tmp_path / "env/bin/python"), "env": {"LAUNCH_NOISE": 0.2}},
        "cluster": ssh.section(hosts=["n1"]),
        "gate": {"launch_noise": "90%", "tolerance": "0.01%", "max_pairs": 2},
    }
    (project / "spec.json").write_text(json.dumps(spec))
    gate = ssh.start("gate", project / "spec.json", "--out", out := tmp_path / "run")
    eventually((out / "launches/004-baseline").exists)
    assert ssh.paceline_json("status", out)[1]["state"] == "running"
    gate.kill()
    gate.communicate()
    assert ssh.paceline_json("status", out)[1]["state"] == "interrupted"
    code, result = ssh.paceline_json("gate", "--resume", out, "--set", "cluster.hosts=[n2]")
    assert (code, result["pairs"]) == (4, 2), result
    pairs = complete_pairs(RunFolder(out).load().launches)
    assert [[launch.evidence[0].host for launch in pair] for pair in pairs] == [["n1", "n1"], ["n2", "n2"]]
    eventually(lambda: not any("sleep 600" in line for line in ssh.processes("n1").values()))
