"""Start-up, compilation, memory and numerics, measured in real processes."""

import re
import sys
from pathlib import Path

import pytest

from paceline.records.evidence import Evidence
from paceline.records.launch import Launch
from paceline.stats.growth import Scatter, find_growth
from paceline.store.folder import RunFolder
from paceline.verdict.costs import compare_costs
from paceline.verdict.measures import Pair

# Steps of a few microseconds are all noise, and these tests are not about them.
ANY_SPEED = {"tolerance": "99.9%", "launch_noise": "1%"}


@pytest.fixture
def jax_gate(run_gate, spec_for):
    def run(candidate, *, hook=True, **gate):
        workload = {"command": [sys.executable, str(Path(__file__).with_name("jitted.py"))], "hook": hook}
        return run_gate(spec_for({"JAX_PLATFORMS": "cpu"}, candidate, workload=workload, gate=ANY_SPEED | gate))

    return run


def costs(result):
    return {cost.name: cost for cost in result.costs}


def test_host_memory_that_grew_is_in_the_headline_and_fails_only_over_its_limit(run_gate, spec_for):
    spec = spec_for(candidate={"BALLAST_MB": 200})
    result = run_gate(spec)
    said = re.match(r"Pass, but it needs (\d+) MB more host memory", result.headline)
    assert said and int(said[1]) == pytest.approx(200, rel=0.1), result.headline
    grown = costs(result)["host_memory"]
    assert (grown.grew, grown.unit, grown.candidate - grown.baseline) == (True, "bytes", pytest.approx(2e8, rel=0.1))
    assert [measure.name for measure in result.measures] == ["throughput"]
    result = run_gate(spec, "gate.max_growth.host_memory=10%")
    assert (result.verdict, result.cause) == ("regression", "host_memory")


@pytest.mark.full
def test_a_slow_start_is_in_the_headline_and_fails_only_over_its_limit(run_gate, spec_for):
    spec = spec_for(candidate={"START_SECONDS": 2})
    result = run_gate(spec)
    assert (result.verdict, costs(result)["startup"].grew) == ("pass", True)
    assert "longer to start up" in result.headline
    assert [finding.kind for finding in result.findings] == ["startup"]
    assert run_gate(spec, "gate.max_growth.startup=25%").cause == "startup"


def test_a_limit_on_what_was_not_measured_is_no_pass(run_gate, spec_for):
    result = run_gate(spec_for(), "gate.max_growth.compile=25%")
    assert result.verdict == "invalid"
    assert "limits compile, which was not measured" in result.reasons[0]


@pytest.mark.full
def test_a_candidate_that_computes_for_long_before_its_first_step_is_not_hung(run_gate, spec_for):
    result = run_gate(spec_for(candidate={"START_SECONDS": 35}), "gate.budget=50s")
    assert result.verdict == "pass"
    assert "longer to start up" in result.headline


@pytest.mark.full
@pytest.mark.parametrize("hook", [True, False], ids=["turns", "no turns"])
def test_compile_time_memory_and_recompiles_are_read_inside_jax(jax_gate, hook):
    result = jax_gate({"LAYERS": 150, "BALLAST": 25_000_000, "RESHAPE_AT": 15}, hook=hook, max_pairs=1)
    found = costs(result)
    assert list(found) == ["startup", "compile", "recompiles", "memory", "host_memory"]
    assert found["compile"].grew and found["memory"].grew and found["recompiles"].grew
    assert found["memory"].candidate - found["memory"].baseline == pytest.approx(1e8, rel=0.02)
    assert (found["recompiles"].baseline, result.took_turns) == (0, hook)
    assert {"compile", "memory", "recompile"} <= {finding.kind for finding in result.findings}
    assert "compiles" in result.headline and "100 MB more device memory" in result.headline


@pytest.mark.full
def test_with_a_limit_on_compile_time_every_launch_compiles_from_nothing(run_gate):
    spec = {"workload": {"extends": "llama-nano", "options": {"layers": 1, "steps": 12}}}
    # Neither the limit nor the timing can decide after one pair, whatever else the machine does.
    gate = {"max_growth": {"compile": "1000%"}, "tolerance": "0.01%", "launch_noise": "90%", "max_pairs": 2}
    launches = RunFolder(run_gate(spec | {"gate": gate}).run).load().launches
    assert [launch.warm_cache for launch in launches] == [False] * 4


@pytest.mark.full
def test_device_memory_over_its_limit_is_a_regression(jax_gate):
    result = jax_gate({"BALLAST": 2_500_000}, max_growth={"memory": "5%"})
    assert (result.verdict, result.cause) == ("regression", "memory")


@pytest.mark.full
def test_a_short_gradient_is_a_finding_and_under_a_loss_tolerance_a_regression(jax_gate):
    result = jax_gate({"GRADIENT": 0.9}, loss_tolerance="0.001%")
    assert (result.verdict, result.cause) == ("regression", "loss")
    assert "loss differs from step 1" in result.headline
    assert "part at step 1" in next(finding.text for finding in result.findings if finding.kind == "numerics")
    assert jax_gate({}, loss_tolerance="0.001%").verdict == "pass"


@pytest.mark.full
def test_arms_that_repeat_their_losses_and_part_get_a_finding(run_gate, spec_for):
    spec = spec_for(candidate={"LOSS_SCALE": 1.002}, gate={})
    result = run_gate(spec)
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("pass", ["numerics"])
    assert run_gate(spec, "gate.loss_tolerance=0.1%").cause == "loss"
    assert run_gate(spec, "gate.loss_tolerance=0.5%").verdict == "pass"


@pytest.mark.parametrize(("candidate", "over"), [(0, False), (1, True)])
def test_a_limit_on_a_count_that_was_zero_is_decided_at_once(candidate, over):
    growth = find_growth([0], [candidate], Scatter(0, 0, 1, 0), limit=0, last_look=False)
    assert growth == (over, over)


@pytest.mark.parametrize(
    ("platform", "env", "megabytes", "grew", "over_limit"),
    [
        # The first three are peaks of llama-nano with the CPU profile; the second is assembled from two gates.
        ("cpu", {"MALLOC_MMAP_MAX_": "0"}, [(522, 642)], False, None),
        ("cpu", {"MALLOC_MMAP_MAX_": "0"}, [(521, 596), (303, 420), (342, 458)], False, None),
        ("cpu", {"MALLOC_MMAP_MAX_": "0"}, [(637, 596)], False, None),
        ("cpu", {"MALLOC_MMAP_MAX_": "0"}, [(522, 1200)], True, True),
        ("cpu", {}, [(522, 642)], True, True),
        ("gpu", {"MALLOC_MMAP_MAX_": "0"}, [(522, 642)], True, True),
    ],
)
def test_buffers_stranded_on_the_heap_neither_break_nor_meet_a_limit(platform, env, megabytes, grew, over_limit):
    evidence = (Evidence(rank=0, host="node", witness="hook", platform=platform, env=env),)

    def launch(arm, host):
        return Launch(name=arm, arm=arm, pair=0, costs={"memory": 42e6, "host_memory": host * 1e6}, evidence=evidence)

    pairs = [Pair(launch("baseline", before), launch("candidate", after)) for before, after in megabytes]
    _, host = compare_costs(pairs, {"host_memory": 0.1}, last_look=False)
    assert (host.grew, host.over_limit) == (grew, over_limit)
