import pytest
import yaml
from support import paceline, paceline_json

from paceline.frameworks.peaks import gpu_named, peak_flops
from paceline.frameworks.registry import framework
from paceline.records.errors import InputError
from paceline.records.evidence import Gpu
from paceline.spec.catalog import workload_catalog
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import load_resolved, load_spec

MI300X = Gpu(vendor="rocm", name="AMD Instinct MI300X", arch="gfx942")
MI325X = Gpu(vendor="rocm", name="AMD Instinct MI325X", arch="gfx942")
MI355X = Gpu(vendor="rocm", name="AMD Instinct MI355X", arch="gfx950")
H100 = Gpu(vendor="cuda", name="NVIDIA H100 80GB HBM3", arch="sm_90")


def workload(given):
    return load_spec({"workload": given}).spec.workload


@pytest.mark.parametrize("name", workload_catalog())
def test_every_entry_is_accepted_by_its_framework(name):
    entry = workload(name)
    assert entry.description
    assert not entry.gpu or (entry.gpus and gpu_named(entry.gpu))
    assert entry.source or "tiny" in name or "nano" in name or entry.framework in ("builtin", "jax-collectives")
    for gpus in ((), (MI300X,), (MI355X,), (H100,)):
        framework(entry.framework).check(entry.on(gpus), ClusterSpec(nodes=entry.nodes))


def test_the_batch_follows_the_gpu_and_the_users_own_wins():
    entry = workload("llama-3-8b-maxtext")
    batches = [entry.on(gpus).options["per_device_batch_size"] for gpus in ([MI300X], [MI355X], [H100], [])]
    assert batches == [4, 9, 1, 1]
    own = workload({"extends": "llama-3-8b-maxtext", "options": {"per_device_batch_size": 2}}).on([MI355X])
    assert (own.options["per_device_batch_size"], own.options["remat_policy"]) == (2, "minimal_flash")


def test_a_gpus_name_wins_over_its_architecture():
    entry = workload({"per_gpu": {"mi325x": {"a": 3}, "gfx942": {"a": 2}, "rocm": {"a": 1, "b": 1}}})
    assert entry.on([MI325X]).options == {"a": 3, "b": 1}
    assert entry.on([MI300X]).options == {"a": 2, "b": 1}


def test_405b_has_its_three_required_settings():
    entry = workload("llama-3.1-405b-maxtext").on([MI355X])
    assert (entry.nodes, entry.options["per_device_batch_size"]) == (4, 1)
    assert (entry.xla_flags, entry.limits) == ({"xla_gpu_autotune_level": "0"}, {"nofile": 1048576})


def flops(given):
    entry = workload(given)
    return framework(entry.framework).flops_per_token(entry)


def test_flops_are_six_a_weight_plus_causal_attention():
    # Llama 2 7B has 6,738,415,616 weights. Its embedding and its 65 norms multiply nothing.
    weights = 6_738_415_616 - 32000 * 4096 - 65 * 4096
    assert flops("llama-2-7b-maxtext") == 6 * weights + 6 * 32 * 4096 * 4096


def test_frameworks_agree_on_a_model():
    assert flops("llama-3.1-70b-megatron") == flops("llama-3.1-70b-maxtext")
    assert flops("llama-tiny") == flops("llama-tiny-maxtext")
    shorter = {"extends": "llama-2-7b-maxtext", "options": {"max_target_length": 2048}}
    assert flops("llama-2-7b-levanter") == flops(shorter)


@pytest.mark.parametrize("options", [{"model_name": "new"}, {"base_config": "mine.yml"}, {"primus_config": "a"}])
def test_an_unknown_shape_has_no_count(options):
    assert flops({"framework": "maxtext", "options": options}) is None


@pytest.mark.parametrize(
    ("given", "device", "teraflops"),
    [
        ("llama-3-8b-maxtext", "AMD Instinct MI300X", 1307),
        ("llama-3-8b-fp8-maxtext", "NVIDIA H100 80GB HBM3", 1979),
        ("llama-3.1-70b-fp8-megatron", "AMD Instinct MI355X", 5033),
        ("llama-2-7b-levanter", "NVIDIA A100-SXM4-80GB", 312),
        ("llama-3-8b-fp8-maxtext", "NVIDIA A100-SXM4-80GB", None),
        ("llama-3-8b-maxtext", "NVIDIA H100 PCIe", None),
        ("llama-3-8b-maxtext", "NVIDIA GB200", 2450),
        ("llama-3-8b-maxtext", "NVIDIA GH200 480GB", 989),
        ("llama-3-8b-maxtext", "NVIDIA B300 SXM6 AC", 2250),
        ("llama-3-8b-maxtext", "AMD Instinct MI350 OAM", 2307),
        ("llama-3-8b-maxtext", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("llama-3-8b-maxtext", "AMD Instinct MI300X partition", None),
        ("llama-3-8b-maxtext", "cpu", None),
        ({"options": {"dtype": "float32"}}, "NVIDIA B200", None),
    ],
)
def test_peaks(given, device, teraflops):
    assert peak_flops(workload(given), device) == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize(
    ("name", "arch", "gibibytes"),
    [
        ("mi355x", "gfx950", 288),
        ("AMD Instinct MI325 OAM", "gfx942", 256),
        ("NVIDIA A100-SXM4-40GB", "sm_80", 40),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "sm_80", 10),
        ("NVIDIA GH200 480GB", "sm_90", 96),
        ("GB300", "sm_103", 279),
    ],
)
def test_a_gpu_is_found_by_any_of_its_names(name, arch, gibibytes):
    assert (gpu_named(name).arch, gpu_named(name).memory_bytes) == (arch, gibibytes << 30)


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"'V100' is not in the table.*H100.*MI355X"):
        gpu_named("V100")


@pytest.mark.parametrize(
    ("assignment", "gpus"),
    [
        ("cluster.kind=slurm", 8),
        ("cluster.kind=kubernetes", 8),
        ("cluster={kind: ssh, hosts: [a]}", 8),
        ("cluster.gpus=4", 4),
        ("cluster.gpus=null", None),
        ("cluster.options=[--gpus-per-node=4]", 4),
        ("cluster.options=['--gres=nic:1,gpu:1g.10gb:2']", 2),
        ("cluster.options=[--gpus-per-task=1]", None),
        ("cluster.kind=local", None),
        ("baseline.env.JAX_PLATFORMS=cpu", None),
        ("candidate.env.JAX_PLATFORMS=cpu", 8),
        ("workload=llama-tiny", None),
    ],
)
def test_a_workload_that_is_made_for_gpus_asks_for_them(monkeypatch, assignment, gpus):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    spec = load_spec({"workload": "llama-3.1-405b-maxtext", "cluster": {"kind": "slurm"}}, [assignment]).spec
    assert spec.cluster.gpus == load_resolved(spec.model_dump(mode="json")).spec.cluster.gpus == gpus


def test_the_command_lists_filters_and_suggests():
    _, listed = paceline_json("workloads")
    assert [entry["name"] for entry in listed] == list(workload_catalog())
    table = paceline("workloads", "Mixtral").stdout
    assert "mixtral-8x22b-maxtext" in table
    assert "llama" not in table
    done = paceline("workloads", "lama-3-8b-maxtxt")
    assert done.returncode == 2
    assert "Did you mean 'llama-3-8b-maxtext'?" in done.stderr


def test_a_shown_entry_is_a_spec():
    shown = yaml.safe_load(paceline("workloads", "llama-3.1-405b-maxtext").stdout)
    assert load_spec(shown).spec.workload == workload("llama-3.1-405b-maxtext")
