"""Telemetry from end to end, on a local cluster whose nvidia-smi is a stand-in."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import fake_gpus
import pytest
from fake_gpus import H100, LOADED

import paceline
from paceline.experiments.api import run_spec
from paceline.records.progress import QUIET
from paceline.reports.facts import key_figures
from paceline.spec.load import load_spec
from paceline.store.folder import RunFolder

pytestmark = pytest.mark.skipif(Path("/sys/class/kfd").exists(), reason="real AMD GPUs would be found as well")

HEALTHY = H100 | LOADED
HOT = HEALTHY | {"clocks.sm": 1200, "temperature.gpu": 92, "clocks_event_reasons.active": "0x0000000000000024"}


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME", "SLURM_STEP_ID", "JAX_PLATFORMS", "PACELINE_TELEMETRY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("paceline.experiments.publish.render_report", lambda run: "")
    return tmp_path / "bin"


def spec(tools, *, steps, seconds, **env):
    command = [sys.executable, str(Path(__file__).with_name("drawing.py"))]
    env |= {"SENSORS": str(tools / "now.json"), "STEPS": str(steps), "STEP_SECONDS": str(seconds), "WATTS": "400"}
    return {"workload": {"framework": "command", "command": command, "hook": True}, "baseline": {"env": env}}


def run_alone(spec, out):
    return run_spec(load_spec(spec), "run", out=out, progress=QUIET)


def launches(result):
    return RunFolder(result.run).load().launches


def has_ended(pid, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if ") Z " in Path(f"/proc/{pid}/stat").read_text():
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def test_a_run_has_the_power_of_its_own_gpus_steady_steps_and_names_the_hot_one(tools, tmp_path):
    fake_gpus.install(tools, [HOT, HEALTHY, HOT, HEALTHY])
    result = run_alone(spec(tools, steps=40, seconds=0.2, CUDA_VISIBLE_DEVICES="1,2,3"), out=tmp_path / "run")
    [launch] = launches(result)
    assert [(gpu.index, gpu.steady, gpu.watts) for gpu in launch.telemetry] == [(at, True, 400) for at in (1, 2, 3)]
    assert result.tokens_per_joule == pytest.approx(result.sustained_tokens_per_s_per_device / 400)
    hot = f"GPU 2 on {launch.telemetry[0].host}"
    assert f"Heat slowed {hot} for 100% of a launch, at up to 92 C. Have the cooling checked." in result.notes
    assert any(note.startswith(f"The clock of {hot} was 39% under") for note in result.notes)
    assert dict(key_figures(result))["GPUs"] == "1,720 MHz, 400 W a GPU, up to 92 C"
    [sampler] = (tools / "samplers").read_text().split()
    assert has_ended(sampler)


@pytest.mark.full
def test_arms_that_take_long_turns_each_have_their_own_power(tools, tmp_path):
    fake_gpus.install(tools, [HEALTHY] * 2)
    arms = spec(tools, steps=22, seconds=0.4) | {"candidate": {"env": {"WATTS": "600"}}}
    arms |= {"cluster": {"nodes": 2}, "gate": {"launch_noise": "0.2%", "tolerance": "30%", "turns": "on"}}
    result = paceline.gate(arms, out=tmp_path / "run")
    assert result.took_turns
    watts = {arm: each.watts for arm, each in result.telemetry.items()}
    assert watts == pytest.approx({"baseline": 400, "candidate": 600}, rel=0.1)
    assert result.tokens_per_joule["baseline"] > result.tokens_per_joule["candidate"]
    assert [gpu.index for gpu in launches(result)[0].telemetry] == [0, 1]


@pytest.mark.parametrize("loop", ["hangs", "fails"])
def test_a_sampler_that_does_not_work_leaves_the_run_alone(tools, tmp_path, loop):
    fake_gpus.install(tools, [HEALTHY], loop=loop)
    result = run_alone(spec(tools, steps=8, seconds=0.01), out=tmp_path / "run")
    assert result.ok and not result.telemetry and not launches(result)[0].telemetry
    assert all(map(has_ended, (tools / "samplers").read_text().split()))


@pytest.mark.parametrize(("gpus", "switch"), [([HEALTHY], "off"), ([], "")], ids=["off", "no GPU"])
def test_nothing_is_sampled_unless_it_is_wanted(tools, tmp_path, monkeypatch, gpus, switch):
    fake_gpus.install(tools, gpus)
    monkeypatch.setenv("PACELINE_TELEMETRY", switch)
    assert run_alone(spec(tools, steps=8, seconds=0.01), out=tmp_path / "run").ok
    assert not (tools / "samplers").exists()


@pytest.mark.full
def test_a_killed_agent_leaves_no_sampler(tools, tmp_path):
    fake_gpus.install(tools, [HEALTHY], loop="hangs")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec(tools, steps=600, seconds=0.1)))
    with subprocess.Popen([sys.executable, "-m", "paceline", "run", "spec.yaml"], cwd=tmp_path) as run:
        while run.poll() is None and not (tools / "now.json").exists():
            time.sleep(0.1)
        while run.poll() is None and not ((tools / "samplers").exists() and (tools / "samplers").read_text()):
            time.sleep(0.1)
        [sampler] = (tools / "samplers").read_text().split()
        agent = Path(f"/proc/{sampler}/stat").read_text().rpartition(")")[2].split()[1]
        assert str(tmp_path) in Path(f"/proc/{agent}/cmdline").read_text()
        os.kill(int(agent), signal.SIGKILL)
    assert has_ended(sampler)
