"""Explains from JAX's traces where a step's time went, and why two arms differ. It needs no launch and no JAX."""
