"""A small JAX loop, told by its environment what to spend on compiling and memory, and what to get wrong."""

import os

import jax
import jax.numpy as jnp

get = os.environ.get


def loss_of(weights):
    hidden = jnp.ones((8, 16))
    for layer in range(int(get("LAYERS", 1))):
        hidden = jnp.tanh(hidden @ weights + layer)
    return jnp.mean((hidden - 0.5) ** 2) + 1


@jax.jit
def train(weights, ballast):
    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return weights - 0.05 * float(get("GRADIENT", 1)) * gradient, loss + ballast[0]


weights = jnp.eye(16) / 10
ballast = jnp.zeros(int(get("BALLAST", 1)))
for step in range(20):
    if get("RESHAPE_AT") == str(step):
        ballast = jnp.zeros(len(ballast) + 1)
    weights, loss = train(weights, ballast)
    print(f"completed step: {step}, seconds: 1, loss: {float(loss):.7f}")
