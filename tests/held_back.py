"""A synchronous training program of which one rank can be held back, for the tests and the benchmark of slow nodes.

    python held_back.py KIND STEPS [WAY RANK SPEED]

KIND is `jax`, which trains data-parallel, or `sockets`, which only sleeps for a step and then meets the other ranks.
If $CGROUPS is set, each rank moves into the cgroup of its number under it once it has compiled.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAYERS, WIDTH, ROWS = 4, 128, 4096
SLEPT_STEP = 0.03
DUTY_CYCLE = 0.05


def jax_step(work):
    """Return a step of a small network, which goes through `work` times its usual share of the batch."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.sharding import NamedSharding, PartitionSpec

    jax.distributed.initialize()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    random, chunks = np.random.default_rng(0), 16
    batch = random.standard_normal((chunks, ROWS // chunks, WIDTH), np.float32)

    def loss_of(weight, rows):
        hidden = rows
        for _ in range(LAYERS):
            hidden = jnp.tanh(hidden @ weight)
        return jnp.mean((hidden - rows) ** 2)

    def on_one_device(weight, count):
        def add(index, total):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss_of)(weight, jnp.asarray(batch)[index % chunks]))

        totals = jax.lax.fori_loop(0, count[0], add, (0.0, jnp.zeros_like(weight)))
        loss, gradient = jax.lax.pmean(jax.tree.map(lambda total: total / count[0], totals), "data")
        return weight - 0.1 * gradient, loss

    whole, split = PartitionSpec(), PartitionSpec("data")
    train_step = jax.jit(
        jax.shard_map(on_one_device, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False)
    )
    start = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
    weight = jax.make_array_from_process_local_data(NamedSharding(mesh, whole), start, start.shape)
    count = jax.make_array_from_process_local_data(NamedSharding(mesh, split), np.int32([round(chunks * work)]))

    def step():
        nonlocal weight
        weight, loss = train_step(weight, count)
        return float(loss)

    return step


def socket_step(work):
    """Return a step that ends in a barrier, which rank 0 keeps."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    peers = []
    if RANK == 0:
        server = socket.create_server(("", address[1]))
        peers = [server.accept()[0] for _ in range(RANKS - 1)]
    while not peers:
        try:
            peers = [socket.create_connection(address)]
        except ConnectionRefusedError:
            time.sleep(0.02)

    def step():
        time.sleep(SLEPT_STEP * work)
        for action in ("recv", "send") if RANK == 0 else ("send", "recv"):
            for peer in peers:
                _ = peer.recv(1) if action == "recv" else peer.send(b".")
        return 1.0

    return step


def stop_now_and_then(pid, share):
    while os.getppid() == pid:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(share * DUTY_CYCLE)
        os.kill(pid, signal.SIGCONT)
        time.sleep((1 - share) * DUTY_CYCLE)


def compete(pid, cores):
    """Use so much of a core."""
    began = time.monotonic() - time.process_time() / cores
    while os.getppid() == pid:
        if time.process_time() > cores * (time.monotonic() - began):
            time.sleep(0.005)


def beside(task, amount):
    subprocess.Popen([sys.executable, "-I", "-S", __file__, task.__name__, str(os.getpid()), str(amount)])


def train(kind, steps, way="", slow_rank=-1, speed=1):
    way, speed = (way, float(speed)) if int(slow_rank) == RANK else ("", 1)
    step = {"jax": jax_step, "sockets": socket_step}[kind](1 / speed if way == "work" else 1)
    step()
    if cgroups := os.environ.get("CGROUPS"):
        cgroup = Path(cgroups, str(RANK))
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
        quota, period = (int((cgroup / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
    if way == "stop":
        beside(stop_now_and_then, 1 - speed)
    if way == "competitor":
        beside(compete, (1 - speed) * quota / period)
    ended = time.monotonic()
    for number in range(int(steps)):
        began = time.monotonic()
        loss = step()
        seconds, ended = time.monotonic() - ended, time.monotonic()
        print(
            f"completed step: {number}, seconds: {seconds:.6f}, Tokens/s/device: {ROWS / seconds:.1f}, loss: {loss:.4f}"
        )
        if way == "sleep":
            time.sleep((ended - began) * (1 / speed - 1))


if __name__ == "__main__":
    if task := {each.__name__: each for each in (stop_now_and_then, compete)}.get(sys.argv[1]):
        task(int(sys.argv[2]), float(sys.argv[3]))
    else:
        train(*sys.argv[1:])
