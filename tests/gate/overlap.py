"""A JAX loop that logs each step while the device is still at work on it, and writes down the order of events.

A step cannot end until the host lets it, which it does once the step is logged or once something waits for it. So no
event depends on how fast anything is.
"""

import os
import sys
import threading
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

# JAX shares an aligned array's memory with its CPU device. A host callback would make the dispatch synchronous.
memory = np.zeros(128, np.uint8)
may_end = memory[-memory.ctypes.data % 64 :][:64]
on_device = jax.device_put(may_end, may_alias=True)
assert on_device.unsafe_buffer_pointer() == may_end.ctypes.data


@jax.jit
def train(x, may_end):
    # The index changes, so that the compiler has to read the memory each time round.
    def goes_on(state):
        return may_end[state[0] % may_end.size] == 0

    return jax.lax.while_loop(goes_on, lambda state: (state[0] + 1, jnp.tanh(state[1] @ state[1])), (0, x))[1]


def record(step, event):
    with Path(os.environ["EVENTS"]).open("a") as file:
        print(os.environ["ARM"], step, event, file=file)


def end_if_awaited(step, logged):
    while not logged.wait(0.001):
        stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        if any(frame.f_code.co_name == "block_until_ready" for frame, _ in stack):
            record(step, "awaited")
            may_end[:] = 1
            return


x = jnp.eye(64).block_until_ready()
for step in range(20):
    may_end[:] = 0
    x = train(x, on_device)
    record(step, "dispatched")
    watcher = threading.Thread(target=end_if_awaited, args=(step, logged := threading.Event()))
    watcher.start()
    print(f"completed step: {step}, seconds: 1, loss: 1")
    logged.set()
    watcher.join()
    if not x.is_ready():
        record(step, "overlapped")
    may_end[:] = 1
    x.block_until_ready()
