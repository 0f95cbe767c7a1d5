"""Batches of made-up images, which a thread prepares ahead."""

import queue
import threading

import numpy as np

SIDE, CLASSES = 32, 10


def normalise(images):
    return (images - images.mean()) / images.std()


def batches(size):
    rng = np.random.default_rng(0)
    patterns = rng.random((CLASSES, SIDE, SIDE, 3), np.float32)
    while True:
        labels = rng.integers(CLASSES, size=size, dtype=np.int32)
        images = patterns[labels] + rng.random((size, SIDE, SIDE, 3), np.float32)
        yield {"image": normalise(images), "label": labels}


def prefetch(source, depth=2):
    ready = queue.Queue(depth)

    def fill():
        for batch in source:
            ready.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    while True:
        yield ready.get()
