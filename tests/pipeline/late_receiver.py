"""The second process sends and enters a collective, and only then does the first ask for what was sent."""

import time

import jax
import numpy as np
from jax.sharding import Mesh

from paceline.pipeline import initialize
from paceline.pipeline.arrays import CrossMeshSum, put, sharding, struct, transfer

initialize()
rank = jax.process_index()
meshes = [Mesh(jax.local_devices(process_index=each), ("data",)) for each in (0, 1)]
first, second = likes = [struct((2,), np.float32, sharding(mesh)) for mesh in meshes]
total, own = CrossMeshSum(meshes), put(np.ones(2), likes[rank])
total({rank: own})[rank].block_until_ready()
time.sleep(1 - rank)
(received,) = transfer([own] if rank else None, [second], [first])
print(total({rank: own if rank else received})[rank].addressable_data(0))
