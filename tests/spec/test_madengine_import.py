"""`paceline workloads import`: madengine's cards become specs, whose scripts run and are judged."""

import json
import os
import subprocess
import sys

import pytest
from support import SHARED, needs_shared, paceline, paceline_json

from paceline.experiments.validate import validate_spec
from paceline.launch.watching.reported import reported_figures
from paceline.records.errors import InputError
from paceline.spec.load import load_spec
from paceline.spec.madengine.importer import import_models
from paceline.spec.madengine.run_model import better_of

CARD = {"name": "m", "scripts": "scripts/m/run.sh", "n_gpus": "1"}
RESULT = 'echo "performance: ${RATE:-1000} samples_per_second"\n'


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / "mad/scripts/m").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "mad")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


@pytest.fixture
def imported(tmp_path):
    def do(*cards, script=RESULT, out="specs"):
        (tmp_path / "mad/scripts/m/run.sh").write_text(script)
        (tmp_path / "mad/models.json").write_text(json.dumps(cards or [CARD]))
        return import_models(tmp_path / "mad/models.json", tmp_path / out)

    return do


def run_command(model, **env):
    """Run a spec's command as a rank does."""
    spec = load_spec(model.spec).spec
    argv, env = [sys.executable, *spec.workload.command[1:]], os.environ | spec.workload.env | env
    return subprocess.run(argv, cwd=spec.folder, env=env, capture_output=True, text=True, timeout=60)


def figures_of(done, tmp_path):
    # A rank's log has no empty lines.
    (log := tmp_path / "log").write_text(done.stdout.lstrip())
    return reported_figures(log)


@needs_shared
def test_every_model_and_tag_of_madengines_own_file_can_be_gated(tmp_path):
    cards = json.loads((file := SHARED / "data/formats/madengine-models.json").read_text())
    done = import_models(file, tmp_path / "specs")
    assert [model.name for model in done.models] == [card["name"] for card in cards]
    for suite in done.suites:
        names = [each.spec.workload.name for each in load_spec(suite.spec).suite]
        assert names == [card["name"] for card in cards if suite.tag in card["tags"]]
    assert {suite.tag for suite in done.suites} == {tag for card in cards for tag in card["tags"]}
    for model, card in zip(done.models, cards, strict=True):
        validate_spec(load_spec(model.spec), "gate")
        assert {note.field for note in model.notes} >= card.keys() & {"dockerfile", "url", "data", "skip_gpu_arch"}
        assert all(note.text in model.spec.read_text() for note in model.notes)


@pytest.mark.full
def test_the_command_imports_runs_and_never_overwrites(imported, tmp_path):
    imported(CARD | {"tags": ["t"], "colour": "red"}, script=f"echo x > ../written; {RESULT}")
    code, done = paceline_json("workloads", "import", "models.json")
    assert (code, done["suites"][0]["models"], done["models"][0]["notes"][0]["field"]) == (0, ["m"], "colour")
    spec = done["models"][0]["spec"]
    assert paceline_json("run", spec, "--out", tmp_path / "run")[1]["ok"]
    assert sorted(each.name for each in (tmp_path / "mad").iterdir()) == ["models.json", "paceline-specs", "scripts"]
    (tmp_path / "mad" / spec).write_text("mine")
    again = paceline("workloads", "import", "models.json")
    assert (again.returncode, (tmp_path / "mad" / spec).read_text()) == (2, "mine")
    assert "Nothing was written" in again.stderr


