"""Profiles, and who wins. These stacks have no interpreter, so no flag is checked."""

import json
import subprocess
from pathlib import Path

import pytest
from support import SHARED, needs_shared, paceline

from paceline.records.errors import InputError
from paceline.records.evidence import Gpu
from paceline.records.image import Image
from paceline.records.stack import PreparedStack
from paceline.spec.stack import Stack
from paceline.spec.workload import Workload
from paceline.stacks.settings import check_stack, environment, resolve_settings
from paceline.stacks.tuning import builtin_profiles, load_profile, pick_profile

IMAGE = Image(reference="base", runtime="podman", id="sha256:0", present=False)


def gpu(arch):
    return Gpu(vendor="cuda" if arch.startswith("sm") else "rocm", name=f"GPU {arch}", arch=arch)


def settled(*archs, inherited=None, image=None, workload=None, folder=Path(), python="/absent", **stack):
    prepared = PreparedStack(python=python, image=image, inherited=inherited or {})
    return resolve_settings(Stack(**stack), Workload(**workload or {}), prepared, [*map(gpu, archs)], folder=folder)


def sources(prepared):
    return {setting.name: (setting.value, setting.source) for setting in prepared.settings}


@pytest.mark.parametrize(
    ("archs", "name"),
    [
        ([], "cpu"),
        (["gfx942"] * 8, "gfx942"),
        (["gfx950:sramecc+:xnack-"], "gfx950"),
        (["gfx90a"], "rocm"),
        (["sm_80"], "ampere"),
        (["sm_90"], "hopper"),
        (["sm_100"], "blackwell"),
        (["sm_90", "sm_100"], "cuda"),
    ],
)
def test_auto_picks_by_architecture(archs, name):
    assert pick_profile([*map(gpu, archs)]).name == name
    assert bool(settled(*archs).notes) == (name in ("rocm", "cuda"))


def test_a_gpu_node_that_is_told_to_use_the_cpu_gets_the_cpu_profile():
    assert environment(settled("sm_90", env={"JAX_PLATFORMS": "cpu"})) == {
        "JAX_PLATFORMS": "cpu",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": "4000000000",
        "MALLOC_ARENA_MAX": "1",
    }


def test_every_setting_has_a_reason_and_a_source():
    for profile in builtin_profiles().values():
        assert all(entry.reason and entry.source for entry in (profile.env | profile.xla_flags).values())


@needs_shared
@pytest.mark.parametrize(
    ("name", "vendor", "arch"),
    [
        ("gfx942", "rocm", "gfx942"),
        ("gfx950", "rocm", "gfx950"),
        ("hopper", "cuda", "sm90"),
        ("blackwell", "cuda", "sm100"),
    ],
)
def test_profiles_hold_the_vendors_defaults(name, vendor, arch):
    published = {
        each["name"]: each["value"] and each["value"].lstrip("0")
        for each in json.loads((SHARED / "facts/flags.json").read_text())["settings"]
        if (each["vendor"], each["use"]) == (vendor, "default") and each["gpu"] in ("all", arch)
    }
    # Hiding logs is not tuning, and the benchmarks' 16-bit atomics can give NaN.
    published.pop("TF_CPP_MIN_LOG_LEVEL", None)
    published |= {"NVTE_CK_IS_V3_ATOMIC_FP32": "1"} if vendor == "rocm" else {}
    profile = builtin_profiles()[name]
    entries = profile.env | profile.xla_flags
    assert {key: entry.value and entry.value.lstrip("0") for key, entry in entries.items()} == published


def test_the_spec_beats_the_workload_beats_the_shell_beats_the_profile(tmp_path):
    (tmp_path / "p.yaml").write_text("env: {A: p, B: p, C: p, D: p}\nxla_flags: {a: p, b: p, c: p, d: p}")
    prepared = settled(
        tuning="p.yaml",
        inherited={"A": "sh", "B": "sh", "C": "sh", "HOME": "/", "XLA_FLAGS": "--a=sh --b=sh --c=sh --e=sh"},
        workload={"env": {"A": "w", "B": "w", "XLA_FLAGS": "--a=w --b=w"}},
        env={"A": "s"},
        xla_flags={"a": "s"},
        folder=tmp_path,
    )
    winners = [("s", "spec"), ("w", "workload"), ("sh", "shell"), ("p", "profile p.yaml")]
    assert sources(prepared) == dict(zip("ABCDabcd", winners * 2, strict=True)) | {"e": ("sh", "shell")}
    assert environment(prepared)["XLA_FLAGS"] == "--a=s --b=w --c=sh --d=p --e=sh"
    assert prepared.settings[2].reason == "Overrides the profile p.yaml, which has 'p'."


def test_a_profile_beats_an_image_and_keeps_its_other_flags():
    baked = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "XLA_FLAGS": "--xla_gpu_enable_command_buffer='' --own=1"}
    prepared = settled("sm_100", image=IMAGE, inherited=baked)
    assert environment(prepared)["CUDA_DEVICE_MAX_CONNECTIONS"] is None
    assert sources(prepared)["xla_gpu_enable_command_buffer"] == ("FUSION,CUSTOM_CALL", "profile blackwell")
    assert sources(prepared)["own"] == ("1", "image")


