"""What watching adds to a jitted call, and the verdicts of a program that prints nothing. Run it on a quiet machine.

Usage: watching.py calls | watching.py verdicts [GATES]
"""

import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import paceline
from paceline.experiments.api import run_spec
from paceline.records.progress import QUIET
from paceline.spec.load import load_spec

# Calls the watched function and the real one in turn. The main thread's CPU time holds all that the hook does,
# between laps too, and is steadier than the wall time of a call that takes a hundred times as long.
CALLS = """
import json, sys, time
import jax, jax.numpy as jnp

@jax.jit
def train_step(params):
    loss, grads = jax.value_and_grad(lambda params: sum(each @ each for each in params))(params)
    return [each - 1e-6 * grad for each, grad in zip(params, grads)], loss

def seconds(step, calls):
    params = [jnp.ones(4)] * int(sys.argv[1])
    started = time.thread_time()
    for _ in range(calls):
        params, loss = step(params)
    loss.block_until_ready()
    return (time.thread_time() - started) / calls

calls = int(sys.argv[2])
seconds(train_step, 8)
with open(sys.argv[3], "a", buffering=1) as file:
    print("launch", file=file)
    while True:
        print(json.dumps([seconds(step, calls) for step in (train_step._paceline_real, train_step)]), file=file)
"""
# Never reads a result, so the host prepares a batch while the device works.
TRAINING = """
import os, time
import jax, jax.numpy as jnp

HOST, ROUNDS, WAITS = float(os.environ.get("HOST", 0.002)), int(os.environ.get("ROUNDS", 20)), "WAITS" in os.environ

def loss_of(w, x):
    return jnp.mean((jnp.tanh(x @ w) - x) ** 2)

@jax.jit
def train_step(w, x, rounds):
    # More rounds take longer, and change no result.
    grad = jax.lax.fori_loop(0, rounds, lambda _, grad: jax.grad(loss_of)(w + 0 * grad, x), w)
    return w - 0.1 * grad, loss_of(w, x)

w, x = jnp.eye(256) / 2, jax.random.normal(jax.random.key(0), (256, 256))
while True:
    time.sleep(HOST)
    w, loss = train_step(w, x, ROUNDS)
    if WAITS:
        float(loss)
"""
CANDIDATES = {
    "identical": {},
    "5% more work on the device": {"ROUNDS": 21},
    "twice the host time, still hidden": {"HOST": 0.004},
    "reads the loss at each step": {"WAITS": 1},
}


def calls():
    Path("calls.py").write_text(CALLS)
    for arrays, count in ((1, 5000), (200, 100)):
        record = Path(tempfile.mkdtemp(), "times")
        command = ["python", "calls.py", arrays, count, str(record)]
        workload = {"command": command, "hook": "auto"}
        run_spec(load_spec({"workload": workload, "gate": {"steps": 60 * count}}), "run", out=None, progress=QUIET)
        for name, text in zip(("survey", "timed launch"), record.read_text().split("launch\n")[1:], strict=True):
            rounds = [json.loads(line) for line in text.splitlines()]
            bare, extra = median(real for real, _ in rounds), median(watched - real for real, watched in rounds)
            print(f"{arrays} arrays, {name}: {extra * 1e6:.1f} us on a call of {bare * 1e6:.1f} us")


def verdicts(gates):
    Path("train.py").write_text(TRAINING)
    spec = {"workload": {"command": "python train.py", "hook": "auto"}, "baseline": {"tuning": "none"}}
    for name, env in CANDIDATES.items():
        results = [paceline.gate(spec | {"candidate": {"env": env}, "gate": {"budget": "4m"}}) for _ in range(gates)]
        ratios = " ".join(f"{result.ratio:.3f}" for result in results)
        seconds = median(result.seconds for result in results)
        print(f"{name}: {dict(Counter(str(each.verdict) for each in results))}, ratios {ratios}, {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["PACELINE_HISTORY"] = tempfile.mkdtemp()
        if sys.argv[1] == "calls":
            calls()
        else:
            verdicts(int(sys.argv[2]) if sys.argv[2:] else 3)