def test_a_script_gets_its_folder_arguments_and_variables(imported):
    script = (
        'printf "<%s>" "$@" "$MAD_MODEL_NAME" "$V" "$HIP_VISIBLE_DEVICES" "$MAD_MULTI_NODE_RUNNER"; ls . ../scripts\n'
    )
    args = """--n $MAD_RUNTIME_NGPUS 'a $HOME' "b c" 1.10 off ; $(id)"""
    card = {"name": "A/b", "scripts": "scripts/m", "n_gpus": 2, "args": args, "env_vars": {"V": 1.5}}
    [model] = imported(card, script=script + RESULT).models
    done = run_command(model, JAX_LOCAL_DEVICE_IDS="0,1,2,3", HIP_VISIBLE_DEVICES="4,5,6,7")
    words = "<--n><2><a $HOME><b c><1.10><off><;><$(id)><A/b><1.5><4,5><torchrun --standalone --nproc_per_node=2>"
    assert done.stdout.startswith(f"{words}.:\nrun.sh\n\n../scripts:\nm\n")
    assert [note.field for note in model.notes] == ["args"]
    assert "needs 2 GPUs, and has 1" in run_command(model, JAX_LOCAL_DEVICE_IDS="0").stderr


@pytest.mark.parametrize(
    ("script", "fields", "error"),
    [
        (f"echo 'RuntimeError: boom' | cat; {RESULT}", {}, "printed 'RuntimeError:'"),
        (f"echo 'RuntimeError: boom'; {RESULT}", {"log_error_benign_patterns": ["boom"]}, ""),
        (f"echo FAILED; {RESULT}", {"log_error_pattern_scan": "false"}, ""),
        (f"echo oops; {RESULT}", {"log_error_patterns": ["oops"]}, "printed 'oops'"),
        ("echo 'performance:  samples_per_second'", {}, "printed no line"),
        ("echo 'performance: 0 samples_per_second'", {}, "measured nothing"),
        (RESULT, {"multiple_results": "perf.csv"}, "wrote no result to perf.csv"),
        (RESULT, {"url": "https://example.com/a/repo.git"}, "no folder ../mad/repo"),
    ],
)
def test_a_script_that_exits_with_0_fails_where_madengine_says_so(imported, tmp_path, script, fields, error):
    (tmp_path / "mad/perf.csv").write_text("model,performance,metric\nstale,1,tok/s\n")
    done = run_command(imported(CARD | fields, script=script).models[0])
    assert (done.returncode, error in done.stderr) == (1 if error else 0, True)


def test_the_rows_of_multiple_results_are_reported(imported, tmp_path):
    rows = "model, performance, metric\na,9,tok_per_s_per_gpu\na,2,seconds_per_step\na,3,loss\nb,,tok/s\nc,0,tok/s"
    [model] = imported(CARD | {"multiple_results": "p.csv"}, script=f"echo '{rows}' > ../$MAD_OUTPUT_CSV").models
    assert figures_of(run_command(model), tmp_path) == {
        "higher": {"number of results": 3, "a tok_per_s_per_gpu": 9},
        "lower": {"a seconds_per_step": 2},
    }


def test_a_metrics_name_says_what_is_better():
    higher = ["samples_per_second", "samples_per_sec", "TFLOPS_per_gpu", "tok/s", "images", "bytes_per_second"]
    higher += ["tokens_per_ms", "tok_s", "tokens_sec", "GB_s", "steps/hour", "min_speed"]
    lower = ["seconds_per_step", "ms/step", "latency_p99", "time_per_sample", "train_runtime", "milliseconds", "usec"]
    lower += ["elapsed", "minutes", "step_s", "time_of_100_steps_s", "upper_ms"]
    assert {better_of(name) for name in higher} == {"higher"}
    assert {better_of(name) for name in lower} == {"lower"}
    assert {better_of(name) for name in ("pass", "eval_loss", "peak_memory")} == {None}


