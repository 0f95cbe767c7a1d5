import json
import os
import subprocess
import sys

import libraries as parts
import pytest
from containers import base_image, derive, podman  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from paceline import InputError
from paceline.records.search import Answer
from paceline.stats.search import first_bad, minimise


@given(st.data(), st.integers(2, 70))
def test_the_search_survives_broken_points_and_one_wrong_answer(data, count):
    culprit = data.draw(st.integers(1, count - 1))
    broken = data.draw(st.sets(st.integers(1, count - 1), max_size=5)) - {culprit - 1, culprit, count - 1}
    lie, asked = data.draw(st.integers(0, 12)), []

    def compare(good, other):
        asked.append(other)
        bad = (good < culprit <= other) != (len(asked) == lie and good == 0 and other > 1)
        return Answer.BROKEN if other in broken else Answer.BAD if bad else Answer.GOOD

    assert first_bad(count, compare)[:3] == (culprit - 1, culprit, True)
    assert broken or 0 < lie <= len(asked) or len(asked) <= (count - 2).bit_length() + 1


@given(st.sets(st.integers(0, 15), min_size=1, max_size=3))
def test_only_the_differences_that_matter_are_left(needed):
    assert minimise(range(16), lambda subset: needed <= set(subset)) == sorted(needed)


def test_values_are_searched_past_one_that_crashes_and_a_cut_off_search_goes_on(run, spec, tmp_path, history_folder):
    values = "1,1.001,1.002,crash,1.003,1.2,1.21"
    code, found = run("bisect", spec(), "--over", f"env.SECONDS_PER_STEP={values}", "--out", "search")
    assert (code, found["last_good"], found["first_bad"], found["skipped"]) == (0, "1.003", "1.2", ["crash"]), found
    assert found["ratio"] == pytest.approx(1.003 / 1.2, abs=0.002) and not history_folder.exists()
    state = json.loads((file := tmp_path / "search/bisect.json").read_text())
    file.write_text(json.dumps(state | {"attempts": state["attempts"][:-1], "result": None}))
    before = len(list(tmp_path.glob("search/runs/*")))
    assert run("bisect", "--resume", "search")[1]["first_bad"] == "1.2"
    assert len(list(tmp_path.glob("search/runs/*"))) == before + 1


def test_two_arms_are_reduced_to_the_pair_of_settings_that_fails_a_test(run, spec):
    arms = spec(candidate={"env": {"A": 1, "B": 1, "C": 1, "D": 1}})
    code, found = run("bisect", arms, "--test", '[ "$A$C" != 11 ]')
    assert (code, found["culprits"]) == (0, ["env.A=1", "env.C=1"])


def test_a_cause_that_explains_half_says_so(run, spec):
    found = run("bisect", spec(), "--over", "env.SECONDS_PER_STEP=1,1.1,1.101,1.25")[1]
    assert found["first_bad"] == "1.25" and "only a part (12% slower; in all, 20% slower)" in found["notes"][0]
    command = ["sh", "-c", "SECONDS_PER_STEP=$((20 + ${A:-0} + ${B:-0})) exec python -S train.py"]
    found = run("bisect", spec(workload={"command": command}, candidate={"env": {"A": 3, "B": 2}}))[1]
    assert (
        found["culprits"] == ["env.A=3"]
        and "alone explains only a part (13% slower; in all, 20% slower)" in found["notes"][0]
    )


def test_a_port_that_only_some_stacks_find_taken_is_their_fault(run, spec):
    test = '[ $BUILD -lt 3 ] || { echo "OSError: [Errno 98] Address already in use"; exit 1; }'
    assert run("bisect", spec(), "--over", "env.BUILD=1,2,3,4", "--test", test)[1]["first_bad"] == "3"


def test_a_search_for_a_crash_passes_over_a_slowdown(run, spec):
    assert run("bisect", spec(), "--over", "env.SECONDS_PER_STEP=1,1.2,1.21,crash")[1]["first_bad"] == "crash"


SLOW, WRONG, STALLS = {"SECONDS_PER_STEP": 1.3}, {"LOSS_SCALE": 1.5}, {"STALL_EVERY": 7}


