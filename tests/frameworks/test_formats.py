import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from public_logs import FOLDER, READABLE, index_entry
from support import needs_shared

from paceline.frameworks.registry import log_formats
from paceline.logs.steps import parse_lines
from paceline.records.steps import Size, Step

MEGATRON = " [2026-01-02 03:04:05] iteration       12/      50 | consumed samples:  1536 | "
LEVANTER = 'I20260102 03:04:05 1 levanter.json_logger {"tracker": "json_logger", "event": '
LEVANTER_STEP = (
    f'{LEVANTER}"log", "step": 4, "metrics": {{"optim/learning_rate": 0.0002}}}}\n'
    f'{LEVANTER}"log", "step": 4, "metrics": {{"train/loss": 6.5, "global_step": 4}}}}\n'
    f'{LEVANTER}"log", "step": 4, "metrics": {{"throughput/total_tokens": 5120, '
    '"throughput/tokens_per_second": 4096.0, "throughput/duration": 0.25, '
    '"throughput/gflops_per_second": 3000.0}}'
)
SAMPLES = [
    (
        "maxtext",
        "I0102 metric_logger.py:318] completed step: 5, seconds: 0.667, TFLOP/s/device: 0.051, "
        "Tokens/s/device: 1534.246, total_weights: 1024, loss: 8.488, lm_loss: 8.1, perplexity: 4853.7",
        Step(5, 0.667, 1534.246, 0.051, 8.488, 1024),
    ),
    (
        "maxtext",
        "completed step: 5, seconds: 2E-3, live slice count: 2, moe_lb_loss: 0.1, loss: -inf",
        Step(5, 0.002, loss=-math.inf),
    ),
    ("maxtext", "[Rampup Batch Size Phase] completed step: 0, seconds: 3., loss: .5.", Step(0, 3, loss=0.5)),
    ("maxtext", "completed profiler activation/deactivation step: 7, loss: 2", Step(7, loss=2)),
    ("maxtext", "completed step: 7, seconds: 1.2.3, loss: info", Step(7)),
    (
        "megatron",
        MEGATRON + "elapsed time per iteration (ms): 2500.0 | throughput per GPU (TFLOP/s/GPU): 770.5 | "
        "global batch size:   128 | lm loss: 1.100000E+01 | loss scale: 1.0 | number of nan iterations:   0 |",
        Step(12, 2.5, None, 770.5, 11, 128),
    ),
    (
        "megatron",
        MEGATRON + "elapsed time per iteration (ms): 2500.0/2600.0 | "
        "throughput per GPU (TFLOP/s/GPU): 770.5/760.0 | tokens per GPU (tokens/s/GPU): 1719.0/1700.0 |",
        Step(12, 2.5, 1719, 770.5),
    ),
    (
        "megatron",
        MEGATRON + "\x1b[0mcompute per GPU (TFLOP/s/GPU): 770.5 (avg 760.0)  | "
        "tokens/s/GPU inst/harmonic mean: 1719.0/1700.0 |",
        Step(12, None, 1719, 770.5),
    ),
    (
        "torchtitan",
        "0: INFO - \x1b[31mstep: 20  \x1b[32mloss:  3.4370  \x1b[38;2;180;60;0mgrad_norm:  1.2  "
        "\x1b[33mmemory: 68.57GiB(86.69%)  \x1b[34mtps: 6,785  \x1b[36mtflops: 1,061.56  mfu: 39.73%\n"
        "0: INFO - validate step: 21  loss:  3.1  memory: 60GiB(80%)  tps: 20,000",
        Step(20, None, 6785, 1061.56, 3.437),
    ),
    ("torchtitan", "step:  2  loss: -1.0000  memory: 8GiB(13%)  wps: 100", Step(2, None, 100)),
    (
        "t5x",
        "I0102 logging_writer.py:48] [10] collection=train accuracy=0.1, cross_ent_loss=900, loss=901, "
        "loss_per_nonpadding_target_token=7.04, timing/seconds=1.25, timing/seqs=40, "
        "timing/seqs_per_second=32, timing/seqs_per_second_per_core=16, timing/steps_per_second=4, "
        "timing/target_tokens_per_second=512, timing/target_tokens_per_second_per_core=256\n"
        "I0102 logging_writer.py:48] [11] collection=train timing/uptime=30.2",
        Step(10, 0.25, 256, None, 7.04, 8),
    ),
    (
        "paxml",
        "I0102 programs.py:512] steps/sec: 1.000000\nI0102 programs.py:512] steps/sec: 2.500000\n"
        "I0102 summary_utils.py:918] [PAX STATUS] step_i: 20, training loss: 6.25",
        Step(20, 0.4, loss=6.25),
    ),
    (
        "big-vision",
        "I0102 utils.py:1277] \x1b[35m[5]\x1b[0m uptime = 40.0\n[5] examples_seen = 40.0\n"
        "[10] training_loss = 1.5\n[10] uptime = 42.5\n[10] examples_seen = 80.0\n[10] l2_grads = 9.0",
        Step(10, 0.5, loss=1.5, batch=8),
    ),
    (
        "levanter",
        f'{LEVANTER}"summary", "metrics": {{"hardware_topology": '
        f'{{"devices": [{{"id": 0, "host_id": 0}}, {{"id": 1}}], "local_devices": [{{"id": 0}}]}}}}}}\n'
        + LEVANTER_STEP,
        Step(4, 0.25, 2048, 1.5, 6.5, 1024),
    ),
    ("levanter", LEVANTER_STEP, Step(4, 0.25, loss=6.5, batch=1024)),
]


