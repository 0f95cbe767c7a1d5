"""All that release 0.1.0 made public, as surface.yaml lists it, is still there. Anything may be added."""

import dataclasses
import inspect
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import typer
import yaml
from support import ROOT, paceline, paceline_json
from typer.testing import CliRunner

from paceline.cli import app
from paceline.spec.load import load_spec

INPUTS = Path(__file__).with_name("inputs")
PINNED = yaml.safe_load(Path(__file__).with_name("surface.yaml").read_text())
SCALARS = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}
JSON_TYPES = SCALARS | {dict: "object", list: "array"}

IMAGE = {
    "Id": "1" * 64,
    "Architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine()),
    "Config": {"Env": []},
    "RepoTags": ["localhost/base:1"],
}
# Slurm accepts a job and at once forgets it. The only container runtime is a Podman with one image.
STAND_INS = {
    "sbatch": "cat > /dev/null; echo 7",
    **dict.fromkeys(("squeue", "sinfo", "scancel", "scontrol"), "true"),
    "nvidia-smi": 'case "$*" in *compute_cap*) echo "NVIDIA H100, 9.0" ;; esac',
    "podman": f"""case "$*" in *inspect*localhost/base*|*inspect*sha256:1*) echo '{json.dumps([IMAGE])}' ;;
        info*) echo 5.0 ;; *inspect*) false ;; *) echo /usr/bin/python3 ;; esac""",
    **dict.fromkeys(("docker", "apptainer", "enroot"), "false"),
}


def lost(pinned, now, path=""):
    """What `now` lacks of `pinned`, or has otherwise. Mappings may have gained keys."""
    if not (isinstance(pinned, dict) and isinstance(now, dict)):
        return [] if pinned == now else [f"{path} was {pinned!r}, and is {now!r}"]
    gone = [f"{path}/{key} is gone" for key in pinned if key not in now]
    return gone + [each for key in pinned if key in now for each in lost(pinned[key], now[key], f"{path}/{key}")]


@cache
def commands():
    found = [("paceline", typer.main.get_command(app))]
    for name, command in found:
        found += [(f"{name} {word}", each) for word, each in getattr(command, "commands", {}).items()]
    return dict(found)


def describe_parameter(parameter, help_text):
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    # Where the range and the choices are kept depends on Typer's version.
    bounded = getattr(parameter, "type", parameter)
    choices = re.search(rf"{parameter.opts[0]} +[<\[]([\w-]+(?:\|[\w-]+)+)[>\]]", help_text)
    return {
        "takes_value": not getattr(parameter, "is_flag", False),
        "default": "THIS PYTHON" if default == sys.executable else json.loads(json.dumps(default, default=str)),
        "required": parameter.required,
        "repeats": parameter.multiple or parameter.nargs == -1,
        "min": getattr(bounded, "min", None),
        "max": getattr(bounded, "max", None),
        "choices": dict.fromkeys(choices[1].split("|") if choices else (), True),
    }


