"""Pipelines beside JaxPP, a single-program GPipe, one core and the simulator, and their memory.

python benchmarks/pipelines.py [peers] [cores] [memory] [--peer PYTHON]

PYTHON has JaxPP and a JAX that suits it, and then runs all three that are compared.
"""

import argparse
import os
import resource
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from paceline.pipeline import Pipeline, initialize

WIDTH, HIDDEN, BLOCKS, ROWS, MICROBATCHES = 256, 1024, 2, 512, 8
OPTIMIZER = optax.sgd(1e-3)
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_ARENA_MAX": "1"}


def stage(blocks, x):
    for gate, up, down in blocks:
        normed = x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5)
        x = x + (jax.nn.silu(normed @ gate) * (normed @ up)) @ down
    return x


def loss(y, targets):
    return jnp.mean((y - targets) ** 2)


def problem(microbatches=MICROBATCHES):
    random, sizes = np.random.default_rng(0), [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]
    params = [[[random.normal(0, 0.03, size).astype("f") for size in sizes] for _ in range(BLOCKS)] for _ in range(2)]
    return params, *random.standard_normal((2, microbatches * ROWS, WIDTH), "f")


def stepper(step, params, *batch):
    """From a function to new parameters and the loss, one that takes a step and waits for it."""

    def take():
        nonlocal params
        params, value = jax.block_until_ready(step(params, *batch))
        return value

    return take


def paceline_pipeline(schedule="1f1b", microbatches=MICROBATCHES):
    params, x, y = problem(microbatches)
    pipeline = Pipeline([stage] * 2, loss, params, (x, y), microbatches=microbatches, schedule=schedule)
    state = pipeline.init(OPTIMIZER, placed := pipeline.place(params))
    return pipeline, stepper(lambda params: pipeline.step(OPTIMIZER, params, state, x, y)[::2], placed)


def descend(params, gradients):
    return optax.apply_updates(params, OPTIMIZER.update(gradients, OPTIMIZER.init(params))[0])


def jaxpp():
    import jaxpp.api as pp

    def one(params, batch):
        first = pp.mark_stage_end(stage(params[0], batch[0]))
        return loss(pp.mark_stage_end(stage(params[1], first)), batch[1]) / MICROBATCHES

    def step(params, batch):
        values, gradients = pp.treduce(partial(jax.value_and_grad(one), params), batch, schedule=pp.Std1F1B(2))
        return descend(params, gradients), values.sum()

    params, *batch = jax.tree.map(jnp.asarray, problem())
    batch = [each.reshape(MICROBATCHES, ROWS, WIDTH) for each in batch]
    mesh = pp.MpmdMesh(Mesh(np.reshape(jax.devices(), (2, 1)), ("stage", "data")), "stage")
    return stepper(pp.mpmd_jit_with_loop(step, mpmd_mesh=mesh, donate_argnums=0), params, batch)


def single_program():
    """GPipe as MaxText has it: all stages run one loop, and shift their activations along."""
    mesh = Mesh(jax.devices(), ("stage",))

    def local(params, x, y):
        own, first = jax.tree.map(lambda leaf: leaf[0], params), jax.lax.axis_index("stage") == 0

        def tick(arrived, fresh):
            out = stage(own, jnp.where(first, fresh, arrived))
            return jax.lax.ppermute(out, "stage", [(0, 1)]), out

        outs = jax.lax.scan(tick, jnp.zeros_like(x[0]), jnp.concatenate([x, x[:1]]))[1]
        return jax.lax.psum(jnp.where(first, 0, loss(outs[1:], y)), "stage")

    whole = jax.shard_map(local, mesh=mesh, in_specs=(P("stage"), P(), P()), out_specs=P(), check_vma=False)
    params, *batch = problem()
    stacked = jax.device_put(jax.tree.map(lambda *both: np.stack(both), *params), NamedSharding(mesh, P("stage")))
    return stepper(trainer(whole), stacked, *(each.reshape(MICROBATCHES, ROWS, WIDTH) for each in batch))


