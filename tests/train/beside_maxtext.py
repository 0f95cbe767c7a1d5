"""Runs beside MaxText: trains its model with its loss and optimizer, and ours, from the same weights and batches."""

import json
import runpy
import sys

import jax
import numpy as np
import optax
from flax import nnx

from paceline.train.config import parse_config
from paceline.train.data import Corpus, reference_text
from paceline.train.engines.spmd import SpmdEngine
from paceline.train.layout import lay_out
from paceline.train.loop import initial_snapshot

example = runpy.run_path(sys.argv[1])
theirs, meshes, model = example["build"]()
config = parse_config({"model": "llama-nano", "seq_len": 32, "vocab_size": 256, "dtype": "float32", "warmup_steps": 1})
engine = SpmdEngine(config, lay_out(config, 2, batch=8))
start = initial_snapshot(config, engine.structs)
places = {"embed": model.token_embedder.embedding, "unembed": model.decoder.logits_dense.kernel}
places["final_norm"] = model.decoder.decoder_norm.scale
for index in range(2):
    layer = getattr(model.decoder, f"layers_{index}")
    own = {name: getattr(layer.self_attention, name).kernel for name in ("query", "key", "value", "out")}
    own |= {"gate": layer.mlp.wi_0.kernel, "up": layer.mlp.wi_1.kernel, "down": layer.mlp.wo.kernel}
    own["attention_norm"] = layer.pre_self_attention_layer_norm.scale
    own["mlp_norm"] = layer.post_self_attention_layer_norm.scale
    places |= {f"{index}.{name}": place for name, place in own.items()}
for name, place in places.items():
    # MaxText keeps attention's scale in the query's weights.
    place[...] = np.asarray(start.weights[name]).reshape(place.shape) / (4 if name.endswith("query") else 1)

from maxtext.optimizers.optimizers import get_optimizer  # noqa: E402 - the example turns the cloud off first.

optimizer = optax.chain(optax.clip_by_global_norm(1.0), get_optimizer(theirs, lambda _: config.learning_rate))
graph, params, rest = nnx.split(model, nnx.Param, ...)


@jax.jit
def step(params, state, tokens):
    def loss(params):
        return example["maxtext_loss"](theirs, nnx.merge(graph, params, rest, copy=True), tokens[:, :-1], tokens[:, 1:])

    value, gradients = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, value


corpus, state, losses = Corpus(config, reference_text().decode()), optimizer.init(params), ([], [])
engine.load(start, 0)
for number in range(30):
    params, state, value = step(params, state, tokens := corpus.batch(number, 8))
    losses[0].append(float(engine.step(tokens)))
    losses[1].append(float(value))
print(json.dumps([*losses, example["main"](theirs, meshes, model)]))
