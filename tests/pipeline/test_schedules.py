from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import paceline, paceline_json

from paceline.pipeline import Cost, Op, PipelineError, Schedule, make_schedule, simulate
from paceline.pipeline.executor import plan_dispatches
from paceline.pipeline.schedules import SCHEDULES
from paceline.pipeline.simulator import balance, choose

RANKS, ROUNDS = st.integers(1, 6), st.integers(2, 4)
TIMES = st.floats(0.1, 3)


@given(st.sampled_from(list(SCHEDULES)), RANKS, ROUNDS, TIMES, TIMES, TIMES)
def test_no_op_starts_before_its_input_or_while_its_rank_is_busy(name, ranks, rounds, forward, backward, weights):
    schedule = make_schedule(name, ranks, ranks * rounds)
    timeline = simulate(schedule, [Cost(forward, backward, weights)] * len(schedule.ranks), transfer=0.1)
    ends, free = {None: 0}, [0] * ranks
    for rank, op, start, end in timeline.spans:
        assert start >= max(free[rank], ends[schedule.needs(op)])
        free[rank] = ends[op] = end
    work = len(schedule.ranks) * ranks * rounds * (forward + backward + weights)
    assert sum(span.end - span.start for span in timeline.spans) == pytest.approx(work)
    # The executor's one order keeps each rank's.
    ops = [op for dispatch in plan_dispatches(schedule) for op in dispatch.ops]
    assert tuple(tuple(op for op in ops if schedule.ranks[op.stage] == r) for r in range(ranks)) == schedule.orders


@given(RANKS, ROUNDS, st.floats(0.5, 1))
def test_bubbles_and_memory_are_the_papers(p, rounds, w):
    m, f, b = p * rounds, 1, 1

    def idle_and_held(name, stages=1):
        timeline = simulate(
            make_schedule(name, p, m), [Cost(f / stages, b / stages, w / stages, 1 / stages)] * p * stages
        )
        return pytest.approx(timeline.seconds - m * (f + b + w), abs=1e-9), timeline.peak_activations[0]

    assert idle_and_held("gpipe") == ((p - 1) * (f + b + w), m)
    assert idle_and_held("1f1b") == ((p - 1) * (f + b + w), p)
    assert idle_and_held("eager-1f1b") == ((p - 1) * (f + b + w), 2 * p - 1)
    assert idle_and_held("interleaved-1f1b", 2) == ((p - 1) * (f + b + w) / 2, p + (p - 1) / 2)
    assert idle_and_held("zero-bubble") == ((p - 1) * (f + b - w), p)
    # DeepSeek's (PP/2 - 1)(F&B + B - 3W), where F&B = F + B runs two at once, is the bound for ops run in turn.
    timeline = simulate(make_schedule("dualpipev", p, m), [Cost(f, b, w)] * 2 * p)
    assert timeline.seconds - 2 * m * (f + b + w) <= (p - 1) * (f + 2 * (b + w) - 3 * w) + 1e-9
    assert max(timeline.peak_activations) == 2 * p + 1


F, B = "forward", "backward"


@pytest.mark.parametrize(
    ("orders", "words"),
    [
        ([[(B, 0, 0), (F, 0, 0)]], "would deadlock: rank 0 needs forward of stage 0"),
        ([[(F, 0, 0), (B, 0, 0), (F, 0, 1), (B, 0, 1)], [(F, 1, 1), (F, 1, 0), (B, 1, 0), (B, 1, 1)]], "deadlock"),
        ([[(F, 0, 0), ("weights", 0, 0), (B, 0, 0)]], "deadlock"),
        ([[(F, 0, 0), (F, 0, 1), (B, 0, 1)]], "lacks the backward of stage 0, microbatch 0"),
        ([[(F, 1, 0), (B, 1, 0)]], "lacks the forward of stage 0"),
        ([[(F, 0, 0), (F, 0, 0), (B, 0, 0)]], "2 times"),
        ([[(F, 0, 0)], [(B, 0, 0)]], "on ranks 0 and 1"),
        ([[("fwd", 0, 0)]], "is not an op"),
        ([], "at least one rank"),
    ],
)
def test_a_bad_schedule_is_refused(orders, words):
    with pytest.raises(PipelineError, match=words):
        Schedule([[Op(*op) for op in order] for order in orders])


def test_auto_balances_the_stages_and_minds_memory():
    assert balance([1, 1, 1, 1, 4], 2) == (4, 1)
    parts = [Cost(1, 1, 1)] * 8
    assert choose(parts, 2, 8)[0].name == "dualpipev"
    schedule, split = choose(parts, 2, 8, max_activations=8)
    assert (schedule.name, split) == ("zero-bubble", (4, 4))
    with pytest.raises(PipelineError, match="Every schedule holds at least"):
        choose(parts, 2, 8, max_activations=2)


def test_the_command_draws_one(tmp_path):
    done = paceline("schedule", "1F1B", "--stages", 2, "--microbatches", 2, "--svg", tmp_path / "s.svg")
    assert "rank 1  ...F0 B0    F1 B1    ......\n" in done.stdout and "bubble 33.3%" in done.stdout
    assert ElementTree.parse(tmp_path / "s.svg").getroot().tag.endswith("svg")
    assert paceline_json("schedule", "gpipe")[1]["bubble"] == pytest.approx(3 / 11)
    refused = paceline("schedule", "dualpipev", "--microbatches", 4)
    assert refused.returncode == 2 and "at least 8 microbatches" in refused.stderr
