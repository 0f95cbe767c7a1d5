"""One small training loop, written in many ways. It prints nothing. Usage: styles.py STYLE

SLOW adds seconds of host time to each step, and the other variables change one thing each.
"""

import functools
import itertools
import os
import queue
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

SLOW, STEPS = float(os.environ.get("SLOW", 0)), int(os.environ.get("STEPS", 10**9))
BATCH, WIDTH = int(os.environ.get("BATCH", 32)), int(os.environ.get("WIDTH", 16))
NAN_AT, SCAN = int(os.environ.get("NAN_AT", -1)), int(os.environ.get("SCAN", 4))
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(BATCH, WIDTH)).astype("float32")
PARAMS = {"w": np.eye(WIDTH, dtype="float32") / 2, "b": np.float32(0)}


def rounds():
    """Yield the batches, at a pace that a busy machine hardly changes."""
    for step in range(STEPS):
        time.sleep(0.004 + SLOW)
        yield X * np.float32("nan") if step == NAN_AT else X.copy()


def loss_of(params, x):
    return jnp.mean((jnp.tanh(x @ params["w"]) + params["b"] - x) ** 2)


def descend(params, grads):
    return jax.tree.map(lambda value, grad: value - 0.01 * grad, params, grads)


def train_step(params, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)
    accuracy = jnp.exp(-loss)
    return descend(params, grads), accuracy, loss


def loop(step, params=PARAMS, shape=lambda x: x, batches=None):
    for x in batches or rounds():
        params = step(params, shape(x))[0]
    return params


def plain():
    return loop(jax.jit(train_step, donate_argnums=0))


def jitted_each_time():
    return loop(lambda *args: jax.jit(train_step)(*args))


def ahead_of_time():
    return loop(jax.jit(train_step).lower(PARAMS, X).compile())


def partitioned():
    from jax.experimental.pjit import pjit

    return loop(pjit(train_step))


def mapped():
    def for_each_device(tree):
        return jax.tree.map(lambda value: np.stack([value] * jax.local_device_count()), tree)

    return loop(jax.pmap(train_step), for_each_device(PARAMS), for_each_device)


def scanned():
    @jax.jit
    def train_steps(params, xs):
        return jax.lax.scan(lambda params, x: train_step(params, x)[::2], params, xs)

    return loop(train_steps, shape=lambda x: np.stack([x] * SCAN))


def scanned_unseen():
    """Neither its arguments nor its outputs show the scan's length."""

    @jax.jit
    def train_steps(params, x):
        return jax.lax.scan(lambda params, _: (train_step(params, x)[0], None), params, length=SCAN)

    return loop(train_steps)


def accumulated():
    gradient, apply = jax.jit(jax.value_and_grad(loss_of)), jax.jit(descend, donate_argnums=1)
    params, batches = PARAMS, rounds()
    while micro := list(itertools.islice(batches, SCAN)):
        grads = [gradient(params, x)[1] for x in micro]
        params = apply(params, jax.tree.map(lambda *each: sum(each) / SCAN, *grads))
    return params


def without_loss():
    @jax.jit
    def advance(params, x):
        return (descend(params, jax.grad(loss_of)(params, x)),)

    return loop(advance)


def after_preparing():
    """A loop that is not the training comes first, and lasts longer than a survey of the training would."""

    @jax.jit
    def env_step(x):
        return jnp.sort(x) / 2

    until = time.monotonic() + 4
    while time.monotonic() < until:
        env_step(X).block_until_ready()
    return plain()


def prefetched():
    ready = queue.Queue(2)

    def feed():
        for x in rounds():
            ready.put(x)
        ready.put(None)

    threading.Thread(target=feed, daemon=True).start()
    step, params = jax.jit(train_step), PARAMS
    while (x := ready.get()) is not None:
        params = step(params, x)[0]
        time.sleep(0.006)
    return params


def saving_in_a_thread():
    step, params, saving = jax.jit(train_step), PARAMS, None
    for number, x in enumerate(rounds()):
        params = step(params, x)[0]
        if number % 10 == 9:
            if saving:
                saving.join()
            (saving := threading.Thread(target=time.sleep, args=(float(os.environ["SAVE"]),))).start()
    return params


def running_ahead():
    """Reads a shard every eighth step, while the device works off its queue."""
    step, values = jax.jit(lambda values: jnp.sort(jnp.sin(1000 * values))), jnp.linspace(0, 1, 100_000)
    for number in range(STEPS):
        if number % 8 == 0:
            time.sleep(0.2)
        values = step(values)
    return values


def distributed():
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(num_processes=int(os.environ["WORLD_SIZE"]), process_id=int(os.environ["RANK"]))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    return loop(jax.jit(train_step), shape=functools.partial(jax.make_array_from_process_local_data, split))


def linen():
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    model = nn.Dense(WIDTH)
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=optax.adam(1e-3))

    @jax.jit
    def fit(state, x):
        loss, grads = jax.value_and_grad(lambda params: jnp.mean((model.apply(params, x) - x) ** 2))(state.params)
        return state.apply_gradients(grads=grads), {"norm": optax.global_norm(grads), "loss": loss}

    return loop(fit, state).params


def flax_nnx():
    import optax
    from flax import nnx

    model = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @nnx.jit
    def fit(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        optimizer.update(model, grads)
        return value

    for x in rounds():
        fit(model, optimizer, x)
    return nnx.state(model)


def equinox():
    import equinox as eqx

    @eqx.filter_jit
    def fit(model, x):
        value, grads = eqx.filter_value_and_grad(lambda model: jnp.mean((jax.vmap(model)(x) - x) ** 2))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda grad: -0.01 * grad, grads)), value

    return loop(fit, eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0)))


trained = globals()[sys.argv[1]]()
if path := os.environ.get("RESULT"):
    with open(path, "a") as file:  # noqa: PTH123
        print([np.asarray(leaf).tobytes().hex() for leaf in jax.tree.leaves(trained)], file=file)