def read(text):
    return parse_lines(text.splitlines(), log_formats())


@pytest.mark.parametrize(("name", "text", "step"), SAMPLES)
def test_lines_become_steps(name, text, step):
    parsed = read(text)
    assert (parsed.format, parsed.steps) == (name, (step,))


@pytest.mark.parametrize(("name", "text", "step"), SAMPLES)
def test_only_its_own_pattern_finds_a_raw_line_and_its_step(name, text, step):
    for each in log_formats():
        found = list(re.finditer(each.pattern.encode(), text.encode()))
        assert bool(found) == (each.name == name)
        assert not found or str(step.step).encode() in [match["step"] for match in found]


@pytest.mark.parametrize(
    "line",
    [
        "completed step: 3, seconds: 1, loss: nan",
        "completed step: 3, seconds: 1, loss: -NaN, lm_loss: 2",
        MEGATRON + "elapsed time per iteration (ms): 1.0 | number of nan iterations:   1 |",
        f'{LEVANTER}"log", "step": 4, "metrics": {{"train/loss": NaN}}}}',
    ],
)
def test_nan_is_kept(line):
    assert math.isnan(read(line).steps[0].loss)


@pytest.mark.parametrize(
    ("row", "size"),
    [
        ("  1024  256  float  sum  -1  35.20  0.03  0.05  0  34.05  0.03  0.05  0", Size(1024, 0.05, 35.2e-6)),
        ("3: 1024  256  half  none  0  16215  132.4  231.7  2  16203  132.5  231.9  1", Size(1024, 231.7, 0.016215, 3)),
        # Old tables have no root, and some no operation.
        ("  1024  256  float  sum  16215  132.4  231.7  2e-07  16203  132  231  2e-07", Size(1024, 231.7, 0.016215)),
        ("  1024  256  float  50.0  132.4  231.7  N/A  51.0  132.5  231.9  N/A", Size(1024, 231.7, 50e-6)),
        ("  8  4  bfloat16  sum  -1  1.0e+07  1.0  2.0  0  9.9  1.0  3.0  N/A  2026-01-02 03:04:05", Size(8, 2, 10)),
        # With per-iteration timings after each half.
        ("  8  2  float  sum  -1  50.0  1.0  2.0  0  49  51  51  1.2  60  1  3  0  59  61  61  1.0", Size(8, 2, 50e-6)),
    ],
)  # fmt: skip
def test_collective_rows(row, size):
    (found,) = read(row).sizes
    assert (found.bytes, found.bus_gb_per_s, found.wrong) == (size.bytes, size.bus_gb_per_s, size.wrong)
    assert found.seconds == pytest.approx(size.seconds)


def test_a_cut_off_collective_row_is_not_guessed():
    assert not read("  1024  256  float  sum  -1  35.20  0.03  0.05  0  34").sizes


@given(st.sampled_from(SAMPLES), st.integers(0, 400), st.integers(0, 30), st.text("019.,e-+naif /", max_size=8))
def test_damaged_lines_never_raise(sample, start, length, noise):
    text = sample[1]
    read(text[:start] + noise + text[start + length :])


@pytest.mark.parametrize("value", ["0", "nan", "inf", "1e999", "-1"])
def test_odd_numbers_never_raise(value):
    for _, text, _ in SAMPLES:
        read(re.sub(r"\d+\.\d+|(?<==)\d+", value, text))


@needs_shared
@pytest.mark.parametrize("name", READABLE)
def test_public_logs_agree_with_their_index(name):
    entry = index_entry(name)
    parsed, expected = read((FOLDER / name).read_text()), entry["expected"]
    assert parsed.format == entry["kind"]
    if parsed.sizes:
        assert len(parsed.sizes) == expected["rows"]
        assert max(size.bus_gb_per_s for size in parsed.sizes) == expected["peak_out_of_place_busbw"]
    else:
        assert len(parsed.steps) == expected["distinct_steps"]
        assert parsed.steps[-1].loss == expected["last_loss"]
