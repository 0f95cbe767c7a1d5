import random
import tracemalloc

import pytest

from paceline.logs.diagnose import diagnose
from paceline.logs.files import BLOCK_BYTES, LogFile
from paceline.logs.read import read_log
from paceline.logs.scan import scan

STEP = "completed step: {}, seconds: 1.000, loss: 2.000"
FULL = "OSError: [Errno 28] No space left on device"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_flood_is_counted_once_and_hides_nothing(tmp_path, ending):
    draw = random.Random(0).randrange
    lines = [f"{draw(32)}: 03:{draw(60):02} rank {draw(999)}: buffer {draw(1 << 40):#x} is slow" for _ in range(60_000)]
    lines[::100] = map(STEP.format, range(600))
    lines[59_950] = FULL
    log = tmp_path / "job.log"
    log.write_bytes("".join(line + ending for line in lines).encode())
    reading, diagnosis = read_log(log), diagnose(log)
    assert [step.step for step in reading.steps] == list(range(600))
    assert (diagnosis.cause, diagnosis.evidence[0].line) == ("disk-full", 59_951)
    for repeats in (reading.repeats, diagnosis.repeats):
        assert [(repeat.line, repeat.text, repeat.count) for repeat in repeats] == [(2, lines[1], 59_399)]


@pytest.mark.parametrize("seed", range(5))
def test_scanning_keeps_every_message_its_count_and_its_line_number(tmp_path, seed):
    draw = random.Random(seed)
    words = ["".join(draw.choices("ghijk", k=draw.choice([1, 7, 8, 9, 40]))) for _ in range(30)]
    chosen = draw.choices(words, [2.0**-rank for rank in range(30)], k=40_000)
    lines = [f"{draw.randrange(120)} {word} {'z' * 40}" for word in chosen]
    (tmp_path / "job.log").write_text("\n".join(lines))
    counts = dict.fromkeys(words, 0)
    for line in scan(LogFile(tmp_path / "job.log")):
        assert line.text == lines[line.number - 1]
        counts[line.text.split()[1]] += line.times
    assert counts == {word: chosen.count(word) for word in words}


def test_steps_that_are_collapsed_still_show_that_training_went_on(tmp_path):
    lines = [STEP.format(step) for step in range(5000)]
    lines.insert(4000, FULL)
    (tmp_path / "job.log").write_text("\n".join(lines))
    assert diagnose(tmp_path / "job.log").cause is None


@pytest.mark.parametrize("filler", ["x", "1", " ", "a:1", "\0", " 10%|## |\r"])
def test_an_endless_line_takes_bounded_memory(tmp_path, filler):
    log = tmp_path / "job.log"
    log.write_text(f"{STEP.format(0)}\n{filler * (40 * BLOCK_BYTES // len(filler))} {FULL}\n{STEP.format(1)}\n")
    tracemalloc.start()
    reading, diagnosis = read_log(log), diagnose(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * BLOCK_BYTES
    assert (len(reading.steps), diagnosis.cause, diagnosis.evidence[0].line) == (2, "disk-full", 2)
