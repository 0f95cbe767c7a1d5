"""A small recurrent forecaster in Equinox, which knows nothing of Paceline."""

import tempfile

import data
import equinox as eqx
import jax
import jax.numpy as jnp
import optax

BATCH, LENGTH, WIDTH = 24, 40, 160
optimizer = optax.adam(1e-3)


class Forecaster(eqx.Module):
    cell: eqx.nn.GRUCell
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.cell = eqx.nn.GRUCell(data.CHANNELS, WIDTH, key=keys[0])
        self.up = eqx.nn.Linear(WIDTH, 4 * WIDTH, key=keys[1])
        self.down = eqx.nn.Linear(4 * WIDTH, data.CHANNELS, key=keys[2])

    def __call__(self, readings):
        def advance(state, reading):
            state = self.cell(reading, state)
            return state, state

        _, states = jax.lax.scan(advance, jnp.zeros(WIDTH, readings.dtype), readings)
        hidden = jax.vmap(self.up)(states)
        hidden = jax.nn.gelu(hidden)
        return jax.vmap(self.down)(hidden)


@eqx.filter_value_and_grad
def compute_loss(model, readings, lengths):
    errors = jnp.mean((jax.vmap(model)(readings[:, :-1]) - readings[:, 1:]) ** 2, axis=-1)
    return errors.mean(where=jnp.arange(1, readings.shape[1]) < lengths[:, None])


def diversity(readings):
    rows = readings.reshape(-1, data.CHANNELS)
    gaps = rows[:, None] - rows[None]
    return (gaps**2).sum(axis=-1).mean()


@eqx.filter_jit(donate="all")
def make_step(model, opt_state, readings, lengths, decay):
    loss, grads = compute_loss(model, readings, lengths)
    updates, opt_state = optimizer.update(grads, opt_state)
    model = eqx.apply_updates(model, jax.tree.map(lambda update: decay * update, updates))
    metrics = {"loss": loss}
    metrics["diversity"] = diversity(readings)
    return model, opt_state, metrics


def save(model):
    with tempfile.TemporaryFile() as file:
        eqx.tree_serialise_leaves(file, model)


def main():
    model = eqx.filter_jit(Forecaster)(jax.random.key(0, impl="unsafe_rbg"))
    opt_state = optimizer.init(eqx.filter(model, eqx.is_array))
    for number, (readings, lengths) in enumerate(data.batches(BATCH, LENGTH), 1):
        decay = jnp.asarray(0.99 ** (number // 8))
        model, opt_state, metrics = make_step(model, opt_state, readings, lengths, decay)
        if number % 20 == 0:
            save(model)
            print(f"{number} batches, loss {metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
