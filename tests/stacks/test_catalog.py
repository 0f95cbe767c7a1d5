"""The catalog, and looking inside real environments and images."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from containers import base_image, base_sif, derive, podman, push, registry, sh  # noqa: F401
from support import SHARED, needs_shared, paceline, paceline_json

from paceline.records.base import ARMS
from paceline.records.errors import InputError
from paceline.spec.load import load_spec
from paceline.stacks.catalog import catalog, find_release, pinned_reference
from paceline.stacks.inspection import agrees, describe_stack, differences
from paceline.stacks.prepare import prepare_stacks
from paceline.stacks.settings import environment, resolve_settings

V26_2 = "rocm/jax-training:maxtext-v26.2@sha256:a89643388487b1e2fc6b6ef7bd3c44378c05d217309c977a1c18c72d05ebcaeb"
MANIFEST = """\
jax: {url: "https://ci:hunter2hunter2@example.com/jax.git", tracking_ref: main, latest_verified_commit: 0123456}
xla: {url: https://example.com/xla.git, tracking_ref: main, latest_verified_commit: aaaaaaa}
flax: {url: https://example.com/flax.git, tracking_ref: main, patches: {pull/1/head: file://1.patch}}
pydantic: {version: 2.10, mode: pip-constraint}
"""


@pytest.fixture(autouse=True)
def own_catalog(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PACELINE_CATALOG", raising=False)
    (tmp_path / "paceline").mkdir()
    return tmp_path / "paceline/stacks.yaml"


def look(target, runtime="podman", pull=False):
    return describe_stack(str(target), runtime=runtime, pull=pull, say=print)


def install(site, name, version, **origin):
    info = site / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "direct_url.json").write_text(json.dumps(origin))


def collective_library(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    sh("cc", "-shared", "-o", path, "-xc", "-", input=f"int ncclGetVersion(int *v) {{ *v = {code}; return 0; }}")


@needs_shared
def test_the_catalog_has_every_published_release():
    table = (SHARED / "facts/stacks.md").read_text()
    rows = re.findall(r"\| (maxtext-\S+) \| ([\d.]+).*?\| ([\d.]+) \| (\w{64})", table)
    assert len(rows) == 9 and "maxtext-v26.6" in catalog()
    for tag, rocm, jax, digest in rows:
        assert pinned_reference(tag) == f"rocm/jax-training:{tag}@sha256:{digest}"
        assert (catalog()[tag].components["rocm"], catalog()[tag].components["jax"]) == (rocm, jax)
    for name in re.search(r"Names: ([^.]*)\.", table)[1].replace("\n", " ").split(", "):
        assert pinned_reference(f"nvidia-{name}") == f"ghcr.io/nvidia/jax:{name}"


@pytest.mark.parametrize(
    ("image", "pinned"),
    [
        ("maxtext-v26.2", V26_2),
        ("MaxText-v26.2", V26_2),
        ("docker.io/rocm/jax-training:maxtext-v26.2", V26_2),
        (V26_2.replace(":maxtext-v26.2", ""), V26_2),
        ("maxtext-v26.6", "rocm/jax-training:maxtext-v26.6"),
        ("nvidia-maxtext-2024-11-06", "ghcr.io/nvidia/jax:maxtext-2024-11-06"),
        ("docker://rocm/jax-training:maxtext-v26.2", None),
        (V26_2.replace("a896", "0000"), None),
        ("example.com/mine:build-2024-99-99", None),
    ],
)
def test_names_resolve_to_their_digest(image, pinned):
    assert pinned_reference(image) == (pinned or image)


@pytest.mark.parametrize(
    ("day", "cuda"),
    [
        ("2024-07-23", None),
        ("2024-07-24", "12.5.0"),
        ("2024-11-05", "12.6.1"),
        ("2024-11-06", "12.6.2"),
        ("2025-09-01", "13.0"),
    ],
)
def test_a_nightly_has_the_base_of_its_day(day, cuda):
    assert find_release(f"ghcr.io/nvidia/jax:pax-{day}").components.get("cuda") == cuda


def test_an_impossible_date_is_refused():
    with pytest.raises(InputError, match="'2024-02-30' is not a date"):
        find_release("nvidia-jax-2024-02-30")


def test_users_add_and_replace_entries(own_catalog, tmp_path, monkeypatch):
    own_catalog.write_text(f"Prod: {{image: example.com/t:1, digest: sha256:{'1' * 64}}}\nold: example.com/t:0")
    (tmp_path / "team.yaml").write_text("maxtext-v26.2: images/v26.2.sif")
    monkeypatch.setenv("PACELINE_CATALOG", str(tmp_path / "team.yaml"))
    assert pinned_reference("prod") == f"example.com/t:1@sha256:{'1' * 64}"
    assert pinned_reference("maxtext-v26.2") == str(tmp_path / "images/v26.2.sif")
    listed = paceline_json("stack", "list")[1]
    assert {"prod", "old", "maxtext-v25.4", "nvidia-jax"} <= {entry["name"] for entry in listed["stacks"]}
    assert {"cpu", "gfx950", "hopper"} <= {entry["name"] for entry in listed["profiles"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  imgae: x", "stacks.yaml:2: a.imgae: unknown key. Did you mean 'image'?"),
        ("a: {image: x, digest: abc}", "a.digest: a digest is sha256: and 64"),
        ("a: {image: x, components: {python: 3.10}}", "a.components.python: put this version in quotes"),
        ("a: {digest: null}", "a.image: this key is needed"),
        ("a: [x]", "a: this needs a mapping"),
    ],
)
def test_a_bad_catalog_is_explained(own_catalog, text, message):
    own_catalog.write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        catalog()


@pytest.mark.parametrize(
    ("recorded", "found", "expected"),
    [
        ("3.12", "3.12.3", True),
        ("3.1", "3.12.3", False),
        ("7.1.1", "7.1.1-38", True),
        ("6.3.0", "6.3.3-74", False),
        ("f81a3eb4779e3d65", "1.12.0.dev0+f81a3eb", True),
        ("b47d74bf", "0.2.1 (b3c53763aaaa)", False),
        ("2.30.4", "2.30.4 and 2.27.7", False),
    ],
)
def test_a_less_exact_version_agrees(recorded, found, expected):
    assert agrees(recorded, found) == expected


def test_releases_are_compared_without_a_runtime(monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = differences(look("maxtext-v25.11"), look("maxtext-v26.2"))
    assert [(each.name, each.left, each.right) for each in found] == [
        ("rocm", "7.1.0", "7.1.1"),
        ("jax", "0.7.1", "0.8.2"),
    ]
    with pytest.raises(InputError, match=r"Did you mean 'maxtext-v26\.2'"):
        look("maxtext-v26.22")


def test_environments_are_inspected_and_compared(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_API_KEY", "hunter2hunter2")
    monkeypatch.setenv("XLA_FLAGS", "--a=1")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [site] = tmp_path.glob("env/lib/*/site-packages")
    install(site, "jax", "0.9.1")
    install(site, "jax_rocm7_plugin", "0.9.1+rocm7.14.0")
    install(site, "rocm_sdk_core", "7.14.0")
    install(site, "maxtext", "0.2.1", vcs_info={"commit_id": "b47d74bf" * 5})
    (site / "_rocm_sdk_core/lib").mkdir(parents=True)
    (site / "_rocm_sdk_core/lib/librccl.so.1").write_text("cut short")
    code, result = paceline_json("stack", "diff", tmp_path / "env", sys.executable)
    left = result["left"]
    assert code == 0 and "hunter2" not in json.dumps(result)
    assert left["libraries"][str(site / "_rocm_sdk_core/lib/librccl.so.1")] == "does not load"
    assert (left["components"]["maxtext"], left["xla_flags"]) == ("0.2.1 (b47d74bfb47d)", {"a": "1"})
    found = {each["name"]: (each["left"], each["right"]) for each in result["differences"]}
    assert found["jax"] == ("0.9.1", version("jax")) and found["typer"] == (None, version("typer"))
    assert found["rocm"][0] == "7.14.0" and found["jax-rocm7-plugin"][0] == "0.9.1+rocm7.14.0"
    assert "python" not in found


@pytest.fixture(scope="module")
def vendor_image(base_image, tmp_path_factory):  # noqa: F811
    """Laid out like AMD's images, with JAX Toolbox's manifest."""
    root = tmp_path_factory.mktemp("root")
    install(root / "usr/lib/python3/dist-packages", "jax", "0.4.31")
    install(root / "usr/lib/python3/dist-packages", "transformer_engine", "1.12.0.dev0+f81a3eb")
    collective_library(root / "opt/rocm/lib/librccl.so.1.0", 22105)
    (root / "opt/rocm/lib/librccl.so.1").symlink_to("librccl.so.1.0")
    parts = {"MAJOR": 0, "MINOR": 12, "PATCH": 0, "TWEAK": "78ec8622"}
    files = {
        "opt/rocm/.info/version": "6.3.3-74\n",
        "opt/rocm/include/hipblaslt/hipblaslt-version.h": "".join(
            f"#define HIPBLASLT_VERSION_{part}  {value}\n" for part, value in parts.items()
        ),
        "opt/manifest.d/manifest.yaml": MANIFEST,
        "opt/manifest.d/git-clone.yaml": "xla: {url: https://example.com/xla.git, latest_verified_commit: bbbbbbb}",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    variables = 'ENV NCCL_PROTO=Simple HF_TOKEN=hunter2hunter2 XLA_FLAGS="--xla_gpu_autotune_level=0"'
    name = derive("localhost/paceline-test-vendor:1", "COPY . /", variables, context=root)
    yield name
    sh("podman", "rmi", name)


@pytest.mark.full
def test_an_image_is_inspected_not_believed(vendor_image, own_catalog):
    components = {"rocm": "6.3.0", "jax": "0.4.31", "transformer-engine": "f81a3eb4779e", "hipblaslt": "78ec86229999"}
    entry = {"image": vendor_image, "components": components, "env": {"NCCL_PROTO": "LL"}}
    own_catalog.write_text(json.dumps({"vendor": entry}))
    _, found = paceline_json("stack", "show", "vendor", "--runtime", "podman")
    assert found["disagreements"] == [
        "rocm: the catalog has 6.3.0, the image has 6.3.3-74.",
        "NCCL_PROTO: the catalog has 'LL', the image has 'Simple'.",
    ]
    assert found["libraries"] == {"/opt/rocm/lib/librccl.so.1.0": "2.21.5"}
    assert found["sources"] == {
        "jax": "https://<hidden>@example.com/jax.git@0123456",
        "xla": "https://example.com/xla.git@bbbbbbb",
        "flax": "https://example.com/flax.git@main + pull/1/head",
        "pydantic": "2.10",
    }
    assert found["xla_flags"] == {"xla_gpu_autotune_level": "0"} and "hunter2" not in json.dumps(found)
    shown = paceline("stack", "diff", "maxtext-v25.4", "vendor", "--runtime", "podman").stdout
    assert re.search(r"rocm +6.3.0 +-> +6.3.3-74", shown) and "hipblaslt" not in shown


@pytest.mark.full
def test_a_catalog_name_runs_its_digest_after_the_tag_moves(vendor_image, base_image, registry, own_catalog):  # noqa: F811
    tag = push(vendor_image, f"{registry}/team/train:stable")
    digest = look(tag).digest
    own_catalog.write_text(f"prod: {{image: {tag}, digest: {digest}, components: {{jax: 0.4.31}}}}")
    push(base_image, tag)
    given = {"workload": "llama-tiny", "baseline": {"image": "prod"}, "cluster": {"runtime": "podman"}}
    spec = load_spec(given).spec
    stacks = prepare_stacks(spec, ARMS, requires=(), say=print)
    assert [stack.image.digest for stack in stacks.values()] == [digest, digest]
    settled = resolve_settings(spec.baseline, spec.workload, stacks["baseline"], [], folder=Path())
    assert environment(settled)["XLA_FLAGS"] == "--xla_gpu_autotune_level=0"
    assert look("prod", pull=True).disagreements == ()
    own_catalog.write_text(f"prod: {{image: {vendor_image}, digest: sha256:{'1' * 64}}}")
    assert look("prod").disagreements[0].startswith("digest: the catalog has sha256:1111")


@pytest.mark.full
def test_an_apptainer_file_is_inspected(base_sif):  # noqa: F811
    assert look(base_sif, runtime="auto").components["python"].startswith("3.11.")


@pytest.mark.full
def test_flags_are_checked_inside_the_image(base_image, tmp_path):  # noqa: F811
    sh(sys.executable, "-m", "uv", "pip", "install", "--python-version=3.11", "--target", tmp_path, "jaxlib==0.6.2")
    name = derive("localhost/paceline-test-jaxlib:1", "COPY . /usr/lib/python3/dist-packages", context=tmp_path)

    def prepare(**flags):
        given = {"workload": "llama-tiny", "baseline": {"image": name, "xla_flags": flags}}
        prepare_stacks(load_spec(given | {"cluster": {"runtime": "podman"}}).spec, ARMS[:1], requires=(), say=print)

    try:
        # This release aborts where later ones exit, and still has a flag that they lost.
        prepare(xla_gpu_graph_level=0)
        with pytest.raises(InputError, match=r"jaxlib 0.6.2 has no flag .* Did you mean 'xla_gpu_graph_level'"):
            prepare(xla_gpu_graph_levl=0)
    finally:
        sh("podman", "rmi", name)