def test_null_removes():
    shell = {"XLA_FLAGS": "--a=1 --b=2"}
    assert environment(settled(tuning="none", inherited=shell, xla_flags={"a": None})) == {"XLA_FLAGS": "--b=2"}
    assert environment(settled(tuning="none", inherited=shell, env={"XLA_FLAGS": None})) == {"XLA_FLAGS": None}
    assert environment(settled(env={"MALLOC_ARENA_MAX": None}))["MALLOC_ARENA_MAX"] is None


def test_the_memory_fraction_is_not_set_twice():
    # JAX refuses to start with both spellings.
    variables = environment(settled("gfx942", inherited={"XLA_CLIENT_MEM_FRACTION": ".5"}))
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in variables


def test_inherited_secrets_are_never_settings(tmp_path):
    (tmp_path / "p.yaml").write_text("env: {HF_TOKEN: '', LOGIN: guest}")
    inherited = {"HF_TOKEN": "hf_abcdefgh", "LOGIN": "swordfish"}
    prepared = settled(tuning="p.yaml", secrets=["LOGIN"], inherited=inherited, folder=tmp_path)
    assert "hf_abcdefgh" not in prepared.model_dump_json() and "swordfish" not in prepared.model_dump_json()


def test_an_inherited_login_is_never_a_setting(tmp_path):
    (tmp_path / "p.yaml").write_text("env: {JAX_STORE: /tmp}")
    prepared = settled(tuning="p.yaml", inherited={"JAX_STORE": "redis://me:swordfish@db"}, folder=tmp_path)
    assert prepared.settings == ()
    flags = {"XLA_FLAGS": "--xla_dump_to=s3://me:swordfish@bucket"}
    with pytest.raises(InputError, match="--xla_dump_to, from the shell, holds a login"):
        settled(inherited=flags)
    assert "swordfish" not in settled(inherited=flags, xla_flags={"xla_dump_to": None}).model_dump_json()


def test_notes_name_what_will_not_work(tmp_path, monkeypatch):
    assert settled("sm_100", tuning="hopper").notes == ("Profile hopper is for other hardware than sm_100.",)
    monkeypatch.setenv("NCCL_PROTO", "Simple")
    assert "NCCL_PROTO" in settled(image=IMAGE).notes[0]
    site, python = tmp_path / "lib/python3.12/site-packages", str(tmp_path / "bin/python")
    (site / "jaxlib").mkdir(parents=True)
    assert "cannot use the GPU sm_90" in settled("sm_90", packages=["jax"], python=python).notes[0]
    (site / "jax_plugins").mkdir()
    assert settled("sm_90", packages=["jax"], python=python).notes == ()


def test_a_profile_file_extends_a_built_in_one_and_keeps_values_as_typed(tmp_path):
    text = "extends: hopper\nenv: {A: 1.10, B: {value: off, reason: why}, NVTE_FUSED_ATTN: null}\n"
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-16")
    env = load_profile("mine.yaml", folder=tmp_path).env
    names = "A", "B", "NVTE_FUSED_ATTN", "CUDA_DEVICE_MAX_CONNECTIONS"
    assert [env[name].value for name in names] == ["1.10", "off", None, "1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xla_flag: {a: 1}", "p.yaml:1: xla_flag: unknown key. Did you mean 'xla_flags'?"),
        ("env:\n  A: {valeu: 1}", "p.yaml:2: env.A.valeu: unknown key. Did you mean 'value'?"),
        ("extends: hoper", "Did you mean 'hopper'?"),
        ("env: {HF_TOKEN: hf_abcdefgh}", "looks like a secret"),
        ("env: {URI: 'redis://me:pw@db'}", "looks like a secret"),
        ("xla_flags: {a: 'redis://me:pw@db'}", "holds a login"),
        ("env: {XLA_FLAGS: --a=1}", "under 'xla_flags'"),
        ("env: {A B: 1}", "not a valid name"),
        ('env: {A: "a\\0"}', "NUL"),
        ("", "is empty"),
    ],
)
def test_a_bad_profile_file_is_explained(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        check_stack(Stack(tuning="p.yaml"), folder=tmp_path)
    assert message in str(error.value) and "workload" not in str(error.value)
    assert error.value.key == "tuning"


def test_a_misspelt_profile_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'blackwell'"):
        check_stack(Stack(tuning="blakwell"), folder=Path())


def test_stack_env_survives_a_shell_and_keeps_the_users_values(tmp_path):
    (tmp_path / "p.yaml").write_text("""env: {A: "it's $(echo no); x", B: null, C: profile}""")
    done = paceline("stack", "env", "p.yaml", cwd=tmp_path, env={"C": "mine", "XLA_FLAGS": ""})
    script = f'B=set\n{done.stdout}printf "%s|" "$A" "${{B-unset}}" "$C"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == "it's $(echo no); x|unset|mine|"
    assert "Kept your shell's C" in done.stderr
    done = paceline("stack", "env", "p.yaml", "--format", "env-file", cwd=tmp_path, env={"C": "mine"})
    lines = [line for line in done.stdout.splitlines() if not line.startswith("#")]
    assert lines == ["A=it's $(echo no); x", "C=profile"]
