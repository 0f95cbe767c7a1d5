import itertools
import shutil

import pytest
from support import SHARED, needs_shared, paceline_json

import paceline

OOM = "jaxlib._jax.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.\n"


@pytest.fixture
def log(tmp_path):
    numbers = itertools.count()

    def write(seconds=1.0, *, steps=range(30), batch=4096, loss="6.000", end=""):
        path = tmp_path / f"{next(numbers)}.log"
        line = f"seconds: {seconds:.3f}, Tokens/s/device: {batch / seconds:.3f}, total_weights: {batch}, loss: {loss}"
        path.write_text("".join(f"completed step: {step}, {line}\n" for step in steps) + end)
        return path

    return write


def test_one_log_each_rests_on_the_default_noise_and_says_so(log):
    code, result = paceline_json("compare", "--baseline", log(), "--candidate", log(1.25))
    assert (code, result["verdict"], result["launch_noise"]["source"]) == (1, "regression", "default")
    assert result["ratio"] == pytest.approx(0.8)
    assert any("dropped steps 0, 1 (warm-up)" in note for note in result["notes"])


def test_a_small_difference_asks_for_more_launches(log):
    result = paceline.compare([log()], [log(1.01)])
    assert result.verdict == "inconclusive"
    assert "more launches of each arm" in result.reasons[-1]


def test_every_launch_counts_when_the_arms_have_different_numbers(log):
    result = paceline.compare([log()], [log(1.0), log(1.25), log(1.25)])
    assert (result.pairs, result.ratio) == (1, pytest.approx(3 / 3.5))


def test_a_resumed_job_is_matched_by_position(log):
    assert paceline.compare([log()], [log(steps=range(500, 530))]).verdict == "pass"


def test_different_batches_are_compared_only_when_declared(log):
    logs = [log()], [log(2.0, batch=8192)]
    assert paceline.compare(*logs).verdict == "invalid"
    assert paceline.compare(*logs, different_work=True).ratio == pytest.approx(1)


def test_nan_blames_the_arm_that_has_it(log):
    assert paceline.compare([log()], [log(0.5, loss="nan")]).verdict == "regression"
    assert paceline.compare([log(loss="nan")], [log()]).verdict == "invalid"


def test_a_crash_must_recur_to_be_a_regression(log):
    once = paceline.compare([log()], [log(steps=range(9), end=OOM)])
    assert (once.verdict, once.diagnosis.cause) == ("invalid", "gpu-oom")
    assert paceline.compare([log()], [log(steps=(), end=OOM), log(steps=(), end=OOM)]).verdict == "regression"


def test_a_log_that_stops_early_is_not_scored(log):
    assert paceline.compare([log()], [log(steps=range(8))]).verdict == "invalid"


def test_a_nan_that_ends_the_job_and_a_crash_in_a_pipe_are_seen(log):
    nan = "RuntimeError: Rank 0: Unexpected result nan (message='found NaN in local forward loss calculation')\n"
    assert paceline.compare([log()], [log(end=nan)]).diagnosis.cause == "nan-loss"
    crashed = log(steps=range(20), end="Segmentation fault (core dumped)\n").read_text()
    assert paceline_json("compare", "--baseline", log(), "--candidate", "-", stdin=crashed)[0] == 3
    assert paceline_json("compare", "--baseline", log(), "--candidate", "-", stdin=log().read_text())[0] == 0


@pytest.mark.parametrize(
    ("start", "late", "others"), [(0, 0, 0), (0, 50, 1), (1000, 50, 0)], ids=["collapses", "one of two", "resumed"]
)
def test_a_loss_that_goes_wrong_late_is_a_regression(log, start, late, others):
    rest = log(steps=range(start + 30, start + 100), loss=late).read_text()
    candidates = [log(steps=range(100))] * others + [log(steps=range(start, start + 30), end=rest)]
    assert paceline.compare([log(steps=range(100))], candidates).verdict == "regression"


def test_a_quarter_of_the_steps_or_errors_after_the_last_decide_nothing(log):
    assert paceline.compare([log(steps=range(100))], [log(steps=range(25))]).verdict == "invalid"
    teardown = "n1:5:9 [0] NCCL WARN socketProgress: Connection closed by remote peer n2<4>\n"
    assert paceline.compare([log()], [log(end=teardown), log(end=teardown)]).verdict == "invalid"


def test_batches_that_differ_are_compared_without_tokens_too(tmp_path):
    for name, batch, ms in (("a", 64, 1000), ("b", 128, 1600)):
        line = f"elapsed time per iteration (ms): {ms} | global batch size: {batch} | lm loss: 6.0E+00 |"
        (tmp_path / name).write_text("".join(f" iteration {step}/ 30 | {line}\n" for step in range(1, 31)))
    assert paceline.compare([tmp_path / "a"], [tmp_path / "b"], different_work=True).ratio == pytest.approx(1.25)


def test_one_log_cannot_count_as_two_launches(log):
    with pytest.raises(paceline.InputError, match="given twice"):
        paceline.compare([log()] * 2, [log(), log()])


def test_collectives_are_judged_by_size_and_the_worst_is_on_top(tmp_path):
    def table(name, slow_size):
        rows = []
        for size in (1024, 1048576, 67108864):
            time = size / 1000 * (1.25 if size == slow_size else 1) + 0.0
            cells = f"{time:.2f}  {size / time / 1000:.2f}  {size / time / 1000:.2f}  0"
            rows.append(f"  {size}  {size // 4}  float  sum  -1  {cells}  {cells}\n")
        (tmp_path / name).write_text("".join(rows))
        return tmp_path / name

    result = paceline.compare([table("a", None)], [table("b", 1048576)])
    assert [measure.verdict for measure in result.measures] == ["pass", "regression", "pass"]
    assert (result.verdict, result.ratio) == ("regression", pytest.approx(0.8, rel=1e-3))


@needs_shared
@pytest.mark.parametrize(
    "name", ["maxtext-tpu-dpo-500steps", "torchtitan-xpu-105steps", "nccl-tests-superbench-allreduce"]
)
def test_a_real_log_equals_its_copy(name, tmp_path):
    path = SHARED / f"data/logs/{name}.log"
    result = paceline.compare([path], [shutil.copy(path, tmp_path)])
    assert (result.verdict, result.ratio) == ("pass", 1)
