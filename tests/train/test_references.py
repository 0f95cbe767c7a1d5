"""Against transformers, real checkpoints and real MaxText."""

import json
from pathlib import Path

import devices  # noqa: F401
import jax
import numpy as np
import pytest
from support import ROOT, maxtext_python, outputs_of, paceline_json, start_ranks

from paceline.train.config import parse_config
from paceline.train.engines.spmd import SpmdEngine
from paceline.train.layout import lay_out
from paceline.train.loop import initial_snapshot
from paceline.train.weights.huggingface import export_weights

pytestmark = pytest.mark.full

SMOL = "HuggingFaceTB/SmolLM2-135M"
SIZE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
SIZE |= {"num_key_value_heads": 2, "vocab_size": 256, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
RANDOM = {
    "llama": SIZE | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": SIZE | {"sliding_window": 5},
    "gemma": SIZE,
    "mixtral": SIZE | {"num_local_experts": 4},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 256, "n_positions": 64},
}
TOKENS = np.random.default_rng(0).integers(256, size=(4, 24), dtype="int32")


def their_logits(source):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(torch.tensor(TOKENS)).logits.numpy()


def our_logits(source, *, change=lambda weights: weights, **options):
    config = parse_config({"model": str(source), "dtype": "float32", "fsdp": 4, "scan": True, "lora_rank": 2} | options)
    engine = SpmdEngine(config, lay_out(config, 4, batch=4))
    weights, decoder = change(initial_snapshot(config, engine.structs).weights), engine.decoder
    if config.export:
        export_weights(config, weights)
    return jax.jit(lambda weights: decoder.logits(weights, decoder.body(weights, TOKENS).x_btd))(weights)


@pytest.mark.parametrize("source", [SMOL, "openai-community/gpt2"])
def test_real_checkpoints_give_transformers_logits(source):
    np.testing.assert_allclose(our_logits(source), their_logits(source), atol=2e-3)


@pytest.mark.parametrize("family", list(RANDOM))
def test_each_family_goes_in_and_comes_out_with_lora_merged(family, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **RANDOM[family]))
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "in")
    before = their_logits(tmp_path / "in")
    np.testing.assert_allclose(our_logits(tmp_path / "in"), before, atol=1e-3)

    def trained(weights):
        return {name: weight + 0.2 * name.endswith("lora_b") for name, weight in weights.items()}

    after = our_logits(tmp_path / "in", change=trained, export=str(tmp_path / "out"))
    np.testing.assert_allclose(their_logits(tmp_path / "out"), after, atol=1e-3)
    assert np.abs(after - before).max() > 0.05


def test_lora_on_a_real_model_lowers_the_loss_on_held_out_text(tmp_path):
    text = (ROOT / "LICENSE").read_text().split("\n\n")
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in text))
    options = {"model": SMOL, "data": "text.jsonl", "lora_rank": 8, "steps": 8, "warmup_steps": 1, "eval_every": 8}
    options |= {"seq_len": 48, "batch": 2, "scan": True, "dtype": "float32"}
    (tmp_path / "spec.yaml").write_text(json.dumps({"workload": {"options": options}}))
    code, result = paceline_json("train", tmp_path / "spec.yaml", "--out", tmp_path / "run")
    assert code == 0, result
    assert result["last_eval_loss"] < 0.97 * result["first_eval_loss"] < 5


def test_our_loss_follows_maxtexts_and_a_pipeline_of_its_layers_gives_its_loss():
    argv = [
        maxtext_python(),
        Path(__file__).with_name("beside_maxtext.py"),
        ROOT / "examples/pipelines/with_maxtext.py",
    ]
    (output,) = outputs_of(start_ranks(argv, ranks=1, devices=2, env={"PYTHONPATH": str(ROOT / "src")}))
    ours, theirs, (whole, pipelined) = json.loads(output.splitlines()[-1])
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    assert ours == pytest.approx(theirs, rel=0.01) and ours[-1] < 0.75 * ours[0]
    assert pipelined == pytest.approx(whole, rel=1e-5)