@pytest.mark.parametrize(
    ("envs", "cause"),
    [
        ([SLOW | WRONG, SLOW | WRONG, SLOW], "slowdown"),
        ([SLOW | STALLS, SLOW | STALLS, SLOW], "slowdown"),
        ([SLOW, SLOW, SLOW | WRONG], "loss"),
        ([STALLS, STALLS, STALLS], "stalls"),
        ([WRONG, WRONG, WRONG | {"SECONDS_PER_STEP": 1.015}], "loss"),
        ([WRONG | SLOW, WRONG | SLOW, WRONG], "loss"),
    ],
    ids=["slow and wrong", "slow and stalls", "ends wrong", "ends stall", "hardly slower", "wrong and slow"],
)
def test_a_second_fault_does_not_mislead_the_search(run, spec, tmp_path, envs, cause):
    stacks = {f"p{at}": {"env": {"STEPS": 100} | env} for at, env in enumerate([{}, *envs])}
    (tmp_path / "stacks.yaml").write_text(json.dumps(stacks))
    found = run("bisect", spec(gate={}), "--stacks", "stacks.yaml", "--no-reduce")[1]
    assert (found["attempts"][0]["cause"], found["first_bad"], found["skipped"]) == (cause, "p1", [])


def test_missing_days_are_skipped_also_at_the_ends(run, spec, tmp_path):
    for day in (2, 3, 6, 7, 8):
        (tmp_path / f"2026030{day}.yaml").write_text(f"env: {{DAY: {day}}}")
    arguments = "--dates", "2026-03-01..9 March 2026", "--use", "tuning={date:%Y%m%d}.yaml", "--test", "[ $DAY -lt 5 ]"
    code, found = run("bisect", spec(), *arguments)
    assert (code, found["last_good"], found["first_bad"]) == (0, "2026-03-03", "2026-03-06")
    assert [day[-1] for day in found["skipped"]] == ["1", "4", "5", "9"] and "2 between them" in found["notes"][0]


def test_a_planted_commit_is_found_and_the_work_tree_is_untouched(run, spec, tmp_path):
    def git(*args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", "-C", repo, *identity, *args], text=True).strip()

    (repo := tmp_path / "my repo").mkdir()
    git("init", "-q")
    commits = []
    for number, seconds in enumerate([1, 1, None, 1, 1.05, 1.05]):
        (repo / "make.sh").write_text(f"echo {seconds} > speed # {number}" if seconds else "exit 1")
        git("add", "."), git("commit", "-qm", str(number))
        commits.append(git("rev-parse", "HEAD"))
    (repo / "make.sh").write_text("unsaved work")
    before = parts.contents(repo)
    command = ["sh", "-c", 'SECONDS_PER_STEP=$(cat "$BUILD/speed") exec python -S train.py']
    arguments = (
        spec(workload={"command": command}),
        "--repo",
        repo,
        "--build",
        "sh make.sh",
        "--use",
        "env.BUILD={checkout}",
    )
    code, found = run("bisect", *arguments, "--commits", "HEAD~5..HEAD")
    assert (code, found["first_bad"], found["skipped"]) == (0, commits[4], [commits[2]]), found
    tested = run("bisect", *arguments, "--commits", "HEAD~2..HEAD", "--test", "grep -qx 1 speed")[1]
    assert tested["first_bad"] == commits[4] and parts.contents(repo) == before
    with pytest.raises(InputError, match="If the ends are reversed"):
        run("bisect", *arguments, "--commits", "HEAD..HEAD~5")


@pytest.mark.parametrize(("values", "words"), [("1.2,1.1,1", "the ends are reversed"), ("1,2,1.0", "do not differ")])
def test_ends_that_hold_no_regression_are_explained(run, spec, values, words):
    code, found = run("bisect", spec(), "--over", f"env.SECONDS_PER_STEP={values}")
    assert (code, found["first_bad"]) == (4, None) and words in found["headline"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--over", "env.A=1,2,1"], "The ends are the same"),
        (["--over", "enf.A=1,2"], "Did you mean 'env'"),
        (["--over", "env.A"], "lists no values"),
        (["--over", "env.HF_TOKEN=1,hf_abcdefghijklmnopqrstuvwxyz,2"], "secret"),
        (["--dates", "2026-03-09..2026-03-01", "--use", "image=x-{date}"], "is reversed"),
        (["--dates", "3/4/2026..5/4/2026", "--use", "image=x-{date}"], "the day or the month"),
        (["--releases", "maxtext-v26.1..maxtext-26.5"], "Did you mean 'maxtext-v26.5'"),
        (["--over", "env.A=1,2", "--test", "HF_TOKEN=abcdefgh check"], "secret"),
        (["--over", "env.A=1,2", "--cost", "compiles"], "Did you mean 'compile'"),
        (["--over", "env.A=1,2", "--cost", "compile", "--test", "true"], "Give one of them"),
        (["--resume", "search", "--cost", "compile"], "Leave the other options out"),
        ([], "The arms are the same"),
    ],
)
def test_a_bad_question_leaves_no_folder(run, spec, tmp_path, arguments, words):
    with pytest.raises(InputError, match=words):
        run("bisect", spec(), *arguments)
    assert not (tmp_path / "paceline-runs").exists()


