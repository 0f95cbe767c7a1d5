import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import InputError
from paceline.spec.load import load_resolved, load_spec
from paceline.spec.units import format_duration, parse_age, parse_duration, parse_fraction


@pytest.fixture
def load(tmp_path):
    def from_text(text, *assignments, encoding="utf-8"):
        (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
        return load_spec(tmp_path / "s.yaml", assignments).spec

    return from_text


def test_values_reach_programs_as_they_were_typed(load):
    stack = load(
        "workload: llama-tiny\nbaseline:\n"
        "  env: {NCCL_NVLS_ENABLE: 0, A: 1.10, B: off, C: 010, D: true, E: '', F: null}\n"
        "  xla_flags: {--xla_a: True, xla_b: 0, xla_c: on, xla_d: no}\n"
    ).baseline
    assert stack.env == {"NCCL_NVLS_ENABLE": "0", "A": "1.10", "B": "off", "C": "010", "D": "true", "E": "", "F": None}
    assert stack.xla_flags == {"xla_a": "true", "xla_b": "0", "xla_c": "on", "xla_d": "false"}


def test_flags_can_be_pasted(load):
    spec = load("workload: llama-tiny\nbaseline:\n  xla_flags: --xla_a=1 --xla_b --xla_c=''\n")
    assert spec.baseline.xla_flags == {"xla_a": "1", "xla_b": "true", "xla_c": ""}


def test_the_candidate_starts_as_a_copy_of_the_baseline(load):
    spec = load(
        "workload: {extends: llama-tiny, options: {steps: 9}}\n"
        "baseline: {env: {A: 1, B: 2}, packages: [jax==0.10.2, flax], tuning: none, options: {seed: 3}}\n"
        "candidate: {env: {B: 3}, packages: [JAX==0.12.1], options: {steps: 5}}\n"
    )
    assert (spec.candidate.env, spec.candidate.tuning) == ({"A": "1", "B": "3"}, "none")
    assert spec.candidate.packages == ("JAX==0.12.1", "flax")
    assert spec.workload_of("baseline").options == {"model": "llama-tiny", "steps": 9, "seed": 3}
    assert spec.workload_of("candidate").options == {"model": "llama-tiny", "steps": 5, "seed": 3}


def test_set_reaches_any_key(load):
    sets = [
        "workload.options.steps=7",
        "gate.turns=off",
        "gate.budget=1h30m",
        "candidate.env.A=x: [y",
        "cluster.nodes=2",
    ]
    spec = load("workload: llama-tiny\ncandidate:\n", *sets)
    assert (spec.workload.options["steps"], spec.gate.turns, spec.gate.budget) == (7, "off", 5400)
    assert (spec.candidate.env, spec.cluster.nodes) == ({"A": "x: [y"}, 2)


def test_paths_start_at_the_specs_folder(load, tmp_path):
    spec = load("workload: llama-tiny\nbaseline: {python: env/bin/python}")
    assert (spec.folder, spec.candidate.python) == (tmp_path, str(tmp_path / "env/bin/python"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    text = "# A title\n\nworkload: llama-tiny\ngate:\n  tolerance: 3 %\n"
    assert load(text.replace("\n", "\r\n"), encoding=encoding) == load(text)


def test_anchors_merge(load):
    spec = load("workload: llama-tiny\nbaseline: {env: &e {A: 1, B: 2}}\ncandidate: {env: {B: 3, <<: *e}}")
    assert spec.candidate.env == {"A": "1", "B": "3"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("workload: lama-tiny", ["s.yaml:1: workload:", "'llama-tiny'"]),
        ("workload: llama-tiny\ncanddiate: {}", ["s.yaml:2: canddiate:", "'candidate'"]),
        ("workload: llama-tiny\nbaseline:\n  xla_flag:\n", ["s.yaml:3: baseline.xla_flag:", "'xla_flags'"]),
        ("workload: llama-tiny\ngate:\n  tolerence: 2%", ["s.yaml:3: gate.tolerence:", "'tolerance'"]),
        ("workload: llama-tiny\ngate: {budget: 30mn}", ["s.yaml:2: gate.budget:", "'min'"]),
        ("workload: llama-tiny\ngate: {budget: 1:30}", ["ambiguous", "1h30m"]),
        ("workload: llama-tiny\ngate: {tolerance: 2}", ["gate.tolerance", "'2%'"]),
        ("workload: llama-tiny\ngate: {turns: atuo}", ["gate.turns", "'auto'"]),
        ("workload: llama-tiny\ncluster: {kind: slurn}", ["s.yaml:2: cluster.kind:", "'slurm'"]),
        ("workload: llama-tiny\ncluster: {kind: slurm, partiton: a}", ["s.yaml:2: cluster.partiton:", "'partition'"]),
        ("workload: llama-tiny\ncluster: {partition: a}", ["s.yaml:2: cluster:", "Add 'kind: slurm'"]),
        ("workload: llama-tiny\ncluster: slurm", ["s.yaml:2: cluster:", "needs a mapping"]),
        ("workload: llama-tiny\nbudget: 5m", ["belongs under 'gate'"]),
        ("workload: llama-tiny\nworkload: llama-nano", ["s.yaml:2", "given twice"]),
        ("workload: llama-tiny\nbaseline:\n\tenv: {}", ["s.yaml:3", "Indent with spaces"]),
        ("workload: llama-tiny\nbaseline: {env: {HF_TOKEN: hf_abcdefgh}}", ["secrets: [HF_TOKEN]"]),
        ("workload: llama-tiny\nbaseline: {packages: ['https://me:pw@example.com/a.whl']}", ["holds a login"]),
        (
            "workload: llama-tiny\nbaseline: {env: {URI: 'postgresql://me:pw@db/x'}}",
            ["env.URI: this URL holds a login"],
        ),
        ("workload: {command: [train, '--cache=redis://:pw@db']}", ["command: this URL holds a login"]),
        ("workload: {command: [a], options: {b: {'s3://me:pw@c': 1}}}", ["options.b: this URL holds a login"]),
        ("workload: llama-tiny\nbaseline: {secrets: [SURELY_NOT_SET]}", ["SURELY_NOT_SET is not set"]),
        ("", ["is empty"]),
        ("gate: {}", ["no workload"]),
        ("\0\1\2", ["not a text file"]),
        ("a: " + "[" * 5000, ["at most 20 levels"]),
        ("a: &a [*a]", ["at most 20 levels"]),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), ["50,000 values"]),
        ("#" * (2 << 20), ["larger than 1 MiB"]),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named_with_its_place_and_remedy(load, text, words):
    with pytest.raises(InputError) as error:
        load(text)
    assert all(word in str(error.value) for word in words), error.value
    assert "hf_abcdefgh" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("1.5 Hours", 5400), ("1:30:00", 5400), (45, 45), ("2 min", 120)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "days"),
    [("30d", 30), ("2 Weeks", 14), ("36h", 1.5), ("6mo", 180), ("1y", 365), ("0d", 0), ("2026-03-01", None)],
)
def test_ages(text, days):
    assert parse_age(text) == (days and days * 86400)


