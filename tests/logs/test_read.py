import gzip
import json
import random

import pytest
from public_logs import FOLDER, READABLE, index_entry
from support import needs_shared, paceline, paceline_json

from paceline.logs.read import read_log
from paceline.records.errors import InputError

SECONDS = [40.0, 0.3, 2.0, 0.002, 2.0, 2.0, 9.0, 2.0]
LINES = [
    f"completed step: {step}, seconds: {seconds:.3f}, TFLOP/s/device: {200 / seconds:.3f}, "
    f"Tokens/s/device: {8000 / seconds:.3f}, total_weights: 8000, loss: {11 - step / 4:.3f}"
    for step, seconds in enumerate(SECONDS)
]
CLEAN = "".join(f"{line}\n" for line in LINES).encode()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "job.log").write_bytes(content)
        return read_log(tmp_path / "job.log")

    return read


def each_line(template):
    return "".join(template.format(line) for line in LINES).encode()


def test_warm_up_and_bogus_steps_are_dropped_and_stalls_stay(read):
    reading = read(CLEAN)
    assert [step.seconds for step in reading.steps] == SECONDS
    assert [drop.step for drop in reading.dropped] == [0, 1, 3]
    assert (reading.summary.step_seconds, reading.summary.tokens_per_s_per_device) == (2, 4000)


VARIANTS = {
    "srun": each_line(" 12: {}\n"),
    "ray": each_line("\x1b[36m(Worker pid=7, ip=192.0.2.1)\x1b[0m {}\x1b[32m [repeated 3x across cluster]\x1b[0m\n"),
    "ci and absl": each_line("2026-01-02T03:04:05.1234567Z I0102 03:04:05.6 14 metric_logger.py:2] {}\n"),
    "colour": CLEAN.replace(b"seconds: ", b"\x1b[1mseconds:\x1b[0m "),
    "crlf and bom": b"\xef\xbb\xbf" + each_line("{}\r\n"),
    "cr": each_line("{}\r"),
    "progress bar": each_line(" 10%|#   |\r 20%|##  |\r{}\n"),
    "gzip": gzip.compress(CLEAN[:300]) + gzip.compress(CLEAN[300:]),
    "unfinished gzip": gzip.compress(CLEAN)[:-8],
    "every rank": each_line("0: {0}\n1: {0}\n"),
    "stray bytes": b"\0" * 9000 + CLEAN.replace(b"\n", b"\n\xff\xfe\0\x01"),
    "no last line break": CLEAN[:-1],
    "cut in a number": CLEAN + LINES[-1].replace("step: 7", "step: 8")[:-2].encode(),
    "cut in a word": CLEAN + b"completed step: 8, seconds: 2.000, TFL",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logs_are_taken_as_they_are(read, variant):
    clean, reading = read(CLEAN), read(VARIANTS[variant])
    assert (reading.steps, reading.summary) == (clean.steps, clean.summary)


def test_a_nan_on_any_rank_leaves_no_steady_state(read):
    reading = read(CLEAN + LINES[-1].replace("9.250", "nan").encode())
    assert (reading.non_finite_step, reading.summary.step_seconds) == (7, None)
    assert "not finite at step 7" in reading.no_steady_state
    assert json.loads(reading.model_dump_json())["steps"][-1]["loss"] == "nan"


def test_a_second_run_in_one_file_is_pointed_out(read):
    assert "more than once" in read(CLEAN + CLEAN).notes[0]


def test_the_model_and_batch_are_noted(read):
    head = b"Config param model_name: llama3-8b\nConfig param per_device_batch_size: 4.0\nConfig param quantization: \n"
    assert read(head + CLEAN).work == {"model": "llama3-8b", "batch per device": "4"}


def test_a_folder_is_one_job(tmp_path):
    (tmp_path / "node0.log").write_text("\n".join(LINES[:5]) + "\n")
    (tmp_path / "node1.log.gz").write_bytes(gzip.compress(CLEAN))
    (tmp_path / "node2.log").touch()
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(5000))
    assert [step.seconds for step in read_log(tmp_path).steps] == SECONDS
    for model in ("small", "large"):
        (tmp_path / f"{model}.log").write_bytes(f"Config param model_name: {model}\n".encode() + CLEAN)
    with pytest.raises(InputError, match=r"model is large in .*large.log and small in"):
        read_log(tmp_path)


def test_files_that_disagree_are_pointed_out(tmp_path):
    (tmp_path / "a.log").write_bytes(CLEAN)
    (tmp_path / "b.log").write_bytes(CLEAN.replace(b"4000.000", b"3200.000"))
    assert "25% longer" in read_log(tmp_path).notes[0]


def test_launches_of_a_run_are_never_merged(tmp_path):
    for name in ("baseline-1", "candidate-1"):
        (tmp_path / "launches" / name).mkdir(parents=True)
        (tmp_path / "launches" / name / "rank-0.a.log").write_bytes(CLEAN)
    with pytest.raises(InputError, match="holds 2 launches"):
        read_log(tmp_path)


def test_a_collective_test_has_one_median_per_size(read):
    row = "  {} 256 float sum -1 20.0 1.00 {} 0 21.0 1.00 99.0 0\n"
    reading = read("".join(row.format(size, size * cycle) for cycle in (1, 2, 9) for size in (8, 16)).encode())
    assert [(size.bytes, size.bus_gb_per_s) for size in reading.sizes] == [(8, 16), (16, 32)]
    assert len(reading.rows) == 6 and "rows" not in reading.model_dump()


REFUSED = {
    "is empty.*maxtext": b"\n\n",
    "no training steps.*maxtext.*nccl-tests": b"hello\n",
    "is binary": random.Random(0).randbytes(5000),
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "damaged gzip": gzip.compress(CLEAN)[:20] + b"x" * 200,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_is_refused(read, message):
    with pytest.raises(InputError, match=message):
        read(REFUSED[message])


def test_the_command(tmp_path):
    code, answer = paceline_json("read", "-", stdin=CLEAN.decode())
    assert (code, answer["format"], answer["summary"]["step_seconds"]) == (0, "maxtext", 2)
    shown = paceline("read", "-", stdin=CLEAN.decode()).stdout.splitlines()
    assert shown[0].startswith("maxtext: 4,000.0 tokens/s/device, 2.000 s/step")
    # Steps 2 to 7 took 17 s.
    assert shown[1] == "Sustained, pauses included: 2,823.2 tokens/s/device, 2.834 s/step"
    assert shown[7].split()[0] == "3" and "too fast" in shown[7]
    missing = paceline("read", tmp_path / "missing.log")
    assert missing.returncode == 2 and "No such file" in missing.stderr


@needs_shared
@pytest.mark.parametrize("log", READABLE)
def test_real_logs_are_within_two_percent(log):
    entry = index_entry(log)
    reading, expected = read_log(FOLDER / log), entry["expected"]
    assert reading.format == entry["kind"]
    if reading.sizes:
        assert len(reading.rows) == expected["rows"]
        assert max(size.bus_gb_per_s for size in reading.sizes) == expected["peak_out_of_place_busbw"]
        return
    assert (len(reading.steps), reading.steps[-1].loss) == (expected["distinct_steps"], expected["last_loss"])
    assert bool(reading.no_steady_state) == (expected["distinct_steps"] == 1)
    for name in ("step_seconds", "tokens_per_s_per_device", "tflops_per_device"):
        if (value := expected[f"median_{name}"]) is not None:
            assert getattr(reading.summary, name) == pytest.approx(value, rel=0.02)
