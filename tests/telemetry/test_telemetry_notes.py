"""What a result says of its GPUs."""

import random

import pytest

from paceline.records.evidence import Evidence
from paceline.records.fleet.telemetry import GpuTelemetry
from paceline.records.launch import Failure, Launch
from paceline.records.result import GateResult, RunResult
from paceline.records.steps import Step
from paceline.reports.facts import key_figures
from paceline.verdict.telemetry import with_telemetry

STEPS = tuple(Step(at, seconds=0.5, tokens_per_s_per_device=10_000) for at in range(20))
IDLE = {"busy": 0, "clock_mhz": 345, "watts": 70}


def gpu(index=0, host="a", **changes):
    usual = {"samples": 30, "steady": True, "clock_mhz": 1800, "clock_spread_mhz": 40, "watts": 500, "busy": 1}
    return GpuTelemetry(host, index, **usual | {"peak_celsius": 70, "power_cap": 1, "thermal_slowdown": 0} | changes)


def launch(arm, gpus, **fields):
    return Launch(name=arm, arm=arm, pair=0, steps=STEPS, telemetry=tuple(gpus), **fields)


def gate(baseline, candidate, verdict="pass", **fields):
    result = GateResult(verdict=verdict, ratio=1, took_turns=True)
    return with_telemetry(result, [launch("baseline", baseline), launch("candidate", candidate, **fields)])


def run(*gpus, devices=None):
    evidence = (Evidence(rank=0, host="a", witness="hook", global_devices=devices),)
    return with_telemetry(RunResult(ok=True), [launch("baseline", gpus, evidence=evidence)])


def test_healthy_gpus_at_their_power_cap_get_figures_and_no_note():
    result = gate([gpu(0), gpu(1, clock_mhz=1700)], [gpu(0, watts=600), gpu(1, clock_mhz=1700, watts=650)])
    assert (result.verdict, result.notes, result.measures) == ("pass", (), ())
    figures = dict(key_figures(GateResult.model_validate_json(result.model_dump_json())))
    assert figures["Candidate GPUs"] == "1,750 MHz, 625 W a GPU, up to 70 C"
    assert figures["Tokens per joule"] == "20 in the baseline, 16 in the candidate"


def test_short_turns_give_one_figure_for_both_arms_and_no_tokens_per_joule():
    result = gate([gpu(steady=False)], [gpu(steady=False, watts=600, clock_mhz=1400)])
    assert not result.tokens_per_joule and not result.notes
    assert dict(key_figures(result))["GPUs"].startswith("1,600 MHz, 550 W a GPU, up to 70 C, for both arms")


@pytest.mark.parametrize(
    ("gpus", "devices", "expected"),
    [
        ([gpu(0), gpu(1, **IDLE)], 1, 20),
        ([gpu(0), gpu(1, **IDLE)], 2, None),
        ([gpu(0), gpu(1, **IDLE)], None, None),
        ([gpu(0), gpu(1, watts=None)], 2, None),
        ([gpu(0)], 2, None),
        ([gpu(0, host="b")], None, None),
        ([gpu(0, samples=4)], 1, None),
    ],
    ids=["one hidden", "one idle", "one perhaps idle", "no power", "one unread", "a node unread", "too few samples"],
)
def test_tokens_per_joule_needs_the_power_of_all_devices(gpus, devices, expected):
    result = run(*gpus, devices=devices)
    assert result.tokens_per_joule == expected and not result.notes


def test_a_few_readings_are_not_shown():
    assert not run(gpu(samples=2)).telemetry


def test_slowdowns_are_noted_even_of_a_launch_that_crashed():
    slowed = [gpu(0, thermal_slowdown=0.4, peak_celsius=91), gpu(1, hardware_slowdown=1 / 30)]
    slowed += [gpu(at, "b", hardware_slowdown=0.5 + at / 10) for at in (2, 3)]
    result = gate([gpu()], slowed, "invalid", failure=Failure(kind="crash", detail=""))
    assert not result.tokens_per_joule and not result.telemetry
    assert result.notes == (
        "Heat slowed GPU 0 on a for 40% of a launch, at up to 91 C. Have the cooling checked.",
        "A hardware slowdown held back GPUs 2-3 on b for 70 to 80% of a launch. Have the power supply checked.",
    )


def test_a_clock_that_differs_between_the_arms_is_noted():
    [note] = gate([gpu(0), gpu(1)], [gpu(0, clock_mhz=1656), gpu(1, clock_mhz=1656)]).notes
    assert note.startswith("The clock of GPUs 0-1 on a was 8% lower in the candidate than in the baseline.")


def test_among_thousands_of_noisy_gpus_only_the_slow_one_is_named():
    noise = random.Random(0)

    def fleet():
        means = {(node, at): 1400 if (node, at) == (77, 5) else 1800 for node in range(256) for at in range(8)}
        return [
            gpu(at, f"n{node}", clock_mhz=noise.gauss(mean, 20), clock_spread_mhz=110)
            for (node, at), mean in means.items()
        ]

    [note] = gate(fleet(), fleet()).notes
    assert note.startswith("The clock of GPU 5 on n77 was 2")