@pytest.mark.parametrize("text", ["6m", "6ms", "30", "30s", "3minss", "3 march"])
def test_an_age_without_a_clear_unit_is_refused(text):
    with pytest.raises(ValueError, match="is not an age"):
        parse_age(text)


@pytest.mark.parametrize("text", ["2.5%", "2,5 %", 0.025])
def test_fractions(text):
    assert parse_fraction(text) == pytest.approx(0.025)


@given(st.floats(0.1, 1e6))
def test_a_printed_duration_can_be_typed_back_and_is_enough(seconds):
    assert seconds <= parse_duration(format_duration(seconds)) < seconds + 60


KEYS = st.sampled_from(["workload", "baseline", "candidate", "gate", "env", "options", "extends", "command", "python"])
SCALARS = st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["llama-tiny", "", "'", "2%"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_mapping_is_a_spec_or_an_input_error(data):
    try:
        assert load_spec({"workload": "llama-tiny"} | data).spec.gate.budget > 0
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize("word", ["--hf-token=abcdefgh", "--api_key abcdefgh", "--anything=exported"])
def test_a_secret_in_a_command_is_refused(word, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "exported")
    with pytest.raises(InputError, match=r"secret|the value of HF_TOKEN"):
        load_spec({"workload": {"command": f"train {word}"}})


@pytest.mark.parametrize("tolerance", ["2%", "60%"])
def test_a_stored_spec_reads_back_the_same(tolerance):
    spec = load_spec(None, [f"gate.tolerance={tolerance}"]).spec
    assert load_resolved(spec.model_dump(mode="json")).spec == spec
