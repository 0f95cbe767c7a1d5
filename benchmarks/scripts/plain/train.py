"""A small transformer in plain JAX, which knows nothing of Paceline. It is larger on a GPU."""

import pickle
import tempfile

import data
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ON_GPU = jax.default_backend() == "gpu"
BATCH, LENGTH, WIDTH, VOCABULARY = (16, 1024, 1024, 8192) if ON_GPU else (6, 64, 64, 1024)
HEADS, LAYERS = WIDTH // 64, 6
DTYPE = jnp.bfloat16
mesh = Mesh(jax.devices(), "data")
REPLICATED, BY_EXAMPLE = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
optimizer = optax.adam(1e-4)


def initialise(rng):
    shapes = {
        "embed": (VOCABULARY, WIDTH),
        "qkv": (LAYERS, WIDTH, 3 * WIDTH),
        "up": (LAYERS, WIDTH, 4 * WIDTH),
        "down": (LAYERS, 4 * WIDTH, WIDTH),
    }
    params = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return params, optimizer.init(params)


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)


def attention(weights, x):
    qkv = norm(x) @ weights["qkv"].astype(DTYPE)
    query, key, value = jnp.split(qkv.reshape(*x.shape[:2], 3 * HEADS, 64), 3, axis=2)
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn" if ON_GPU else None)
    return mixed.reshape(x.shape)


def mlp(weights, x):
    hidden = norm(x) @ weights["up"].astype(DTYPE)
    hidden = jax.nn.gelu(hidden)
    return hidden @ weights["down"].astype(DTYPE)


def layer(x, weights):
    x = x + attention(weights, x)
    return x + mlp(weights, x), None


def logits(params, tokens):
    x = params["embed"][tokens].astype(DTYPE)
    x, _ = jax.lax.scan(layer, x, {name: params[name] for name in ("qkv", "up", "down")})
    return (norm(x) @ params["embed"].T.astype(DTYPE)).astype(jnp.float32)


def loss_of(params, batch):
    scores, targets = logits(params, batch[:, :-1]), batch[:, 1:]
    loss = optax.softmax_cross_entropy_with_integer_labels(scores, targets).mean(where=targets > 0)
    metrics = {"loss": loss}
    return loss, metrics


def step(params, state, batch):
    gradients, metrics = jax.grad(loss_of, has_aux=True)(params, batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, metrics


def save(arrays):
    with tempfile.TemporaryFile() as file:
        pickle.dump(jax.device_get(arrays), file)


def main():
    params, state = jax.device_put(initialise(np.random.default_rng(0)), REPLICATED)
    train_step = jax.jit(step, donate_argnums=(0, 1))
    for number, batch in enumerate(data.batches(BATCH, LENGTH, VOCABULARY), 1):
        params, state, metrics = train_step(params, state, jax.device_put(batch, BY_EXAMPLE))
        if number % 20 == 0:
            save(params["embed"])
            print(f"{number} batches, loss {metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