def trainer(whole):
    def step(params, x, y):
        value, gradients = jax.value_and_grad(whole)(params, x, y)
        return descend(params, gradients), value

    return jax.jit(step, donate_argnums=0)


def in_turns(steppers, rounds=11):
    """Each one's first loss, and its seconds in every round."""
    firsts, seconds = [step() for step in steppers], [[] for _ in steppers]
    for _ in range(rounds):
        for step, own in zip(steppers, seconds, strict=True):
            began = time.perf_counter()
            step()
            own.append(time.perf_counter() - began)
    return firsts, np.array(seconds)


def peers(with_jaxpp):
    others = {"a single-program GPipe": single_program} | ({"JaxPP's 1F1B": jaxpp} if with_jaxpp else {})
    firsts, (own, *peer_seconds) = in_turns([paceline_pipeline()[1], *(make() for make in others.values())])
    values = [float(getattr(each, "first_mpmd_replica", each)) for each in firsts]
    assert np.allclose(values, values[0], rtol=1e-4), values
    for name, seconds in zip(others, peer_seconds, strict=True):
        print(f"1F1B has {median(seconds / own):.2f} times the throughput of {name} (JAX {jax.__version__})")


def cores():
    initialize()
    params, x, y = problem()
    alone = stepper(trainer(lambda both, x, y: loss(stage(both[1], stage(both[0], x)), y)), params, x, y)
    pipelines = {name: paceline_pipeline(name) for name in ("1f1b", "zero-bubble")}
    # The second process waits for the first in the pipeline's next step, which has started the clock by then.
    whole = alone if jax.process_index() == 0 else lambda: None
    _, (one_core, *seconds) = in_turns([whole, *(step for _, step in pipelines.values())])
    for (name, (pipeline, _)), own in zip(pipelines.items(), seconds, strict=True):
        both = [pipeline.timelines(pipeline.place(params), x, y) for _ in range(3)]
        error = median(each.measured.seconds / each.predicted.seconds for each in both)
        if jax.process_index() == 0:
            print(f"{name} on two cores: {median(one_core / own):.2f} times one core, {error:.2f} times the simulator")


def memory(schedule, microbatches):
    _, step = paceline_pipeline(schedule, int(microbatches))
    for _ in range(3):
        step()
    # Without the batch itself, which is held by NumPy, whole on the devices, and in microbatches.
    batch = 3 * 2 * int(microbatches) * ROWS * WIDTH * 4
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - batch / 2**20)


def start(*arguments, python=sys.executable, before=(), **env):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent / "src"), "JAX_NUM_CPU_DEVICES": "2"} | env
    return subprocess.Popen(
        [*before, python, __file__, "--inside", *arguments], env=env, stdout=subprocess.PIPE, text=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peers", "cores", "memory"])
    parser.add_argument("--peer")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        globals()[arguments.parts[0]](*arguments.parts[1:])
        return
    if "peers" in arguments.parts:
        print(
            start("peers", arguments.peer or "", python=arguments.peer or sys.executable, **MALLOC).communicate()[0],
            end="",
        )
    if "cores" in arguments.parts:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            env = {
                "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}",
                "JAX_NUM_CPU_DEVICES": "1",
            } | MALLOC
        ranks = [start("cores", before=["taskset", "-c", rank], RANK=rank, WORLD_SIZE="2", **env) for rank in "01"]
        print(*(line for rank in ranks for line in rank.communicate()[0].splitlines() if "cores" in line), sep="\n")
    if "memory" in arguments.parts:
        for schedule in ("1f1b", "gpipe"):
            few, many = (float(start("memory", schedule, count).communicate()[0]) for count in ("4", "32"))
            print(f"{schedule}: {few:.0f} MB with 4 microbatches and {many:.0f} MB with 32, {many / few:.2f} times")


if __name__ == "__main__":
    main()