def describe_command(name):
    """Arguments go by their place, and options by each of their spellings."""
    command, words = commands()[name], name.split()[1:]
    help_text = CliRunner().invoke(app, [*words, "--help"]).stdout
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    named = {f"argument {place}": each for place, each in enumerate(arguments, 1)}
    named |= {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
    return {key: describe_parameter(each, help_text) for key, each in named.items()}


def json_keys(value, path=""):
    """Each key's path, with the type of its value. `[]` stands for a list's items."""
    yield path or ".", JSON_TYPES[type(value)]
    if isinstance(value, dict):
        for key, each in value.items():
            yield from json_keys(each, f"{path}.{key}")
    elif isinstance(value, list):
        for each in value:
            yield from json_keys(each, f"{path}[]")


def pinned_keys(shape, path=""):
    """The same of a shape in surface.yaml."""
    if isinstance(shape, dict):
        for key, each in shape.items():
            yield from pinned_keys(each, f"{path}.{key}")
    elif isinstance(shape, list):
        yield from pinned_keys(shape[0], f"{path}[]")
    else:
        yield path or ".", shape


def schema_shape(schema, definitions):
    """A record's keys at every depth, which no one output has all of."""
    if "$ref" in schema:
        return schema_shape(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for each in (*schema.get("anyOf", ()), *schema.get("allOf", ()), *filter(None, [schema.get("items")])):
        if shape := schema_shape(each, definitions):
            return shape
    return {key: schema_shape(each, definitions) for key, each in schema.get("properties", {}).items()}


def parameters(function):
    """As they would be written, without annotations. A default that is no plain value is `...`."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        plain = type(each.default) in (*SCALARS, tuple)
        default = f"={each.default!r}" if plain else "=..."
        words.append(stars + each.name + ("" if each.default is each.empty else default))
    return words


def broken_calls(pinned, now):
    """Parameters keep their names, places and defaults, and new ones need not be given."""
    names = [word.partition("=")[0] for word in pinned]
    positional = next((at for at, word in enumerate(pinned) if word.startswith("*")), len(pinned))
    kept = {*now, *(word.partition("=")[0] for word in now)}
    moved = [word.partition("=")[0] for word in now[:positional]] != names[:positional]
    return [
        *(f"{word} is gone" for word in pinned if word not in kept and word != "*"),
        *(f"{word} must now be given" for word in now if word not in pinned and not ("=" in word or "*" in word)),
        *([f"the order is now {now}"] if moved else []),
    ]


def attributes(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {*dir(kind), *getattr(kind, "model_fields", ()), *getattr(kind, "__annotations__", ()), *fields}


def find(name):
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name, script in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def folder(stored, stand_ins):
    """What the command lines of surface.yaml read."""
    shutil.copytree(INPUTS, stored / "inputs")
    for arm in ("baseline", "candidate"):
        [log] = stored.glob(f"gate-interrupted/launches/00[12]-{arm}/*.log")
        shutil.copy(log, f"{arm}.log")
    shutil.copy("baseline.log", "copy.log")
    warning = "NCCL WARN Cuda failure 'out of memory'\n"
    Path("failed.log").write_text(Path("baseline.log").read_text() + warning * 200)
    row = "  1048576  262144  float  sum  -1  50.0  20.97  36.70  0  50.0  20.97  36.70  0\n"
    Path("collectives.log").write_text(row * 4)
    return stored


@pytest.mark.parametrize("name", PINNED["commands"])
def test_a_command_takes_the_same_arguments_and_flags(name):
    now, pinned = describe_command(name), PINNED["commands"][name]
    usual = {"default": None, "required": False, "repeats": False, "min": None, "max": None}
    whole = {
        key: usual | each | {"choices": dict.fromkeys(each.get("choices", ()), True)} for key, each in pinned.items()
    }
    assert lost(whole, now) == []
    assert [key for key, each in now.items() if each["required"] and key not in pinned] == []


def test_help_has_both_spellings_and_leaves_out_control():
    short, long = (CliRunner().invoke(app, [flag]) for flag in ("-h", "--help"))
    assert (short.exit_code, short.stdout) == (0, long.stdout)
    assert "control" not in [line.split()[0] for line in long.stdout.splitlines() if line.strip()]


def test_every_command_with_json_has_its_keys_pinned():
    lines = [f"paceline {call['run']} " for calls in PINNED["json"].values() for call in calls]
    with_json = [name for name, flags in PINNED["commands"].items() if "--json" in flags]
    assert [name for name in with_json if not any(line.startswith(f"{name} ") for line in lines)] == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] if name.startswith("slow") else []) for name in PINNED["json"]]
)
def test_commands_exit_with_the_same_codes_and_print_the_same_keys(folder, command, name):
    for call in PINNED["json"][name]:
        code, output = command(*shlex.split(call["run"]))
        now = set(json_keys(output))
        now |= {(path, "any") for path, _ in now}
        assert (code, [key for key in pinned_keys(call["prints"]) if key not in now]) == (call["exit"], []), call["run"]


@pytest.mark.parametrize(("line", "code"), PINNED["errors"].items())
def test_an_error_exits_with_the_same_code(stored, line, code):
    done = paceline(*shlex.split(line))
    assert (done.returncode, done.stdout) == (code, "")


@pytest.mark.parametrize("name", PINNED["records"])
def test_a_record_keeps_its_keys_at_every_depth(name):
    schema = find(name).model_json_schema(mode="serialization")
    assert lost(PINNED["records"][name], schema_shape(schema, schema.get("$defs"))) == []


@pytest.mark.parametrize("name", PINNED["specs"])
def test_a_spec_means_the_same(name, monkeypatch):
    monkeypatch.setenv("HOOK_URL", "json://localhost/never-called")
    case = PINNED["specs"][name]
    loaded = load_spec(case["given"])
    now = [each.spec.model_dump(mode="json") for each in loaded.suite or [loaded]]
    assert lost(case.get("means", case["given"]), now[-1]) == []


@pytest.mark.parametrize(("key", "values"), PINNED["choices"].items(), ids=PINNED["choices"])
def test_a_key_takes_the_same_words(key, values):
    section, name = key.split(".")
    specs = [load_spec({"workload": "llama-nano", section: {name: value}}).spec for value in values]
    assert [spec.model_dump(mode="json")[section][name] for spec in specs] == values


def test_the_catalogs_keep_their_names(command):
    stacks = command("stack", "list")[1]
    now = stacks | {"workloads": command("workloads")[1]}
    for kind, names in PINNED["catalogs"].items():
        assert set(names) - {each["name"] for each in now[kind]} == set()


@pytest.mark.parametrize("module", PINNED["exported"])
def test_a_package_exports_the_same_names(module):
    assert set(PINNED["exported"][module]) - set(import_module(module).__all__) == set()


@pytest.mark.parametrize("name", PINNED["python"])
def test_a_python_name_is_called_and_read_as_before(name):
    pinned, found = PINNED["python"][name], find(name)
    if "parameters" in pinned:
        assert broken_calls(pinned["parameters"], parameters(found)) == []
    for method, words in pinned.get("methods", {}).items():
        assert broken_calls(words, parameters(getattr(found, method))) == [], method
    assert set(pinned.get("attributes", ())) - attributes(found) == set()
    assert [base for base in pinned.get("bases", ()) if not issubclass(found, find(base))] == []
    assert {member: found[member] for member in pinned.get("members", ())} == pinned.get("members", {})


@pytest.mark.full
def test_a_pipeline_shows_the_same_of_itself():
    # In a process of its own, as JAX's number of devices is fixed once it has started.
    script = (
        "import numpy as np, paceline.pipeline as p; x = np.ones((2, 2), 'float32');"
        "print(*dir(p.Pipeline([lambda w, x: x @ w], lambda out, y: (out - y).mean(), [x], (x, x), microbatches=1)))"
    )
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(PINNED["python"]["paceline.pipeline.Pipeline"]["once made"]) - set(names) == set()


def test_the_action_has_the_same_inputs_and_outputs():
    action, pinned = yaml.safe_load((ROOT / "action.yml").read_text()), PINNED["action"]
    assert lost(pinned["inputs"], action["inputs"]) == []
    assert {name for name, each in action["inputs"].items() if each.get("required")} <= {"spec"}
    assert set(pinned["outputs"]) - set(action["outputs"]) == set()


# The documented plugin, but it reads every pinned attribute of what it is given.
READER = """
import dataclasses, json, os, my_package

def read(**given):
    for name, value in given.items():
        for attribute in json.loads(os.environ["ATTRIBUTES"])[name]:
            getattr(value, attribute)

def invoke(workload, placement):
    read(workload=workload, cluster=placement.cluster, gpu=placement.gpus[0])
    return my_package.Invocation((placement.cluster.kind, str(placement.cluster.ranks), workload.options["size"]))

FRAMEWORK = dataclasses.replace(
    my_package.FRAMEWORK, name="reader", invoke=invoke, check=lambda w, c: read(workload=w, cluster=c)
)
"""


@pytest.fixture
def plugins(tmp_path):
    """Where to run, to have both plugins installed."""
    shutil.copy(INPUTS / "my_package.py", tmp_path)
    (tmp_path / "reader.py").write_text(READER)
    (tmp_path / "my_trainer.py").write_text("import os\nfor n in range(12): print('tick', n, os.getenv('TICK', 1))")
    (metadata := tmp_path / "mine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    points = "[paceline.frameworks]\nmine = my_package:FRAMEWORK\nreader = reader:FRAMEWORK\n"
    (metadata / "entry_points.txt").write_text(points)
    return {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path), "ATTRIBUTES": json.dumps(PINNED["plugins read"])}}


def test_the_documented_plugin_is_gated(plugins, tmp_path):
    spec = "{workload: {framework: mine}, candidate: {env: {TICK: 2}}, gate: {launch_noise: 0.2%}}"
    (tmp_path / "spec.yaml").write_text(spec)
    code, result = paceline_json("gate", "spec.yaml", **plugins)
    assert (code, result["ratio"]) == (1, pytest.approx(0.5))


@pytest.mark.parametrize("kind", ["local", "slurm"])
def test_a_plugin_can_read_the_same_of_its_workload_and_placement(plugins, stand_ins, tmp_path, kind):
    workload, cluster = (
        {"framework": "reader", "options": {"size": "large"}},
        {"kind": kind, "nodes": 2, "processes": 3},
    )
    (tmp_path / "spec.yaml").write_text(json.dumps({"workload": workload, "cluster": cluster}))
    plan = paceline_json("run", "spec.yaml", "--dry-run", **plugins)[1]
    assert plan["arms"]["baseline"]["command"] == [kind, "6", "large"]