def test_secrets_are_named_and_never_written(imported, tmp_path, monkeypatch):
    env = {"HF_TOKEN": "s3cret-1", "MAD_SECRETS_HFTOKEN": "s3cret-2", "DB": "pg://me:s3cret-3@db", "COPY": "s3cret-1"}
    env["CONFIG"] = '{"steps": "10", "api_key": "s3cret-10"}'
    card = CARD | {
        "env_vars": env | {"MAX_TOKENS": "1000000"},
        "args": "--hf-token s3cret-4 --api_key=s3cret-5 --x s3cret-2 --steps 1000000",
        "url": "https://me:s3cret-6@example.com/repo?token=s3cret-7",
        "additional_docker_run_options": "-e KEY=s3cret-8",
        "password": "s3cret-9",
        "tags": ["t"],
    }
    done = imported(card, CARD | {"env_vars": {"A": ["s3cret"]}}, script=f'echo "$@"; {RESULT}')
    assert "s3cret" not in done.model_dump_json() + "".join(file.read_text() for file in done.folder.iterdir())
    with pytest.raises(InputError, match="HF_TOKEN is not set"):
        load_spec(done.models[0].spec)
    for name in (*env, "MAD_SECRETS_ARG2", "MAD_SECRETS_ARG3", "MAD_SECRETS_ARG5"):
        monkeypatch.setenv(name, "given-again")
    (tmp_path / "mad/repo").mkdir()
    given = "--hf-token given-again --api_key=given-again --x given-again --steps 1000000\n"
    assert run_command(done.models[0]).stdout.startswith(given)


def test_names_stay_text_and_get_files_of_their_own(imported):
    names = ["../../x", "X", "x", "a\ncandidate: {env: {A: b}}\x1b[2J\u2028b", "日本語", "tag-t", "null"]
    done = imported(*(CARD | {"name": name, "tags": "t, ../t", "data": name} for name in names))
    files = [each.spec.name for each in (*done.models, *done.suites)]
    assert sorted(each.name for each in done.folder.iterdir()) == sorted([*files, "run_model.py"])
    for model, name in zip(done.models, names, strict=True):
        spec = load_spec(model.spec).spec
        assert (spec.workload.env["MAD_MODEL_NAME"], spec.candidate.env, model.name.isprintable()) == (name, {}, True)


def test_a_tag_is_split_by_nodes_and_at_99_models(imported):
    wide = CARD | {"name": "wide", "tags": ["t"], "distributed": {"nnodes": "4"}, "timeout": 7200}
    done = imported(wide, CARD | {"tags": ["t"], "n_gpus": "-1"}, *[CARD | {"tags": ["t"]}] * 99)
    assert [(suite.spec.stem, len(suite.models)) for suite in done.suites] == [
        *(("tag-t", 99), ("tag-t-2", 1), ("tag-t-4-nodes", 1))
    ]
    assert {each.spec.workload.gpus for each in load_spec(done.suites[0].spec).suite} == {8}
    spec = load_spec(done.suites[2].spec).spec
    assert (spec.cluster.nodes, spec.gate.budget, spec.gate.start_timeout) == (4, 7200, 7200)


