"""Batches of made-up text."""

import numpy as np


def augment(tokens, rng):
    dropped = rng.random(tokens.shape) < 0.05
    return np.where(dropped, 0, tokens)


def batches(batch, length, vocabulary):
    rng = np.random.default_rng(0)
    while True:
        starts = rng.integers(vocabulary, size=(batch, 1))
        tokens = (starts + np.arange(length + 1)) % vocabulary
        yield augment(tokens, rng).astype(np.int32)
