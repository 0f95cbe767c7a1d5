"""Explains where a step's time went, and why two arms differ: traces of JAX's profiler in, profiles out.

It launches nothing and needs no JAX.
"""