def test_the_files_under_scripts_are_imported_too(imported, tmp_path):
    (nested := tmp_path / "mad/scripts/m/models.json").write_text('[{"name": "n", "scripts": "run.sh"}]')
    (tmp_path / "mad/scripts/made").mkdir()
    (tmp_path / "mad/scripts/made/get_models_json.py").write_text("raise SystemExit")
    done = imported()
    assert ([each.name for each in done.models], [each.name for each in done.skipped]) == (["m", "m/n"], ["made/*"])
    [alone] = import_models(nested, tmp_path / "alone").models
    assert (alone.name, run_command(alone).returncode) == ("m/n", 0)


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        ({"scripts": "a.sh"}, "It has no 'name'"),
        ({"name": "a", "scripts": ""}, "It has no 'scripts'"),
        ("a", "It is not an object"),
        (CARD | {"n_gpus": "many"}, "n_gpus: this should be a valid integer"),
        (CARD | {"args": "'open"}, "args: No closing quotation"),
        (CARD | {"args": "a\0b"}, "null character"),
        (CARD | {"log_error_patterns": ["\0"]}, "null character"),
        (CARD | {"distributed": {"launcher": "slurm_multi"}}, "containers of its own"),
        (CARD | {"nnodes": 10**6}, "cluster.nodes"),
    ],
)
def test_a_bad_card_is_skipped_with_its_reason(imported, card, reason):
    done = imported(card, CARD)
    assert ([each.spec.name for each in done.models], reason in done.skipped[0].reason) == (["m.yaml"], True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_spec(imported, tmp_path, encoding):
    usual = imported(CARD | {"args": "5", "tags": ["a", "b"]}).models[0].spec.read_text()
    text = json.dumps([CARD | {"n_gpus": 1, "args": 5, "tags": "a, b", "url": None}], indent=1).replace("\n", "\r\n")
    (file := tmp_path / "mad/models.json").write_bytes(text.encode(encoding))
    done = import_models(file, tmp_path / "other")
    assert (done.models[0].spec.read_text(), [suite.tag for suite in done.suites]) == (usual, ["a", "b"])


BAD_FILES = {
    ":2: not valid JSON": b"[\n{,}]",
    "must hold a list": b'{"name": "a"}',
    "no model that can be imported": b"[]",
    "not text in UTF-8": b'["\xff"]',
    "nested too deeply": b"[" * 200_000,
    "larger than 8 MiB": b" " * (9 << 20),
    "5,000 is the limit": b"[" + b"1," * 5000 + b"1]",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_and_nothing_is_written(tmp_path, message):
    (file := tmp_path / "models.json").write_bytes(BAD_FILES[message])
    with pytest.raises(InputError, match=message):
        import_models(file, tmp_path / "specs")
    assert not (tmp_path / "specs").exists()


@pytest.mark.full
def test_a_suite_catches_a_lower_figure_and_a_hidden_crash(imported):
    crash = CARD | {"name": "crash", "args": "crash", "tags": ["t"]}
    script = f"""[ -n "$1" -a -n "$RATE" ] && python3 -c 'raise RuntimeError("boom")' | tee log\n{RESULT}"""
    [suite] = imported(CARD | {"tags": ["t"]}, crash, script=script).suites
    code, result = paceline_json("gate", suite.spec, "--set", "candidate.env.RATE=500")
    assert (code, [each["cause"] for each in result["results"]]) == (1, ["slowdown", "crash"])
    ratios = {each["name"]: each["ratio"] for each in result["results"][0]["measures"]}
    assert ratios["reported samples_per_second"] == pytest.approx(0.5)


@pytest.mark.full
def test_a_candidate_that_lacks_one_of_the_figures_is_invalid(imported):
    script = 'printf "model,performance,metric\\na,9,tok/s\\n${ROW:-b},9,tok/s\\n" > $MAD_OUTPUT_CSV'
    [model] = imported(CARD | {"multiple_results": "p.csv"}, script=script).models
    _, result = paceline_json("gate", model.spec, "--set", "candidate.env.ROW=c")
    assert (result["verdict"], "reports b tok/s" in result["reasons"][0]) == ("invalid", True)


@pytest.mark.full
def test_a_script_that_logs_steps_is_judged_by_them(imported, tmp_path):
    (tmp_path / "mad/scripts/m/train.py").write_text(
        "import os, time\n"
        "for step in range(100_000):\n"
        "    time.sleep(pause := float(os.environ.get('PAUSE', 0.02)))\n"
        "    print(f'completed step: {step}, seconds: {pause}, Tokens/s/device: {100 / pause}, total_weights: 100')\n"
    )
    [model] = imported(script="python3 train.py 2>&1 | tee log; echo 'performance: 1 pass'").models
    code, result = paceline_json("gate", model.spec, "--set", "candidate.env.PAUSE=0.1", "--set", "gate.steps=20")
    assert (code, result["took_turns"], result["measures"][0]["unit"]) == (1, True, "tokens/s/device")
