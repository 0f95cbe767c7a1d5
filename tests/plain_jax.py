"""A program that leaves it to JAX to find the other ranks. Its loss is 1 + 2 + ... + their number."""

PLAIN_JAX = """
import jax
from jax.experimental.multihost_utils import process_allgather
jax.distributed.initialize()
total = process_allgather(jax.process_index() + 1).sum()
for step in range(5):
    print(f"completed step: {step}, seconds: 0.1, loss: {total}")
"""
