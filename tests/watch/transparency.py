"""Uses jitted functions in every way that a stand-in for them could spoil, and then trains."""

import copy
import functools
import inspect
import os
import weakref

import jax
import jax.export
import jax.numpy as jnp
from jax import jit


@functools.partial(jit, static_argnames="self")
def scale(x, self=2):
    """Its docstring."""
    return x * self


class Model:
    @functools.partial(jax.jit, static_argnums=0)
    def apply(self, x):
        return x + 1


x = jnp.arange(4.0)
assert (scale.__name__, scale.__doc__, scale.__module__) == ("scale", "Its docstring.", "__main__")
assert list(inspect.signature(scale).parameters) == ["x", "self"]
assert "static_argnums" in inspect.signature(jax.jit).parameters
assert isinstance(scale, jax.stages.Wrapped)
assert scale(x, self=3)[1] == copy.copy(scale)(x, 3)[1] == copy.deepcopy(scale)(x, 3)[1] == 3
assert Model().apply(x)[0] == jax.jit(scale)(x + 0.5)[0] == jax.grad(scale)(1.0) / 2 == 1
assert Model.apply.lower(Model(), x).compile()(x)[0] == jax.vmap(scale)(x + 0.5)[0] == 1
assert jax.export.export(scale)(x).call(x)[1] == 2
assert jax.eval_shape(scale, x).shape == jax.make_jaxpr(scale)(x).out_avals[0].shape == (4,)
assert weakref.ref(scale)() is scale
scale.note = "kept"
assert functools.wraps(scale)(lambda: None).note == "kept"
scale.clear_cache()

with jax.transfer_guard_device_to_host("disallow"):
    for _ in range(int(os.environ["STEPS"])):
        # Traced calls are no steps.
        jax.vmap(scale)(x), jax.grad(scale)(1.0)
        x = scale(x, 1)
