"""Batches of made-up text, in shards whose documents are equally long. Token 0 is padding."""

import time

import numpy as np

BATCHES_IN_A_SHARD = 8
# Stands for a remote store's latency, which the device's work hides.
READ_SECONDS = 0.01


def read(rng, batch, length, vocabulary):
    time.sleep(READ_SECONDS)
    starts = rng.integers(vocabulary, size=(batch, 1))
    return 2 + (starts + np.arange(length)) % (vocabulary - 2)


def augment(tokens, rng):
    dropped = rng.random(tokens.shape) < 0.05
    return np.where(dropped, 1, tokens)


def batches(batch, length, vocabulary):
    rng = np.random.default_rng(0)
    while True:
        padding = 2 * rng.integers(length // 4)
        for _ in range(BATCHES_IN_A_SHARD):
            tokens = augment(read(rng, batch, length + 1 - padding, vocabulary), rng)
            yield np.pad(tokens, ((0, 0), (0, padding))).astype(np.int32)
