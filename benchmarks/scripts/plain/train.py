"""A small transformer in plain JAX, which knows nothing of Paceline. It is larger on a GPU."""

import pickle
import tempfile

import data
import jax
import jax.numpy as jnp
import optax

ON_GPU = jax.default_backend() == "gpu"
BATCH, LENGTH, WIDTH, VOCABULARY = (8, 1024, 1024, 8192) if ON_GPU else (4, 128, 256, 512)
HEADS, LAYERS = WIDTH // 64, 2
DTYPE = jnp.bfloat16
optimizer = optax.adam(1e-4)


def initialise(key):
    shapes = {
        "embed": (VOCABULARY, WIDTH),
        "qkv": (LAYERS, WIDTH, 3 * WIDTH),
        "up": (LAYERS, WIDTH, 4 * WIDTH),
        "down": (LAYERS, 4 * WIDTH, WIDTH),
    }
    keys = jax.random.split(key, len(shapes))
    return {name: 0.02 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items(), strict=True)}


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)


def attention(weights, x):
    qkv = norm(x) @ weights["qkv"].astype(DTYPE)
    query, key, value = jnp.split(qkv.reshape(*x.shape[:2], 3 * HEADS, 64), 3, axis=2)
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn" if ON_GPU else None)
    return mixed.reshape(x.shape)


def mlp(weights, x):
    hidden = norm(x) @ weights["up"].astype(DTYPE)
    hidden = jax.nn.gelu(hidden) * 0.5 + jnp.tanh(hidden) * 0.5
    return hidden @ weights["down"].astype(DTYPE)


def layer(x, weights):
    x = x + attention(weights, x)
    return x + mlp(weights, x), None


def logits(params, tokens):
    x = params["embed"][tokens].astype(DTYPE)
    x, _ = jax.lax.scan(layer, x, {name: params[name] for name in ("qkv", "up", "down")})
    scores = (norm(x) @ params["embed"].T.astype(DTYPE)).astype(jnp.float32)
    return scores


def loss_of(params, batch):
    scores = logits(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch[:, 1:]).mean()


def step(params, state, batch):
    loss, gradients = jax.value_and_grad(loss_of)(params, batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def save(params):
    with tempfile.TemporaryFile() as file:
        pickle.dump(jax.device_get(params["qkv"]), file)


def main():
    params = initialise(jax.random.key(0))
    state = optimizer.init(params)
    train_step = jax.jit(step, donate_argnums=(0, 1))
    for number, batch in enumerate(data.batches(BATCH, LENGTH, VOCABULARY), 1):
        params, state, loss = train_step(params, state, batch)
        if number % 10 == 0:
            save(params)
        if number % 100 == 0:
            print(f"{number} batches, loss {loss:.3f}")


if __name__ == "__main__":
    main()
