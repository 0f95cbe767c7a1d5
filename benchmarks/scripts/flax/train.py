"""A small vision transformer in Flax NNX, which knows nothing of Paceline."""

import tempfile

import data
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH, PATCH, WIDTH, LAYERS = 6, 4, 128, 2
mesh = Mesh(jax.devices(), "data")
REPLICATED, BY_EXAMPLE = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))


def initialise(key, shape, dtype):
    return 0.02 * jax.random.normal(key, shape).astype(dtype)


LAYER_OPTIONS = {"param_dtype": jnp.bfloat16, "kernel_init": initialise, "use_bias": False}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, use_scale=False, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs, **LAYER_OPTIONS)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs, **LAYER_OPTIONS)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs, **LAYER_OPTIONS)

    def __call__(self, x):
        x = x + self.attention(self.norm(x))
        hidden = self.up(self.norm(x))
        return x + self.down(nnx.relu(hidden))


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Linear(PATCH * PATCH * 3, WIDTH, rngs=rngs, **LAYER_OPTIONS)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.head = nnx.Linear(WIDTH, data.CLASSES, rngs=rngs, **LAYER_OPTIONS)

    def __call__(self, images):
        across = data.SIDE // PATCH
        patches = images.astype(jnp.bfloat16).reshape(-1, across, PATCH, across, PATCH * 3).swapaxes(2, 3)
        x = self.embed(patches.reshape(len(images), across * across, -1))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=1)).astype(jnp.float32)


def loss_fn(model, batch, smoothing):
    targets = optax.smooth_labels(jax.nn.one_hot(batch["label"], data.CLASSES), smoothing)
    return optax.softmax_cross_entropy(model(batch["image"]), targets).mean()


@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(model, optimizer, batch, smoothing):
    loss, grads = nnx.value_and_grad(loss_fn)(model, batch, smoothing)
    metrics = {"loss": loss}
    optimizer.update(model, grads)
    return metrics


def save(model):
    arrays = jax.device_get(jax.tree.leaves(nnx.state(model)))
    with tempfile.TemporaryFile() as file:
        np.savez(file, *arrays)


def main():
    model = Classifier(nnx.Rngs(jax.random.key(0, impl="unsafe_rbg")))
    optimizer = nnx.Optimizer(model, optax.adamw(3e-4), wrt=nnx.Param)
    nnx.update((model, optimizer), jax.device_put(nnx.state((model, optimizer)), REPLICATED))
    for number, batch in enumerate(data.prefetch(data.batches(BATCH)), 1):
        smoothing = 0.1 + 0.1 * 0.99 ** (number // 8)
        metrics = train_step(model, optimizer, jax.device_put(batch, BY_EXAMPLE), smoothing)
        if number % 5 == 0:
            save(model)
        if number % 20 == 0:
            print(f"{number} batches, loss {metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
