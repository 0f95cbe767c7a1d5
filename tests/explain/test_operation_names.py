import re

import jax
import jax.numpy as jnp

from paceline.explain.classify import Instruction, identify


def products(wrap):
    @jax.named_scope("mlp")
    def layer(weight, x):
        return jnp.tanh(x @ weight)

    def loss(weight, x):
        with jax.named_scope("model"), jax.named_scope("decoder"):
            return wrap(layer)(weight, x).sum()

    text = jax.jit(jax.value_and_grad(loss)).lower(jnp.eye(4), jnp.eye(4)).as_text(debug_info=True)
    return {identify("", "dot", Instruction("dot", source)).name for source in re.findall(r'"(.*/dot_general)"', text)}


def test_rematerialisation_adds_operations_and_renames_none():
    name = "model/decoder/mlp/dot_general"
    assert products(lambda layer: layer) == {name, f"{name}, backward"}
    assert products(jax.checkpoint) == {name, f"{name}, backward", f"{name}, recomputed"}
