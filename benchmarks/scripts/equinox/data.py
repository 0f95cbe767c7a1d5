"""Batches of made-up sensor readings, with their lengths. The rest of each row is padding."""

import numpy as np

CHANNELS = 16
BATCHES_IN_A_FILE = 8


def read(rng, batch, length):
    phases = rng.uniform(0, 2 * np.pi, (batch, 1, CHANNELS))
    return np.sin(phases + np.arange(length)[:, None] / 4).astype(np.float32)


def batches(batch, longest):
    rng = np.random.default_rng(0)
    while True:
        length = rng.integers(longest // 2, longest + 1)
        for _ in range(BATCHES_IN_A_FILE):
            readings = read(rng, batch, length)
            readings = np.pad(readings, ((0, 0), (0, longest - length), (0, 0)))
            yield readings, np.full(batch, length, np.int32)