def test_releases_and_named_stacks_are_listed_in_order(run, spec, tmp_path):
    listed = run("bisect", spec(), "--releases", "maxtext-v26.3..maxtext-v26.4", "--dry-run")[1]["points"]
    assert [name.partition("v")[2] for name in listed] == ["26.3", "26.3.1", "26.3.2", "26.4"]
    (tmp_path / "stacks.yaml").write_text("old: {env: {V: 1.10}}\nmiddle: {env: {V: 1.10, W: 1}}\nnew: {env: {V: 1.1}}")
    found = run("bisect", spec(), "--stacks", "stacks.yaml", "--test", '[ "$V" = 1.10 ]')[1]
    assert (found["first_bad"], found["culprits"]) == ("new", ["env.V=1.1"])


SORTING = """
import os, time, jax
@jax.jit
def step(x):
    y = jax.numpy.tanh(x @ x)
    return jax.numpy.sort(y, axis=0) if os.environ["SORT"] == "1" else y
x = jax.random.normal(jax.random.key(0), (256, 256))
for number in range(30):
    began = time.perf_counter()
    step(x).block_until_ready()
    print(f"completed step: {number}, seconds: {time.perf_counter() - began:.6f}, loss: 1.0", flush=True)
"""


@pytest.mark.full
def test_the_answer_names_the_line_that_got_slower(run, spec, tmp_path):
    (tmp_path / "sorting.py").write_text(SORTING)
    sorting = spec(workload={"command": [sys.executable, "sorting.py"], "hook": True}, gate={"launch_noise": "2%"})
    code, found = run("bisect", sorting, "--over", "env.SORT=0,1")
    assert (code, [(each["file"], each["line"]) for each in found["findings"][:1]]) == (0, [("sorting.py", 6)]), found
    assert found["findings"][0]["seconds"] > 0


@pytest.mark.full
def test_a_packages_real_releases_are_searched(run, spec):
    code, found = run(
        "bisect",
        spec(),
        "--package",
        "six=1.13.0..1.17.0",
        "--test",
        "python -c \"import six; assert six.__version__ < '1.15'\"",
    )
    assert (code, found["last_good"], found["first_bad"]) == (0, "1.14.0", "1.15.0"), found


@pytest.mark.full
def test_two_images_are_reduced_to_the_variable_that_matters(run, spec, base_image, tmp_path):  # noqa: F811
    newer = derive(f"localhost/paceline-test-newer:{os.getpid()}", "ENV NCCL_PROTO=LL NCCL_ALGO=Ring", context=tmp_path)
    arguments = "--over", f"image={base_image},{newer}", "--test", '[ "$NCCL_PROTO" != LL ]'
    code, found = run("bisect", spec(cluster={"runtime": "podman"}), *arguments)
    assert (code, found["culprits"]) == (0, ["env.NCCL_PROTO=LL"]), found
