"""Where a step's time went, from the traces of JAX's profiler."""
