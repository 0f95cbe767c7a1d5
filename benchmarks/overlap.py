"""Whether taking turns keeps host work hidden behind the device's. Run it on a quiet machine.

python benchmarks/overlap.py

It exits with 1 unless hidden host work passes and a candidate that loses the overlap is a regression.
"""

import math
import sys
import tempfile

import paceline

# A JAX loop whose host work can hide behind the device's, as a data loader's does.
LOOP = """
import os, time, jax, jax.numpy as jnp

@jax.jit
def train(x):
    return jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x)

x = train(jnp.eye(448)).block_until_ready()
times = []
for _ in range(5):
    started = time.perf_counter()
    train(x).block_until_ready()
    times.append(time.perf_counter() - started)
# Enough steps to outlast a second or two in which the machine runs at half its speed.
for step in range(120):
    previous, x = x, train(x)
    if os.environ.get("BLOCK"):
        x.block_until_ready()
    previous.block_until_ready()
    print(f"completed step: {step}, seconds: 1, loss: 1")
    time.sleep(float(os.environ.get("HOST_SHARE", 0)) * min(times))
"""
SPEC = {
    "workload": {"command": ["python", "-c", LOOP], "hook": True},
    # Host work that is not hidden gives a ratio of 0.6.
    "gate": {"launch_noise": "5%", "tolerance": "20%", "max_pairs": 1},
    "history": False,
}


def gives(verdict, label, baseline, candidate):
    with tempfile.TemporaryDirectory() as folder:
        result = paceline.gate(SPEC | {"baseline": {"env": baseline}, "candidate": {"env": candidate}}, out=folder)
    how = "in turns" if result.took_turns else "without turns"
    print(f"{label}: {result.verdict} {how}, ratio {result.ratio or math.nan:.3f} (expected: {verdict})", flush=True)
    return result.took_turns and result.verdict == verdict


def main():
    free = gives("pass", "Hidden host work", {}, {"HOST_SHARE": 0.7})
    caught = gives("regression", "Lost overlap", {"HOST_SHARE": 0.7}, {"BLOCK": 1})
    sys.exit(0 if free and caught else 1)


if __name__ == "__main__":
    main()
