"""MaxText's own decoder layers as stages, beside its own loss. Run it with a Python that has MaxText 0.2.7:

JAX_NUM_CPU_DEVICES=2 python with_maxtext.py
"""

import os
from functools import partial
from pathlib import Path

os.environ["DECOUPLE_GCLOUD"] = "TRUE"

import jax
import jax.numpy as jnp
import maxtext
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train.train import loss_fn
from maxtext.utils.model_creation_utils import from_config

from paceline.pipeline import Pipeline

SETTINGS = """
run_name=example base_output_directory=/nonexistent
hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic log_config=false jax_cache_dir=
enable_checkpointing=false enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false enable_rolling_window_goodput=false
enable_tensorboard=false managed_mldiagnostics_on_demand_profiling=false
decoder_block=llama2 base_emb_dim=32 base_num_decoder_layers=2 base_num_query_heads=2 base_num_kv_heads=1 head_dim=16
base_mlp_dim=128 vocab_size=256 max_target_length=32 per_device_batch_size=4 attention=dot_product dtype=float32
remat_policy=none scan_layers=false enable_dropout=false
"""


def build():
    base = Path(maxtext.__file__).parent / "configs/base.yml"
    config = pyconfig.initialize(["train.py", str(base), *SETTINGS.split()])
    # A stage has one device here. MaxText's layers name the axes of its mesh, so the stages' meshes need them too.
    meshes = [Mesh(np.reshape([each], [1] * len(config.mesh_axes)), config.mesh_axes) for each in jax.devices()]
    return config, meshes, from_config(config, mesh=meshes[0], rngs=nnx.Rngs(params=0, dropout=0))


def positions(x):
    return jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])


def maxtext_loss(config, model, inputs, targets):
    data = {"inputs": inputs, "targets": targets, "inputs_position": positions(inputs)}
    data |= {f"{name}_segmentation": jnp.ones_like(inputs) for name in ("inputs", "targets")}
    return loss_fn(model, config, data, None, None)[0]


def pipelined_loss(config, meshes, model, inputs, targets):
    # MaxText's modules hold their mesh, so the second stage's come from a model that was built on the second.
    twin = from_config(config, mesh=meshes[1], rngs=nnx.Rngs(params=0, dropout=0))
    nnx.update(twin, nnx.state(model, nnx.Param))
    layers = [model.decoder.layers_0, twin.decoder.layers_1]
    modules = [model.token_embedder, *layers, twin.decoder.decoder_norm, twin.decoder.logits_dense]

    def stage(module, graph, rest, own, x):
        merged = nnx.merge(graph, own, rest, copy=True)
        return merged(x, None, positions(x), True, "train")[0] if module in layers else merged(x)

    def loss(logits, targets):
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    graphs, params, rests = zip(*(nnx.split(module, nnx.Param, ...) for module in modules), strict=True)
    stages = [partial(stage, *each) for each in zip(modules, graphs, rests, strict=True)]
    pipeline = Pipeline(stages, loss, params, (inputs, targets), microbatches=4, meshes=meshes, split=[2, 3])
    return pipeline.value_and_grad(pipeline.place(params), inputs, targets)[0]


def main(config, meshes, model):
    tokens = np.random.default_rng(0).integers(256, size=(8, 33), dtype="int32")
    unpipelined = float(nnx.jit(partial(maxtext_loss, config))(model, tokens[:, :-1], tokens[:, 1:]))
    pipelined = float(pipelined_loss(config, meshes, model, tokens[:, :-1], tokens[:, 1:]))
    print(f"MaxText's loss is {unpipelined:.6f}, and the pipeline's {pipelined:.6f}")
    return unpipelined, pipelined


if __name__ == "__main__":
    main(*build())
