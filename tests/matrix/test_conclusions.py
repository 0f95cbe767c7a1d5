import pytest

from paceline.records.result import GateResult, Measure, RunResult
from paceline.reports.matrix.page import render_matrix
from paceline.stats.decision import Rule
from paceline.verdict.suite import judge_suite


def gate(point, ratio, *, width=0.01, speed=100.0, unit="tokens/s/device", **fields):
    interval, verdict = (ratio - width, ratio + width), "pass" if ratio - width > 0.98 else "inconclusive"
    verdict = "regression" if ratio + width < 1 else verdict
    measure = Measure(name="throughput", unit=unit, ratio=ratio, interval=interval, verdict=verdict, baseline=speed)
    figures = {"verdict": verdict, "ratio": ratio, "interval": interval, "measures": (measure,)}
    return GateResult(point=point, **figures | fields)


def test_the_points_share_the_false_alarms_and_not_the_wrong_passes():
    (alarm, miss), (shared_alarm, shared_miss) = (Rule(0.02, 10, points=points).tails(3) for points in (1, 8))
    assert (shared_alarm, shared_miss) == (alarm / 8, miss)


def test_a_faster_wrong_answer_has_no_rank_and_overlapping_intervals_are_not_behind():
    ratios = {"slow": 0.9, "best": 1.05, "near": 1.04}
    results = [gate({"candidate.image": name}, ratio) for name, ratio in ratios.items()]
    results.append(gate({"candidate.image": "wrong"}, 2, verdict="regression", cause="loss"))
    ranking = [(each.point["candidate.image"], each.rank, each.behind_best) for each in judge_suite(results).ranking]
    assert ranking == [("best", 1, False), ("near", 2, False), ("slow", 3, True), ("wrong", None, False)]


@pytest.mark.parametrize(
    ("small", "large", "width", "grows"),
    [(1, 0.9, 0.01, True), (0.9, 0.9, 0.005, False), (0.9, 1, 0.01, False), (0.9, 0.87, 0.04, None)],
)
def test_a_regression_grows_with_scale_only_beyond_both_intervals(small, large, width, grows):
    sweep = [gate({"cluster.nodes": 8}, large, width=width, speed=80), gate({"cluster.nodes": 2}, small, width=width)]
    suite = judge_suite(sweep)
    [scaling] = suite.scaling
    assert (scaling.nodes, scaling.regression_grows) == ((2, 8), grows)
    assert scaling.efficiency == {"baseline": (1, 0.8), "candidate": (1, pytest.approx(0.8 * large / small))}
    assert ("grows with scale" in suite.headline) == bool(grows)


@pytest.mark.parametrize(("unit", "speeds"), [("samples/s", (100, 200)), ("s", (10, 20)), ("GB/s", (300, 150))])
def test_efficiency_is_per_node_in_every_unit(unit, speeds):
    sweep = [gate({"cluster.nodes": n}, 1, speed=speed, unit=unit) for n, speed in zip((1, 4), speeds, strict=True)]
    assert judge_suite(sweep).scaling[0].efficiency["baseline"] == (1, 0.5)


def test_a_failed_size_is_left_out_of_a_runs_scaling_and_named():
    runs = [RunResult(ok=n != 2, step_seconds=n**0.5, point={"cluster.nodes": n}) for n in (1, 2, 4)]
    suite = judge_suite(runs)
    assert not suite.ok and suite.scaling[0].efficiency == {"baseline": (1, 0.5)}
    assert "no figure for 2 nodes" in suite.scaling[0].text


def test_the_page_draws_the_ranking_and_the_scaling_and_keeps_values_as_text():
    name = "<script>$x$"
    page = render_matrix(judge_suite([gate({"candidate.env.X": name, "cluster.nodes": n}, 1 / n) for n in (1, 2)]))
    assert page.count("<svg") == 2 and "<script" not in page and "&lt;script&gt;$x$" in page
